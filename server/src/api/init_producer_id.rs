//! InitProducerId. Each node takes ids from the catalog in blocks.

use std::time::Duration;

use esker_coordinator::catalog::{Applied, Command};
use esker_coordinator::groups::Producer;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use super::{Caller, transactions};
use crate::node::Node;

const BLOCK: u32 = 10_000;

pub async fn handle(
    node: &Node,
    caller: &Caller,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let is_half_named = (request.producer_id.0 == -1) != (request.producer_epoch == -1);
    let producer = match &request.transactional_id {
        _ if is_half_named => Err(ResponseError::InvalidRequest),
        None => node.producer_id().await.map(|id| Producer { id, epoch: 0 }),
        Some(id) => transactions::init(node, caller, id, &request).await,
    };
    match producer {
        Ok(Producer { id, epoch }) => {
            InitProducerIdResponse::default().with_producer_id(id.into()).with_producer_epoch(epoch)
        }
        Err(error) => {
            InitProducerIdResponse::default().with_error_code(error.code()).with_producer_epoch(-1)
        }
    }
}

impl Node {
    pub async fn producer_id(&self) -> Result<i64, ResponseError> {
        let unavailable = ResponseError::CoordinatorLoadInProgress;
        // Without a catalog leader, each in the queue would otherwise wait out its own time limit.
        let turn = tokio::time::timeout(Duration::from_secs(2), self.producer_ids.lock());
        let mut ids = turn.await.map_err(|_| unavailable)?;
        if ids.is_empty()
            && let Ok(Applied::ProducerIds(block)) =
                self.cluster.submit(&Command::AllocateProducerIds { count: BLOCK }).await
        {
            *ids = block;
        }
        ids.next().ok_or(unavailable)
    }
}
