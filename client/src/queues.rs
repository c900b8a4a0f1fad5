//! Queues, and the settings of their groups.

use std::time::Duration;

use esker_api_types::operator::{Operation, Outcome};
use esker_api_types::queue::{Delivery, QueueCommand, QueueCommandResponse, Status, WAIT_MS_MAX};
use esker_host::Random;

use crate::operator::ask;
use crate::{Client, Error, Result};

/// A node may look for a coordinator and then for a leader, after a long poll.
const ORDER_TIMEOUT: Duration = Duration::from_millis(WAIT_MS_MAX as u64 + 30_000);

fn unexpected<T>(_: impl Sized) -> Result<T> {
    Err(Error::malformed("the node has answered another question"))
}

impl Client {
    pub async fn queues(&self) -> Result<Vec<Status>> {
        match self.order_any(&Operation::Queues).await? {
            Outcome::Queues { queues } => Ok(queues),
            other => unexpected(other),
        }
    }

    /// The request takes effect once, however often it has to be sent.
    pub async fn order(&self, queue: &str, order: QueueCommand) -> Result<QueueCommandResponse> {
        let idempotency_key = Some(format!("{:032x}", Random::system().u128()));
        let operation = Operation::Queue { queue: queue.to_owned(), order, idempotency_key };
        match self.order_any(&operation).await? {
            Outcome::Queue { receipt } => Ok(receipt),
            other => unexpected(other),
        }
    }

    pub async fn queue(&self, queue: &str) -> Result<Status> {
        match self.order(queue, QueueCommand::Describe {}).await? {
            QueueCommandResponse::Status(status) => Ok(*status),
            other => unexpected(other),
        }
    }

    /// For a pull or a peek.
    pub async fn deliveries(&self, queue: &str, order: QueueCommand) -> Result<Vec<Delivery>> {
        match self.order(queue, order).await? {
            QueueCommandResponse::Records { records } => Ok(records),
            other => unexpected(other),
        }
    }

    /// For a request about leases. Returns the leases that had already ended.
    pub async fn settle(&self, queue: &str, order: QueueCommand) -> Result<Vec<String>> {
        match self.order(queue, order).await? {
            QueueCommandResponse::Settled { lost } => Ok(lost),
            other => unexpected(other),
        }
    }

    async fn order_any(&self, operation: &Operation) -> Result<Outcome> {
        self.retry(|| async {
            ask(self.any_broker().await?.with_timeout(ORDER_TIMEOUT), operation).await
        })
        .await
    }
}
