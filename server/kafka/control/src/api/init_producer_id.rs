//! InitProducerId.

use esker_coordinator::transactions::Producer;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};

use crate::api::transactions;
use crate::broker::Broker;
use crate::session::Caller;

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let is_half_named = (request.producer_id.0 == -1) != (request.producer_epoch == -1);
    let producer = match &request.transactional_id {
        _ if is_half_named => Err(ResponseError::InvalidRequest),
        None => broker.coordinators.new_producer_id().await.map(|id| Producer { id, epoch: 0 }),
        Some(id) => transactions::init(broker, caller, id, &request).await,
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
