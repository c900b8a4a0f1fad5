//! Producer ids. Each node takes them from the catalog in blocks.

use std::time::Duration;

use esker_metadata::catalog::{Applied, Command};
use kafka_protocol::ResponseError;

use crate::coordinators::Coordinators;

const BLOCK: u32 = 10_000;

impl Coordinators {
    pub async fn new_producer_id(&self) -> Result<i64, ResponseError> {
        let unavailable = ResponseError::CoordinatorLoadInProgress;
        // Without a catalog leader, each caller waiting for the lock would otherwise wait out its
        // own timeout in turn.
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
