//! Queues, and the settings of their groups.

use std::time::Duration;

use esker_host::Random;
use esker_schema::operator::{Operation, Outcome};
use esker_schema::queue::{Delivery, Order, Receipt, Status, WAIT_MS_MAX};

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

    /// The order acts once, however often it has to be sent.
    pub async fn order(&self, queue: &str, order: Order) -> Result<Receipt> {
        let idempotency_key = Some(format!("{:032x}", Random::system().u128()));
        let operation = Operation::Queue { queue: queue.to_owned(), order, idempotency_key };
        match self.order_any(&operation).await? {
            Outcome::Queue { receipt } => Ok(receipt),
            other => unexpected(other),
        }
    }

    pub async fn queue(&self, queue: &str) -> Result<Status> {
        match self.order(queue, Order::Describe {}).await? {
            Receipt::Status(status) => Ok(*status),
            other => unexpected(other),
        }
    }

    /// For a pull or a peek.
    pub async fn deliveries(&self, queue: &str, order: Order) -> Result<Vec<Delivery>> {
        match self.order(queue, order).await? {
            Receipt::Records { records } => Ok(records),
            other => unexpected(other),
        }
    }

    /// For an order about leases. Gives those that had ended.
    pub async fn settle(&self, queue: &str, order: Order) -> Result<Vec<String>> {
        match self.order(queue, order).await? {
            Receipt::Settled { lost } => Ok(lost),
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
