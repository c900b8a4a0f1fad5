//! Esker's own request, behind `esker tier`, `esker cluster`, `esker queue` and their like.

mod cluster;
mod mirror;
mod retention;
mod tier;

use bytes::Bytes;
use esker_schema::operator::{Operation, Outcome};

pub use cluster::status as cluster_status;
pub use retention::preview as preview_retention;
pub use tier::row as tier_row;

use super::Problem;
use crate::access::Gate;
use crate::monitor;
use crate::queues::orders;

/// Why an operation failed, and whether asking again may help.
struct Setback {
    message: String,
    retry: bool,
}

impl Setback {
    fn lasting(message: impl ToString) -> Setback {
        Setback { message: message.to_string(), retry: false }
    }

    fn passing(message: impl ToString) -> Setback {
        Setback { message: message.to_string(), retry: true }
    }
}

impl From<Problem> for Setback {
    fn from(Problem { error, message }: Problem) -> Setback {
        Setback {
            message: message.unwrap_or_else(|| error.to_string()),
            retry: error.is_retriable(),
        }
    }
}

impl From<esker_tiering::Error> for Setback {
    fn from(error: esker_tiering::Error) -> Setback {
        use esker_tiering::Error::{Stopped, Unavailable};
        Setback { retry: matches!(error, Stopped | Unavailable(_)), message: error.to_string() }
    }
}

pub async fn handle(gate: &Gate, operation: Operation, records: Bytes) -> Outcome {
    let (node, by) = (&gate.node, &gate.visitor);
    let outcome = async {
        match operation {
            Operation::TierStatus { topic } => tier::status(node, topic).await,
            Operation::TierFlush { topic } => tier::flush(node, topic).await,
            Operation::TierVerify { topic } => tier::verify(node, topic).await,
            Operation::TierGc { topic, dry_run } => tier::sweep(node, topic, dry_run).await,
            Operation::ClusterStatus => Ok(Outcome::ClusterStatus(cluster::status(node))),
            Operation::Drain { node: id } => cluster::drain(node, by, id).await,
            Operation::Resume { node: id } => cluster::resume(node, by, id).await,
            Operation::Remove { node: id } => cluster::remove(node, by, id).await,
            Operation::Rebalance => cluster::rebalance(node, by).await,
            Operation::Queues => Ok(Outcome::Queues { queues: orders::list(gate).await? }),
            Operation::Queue { queue, order, idempotency_key } => {
                let key = idempotency_key.as_deref();
                Ok(Outcome::Queue { receipt: orders::carry_out(gate, &queue, order, key).await? })
            }
            Operation::Health => Ok(Outcome::Health(monitor::health(gate).await)),
            Operation::Lag { name } => {
                Ok(Outcome::Lag { lag: monitor::lag(gate, &name).await?.map(Box::new) })
            }
            Operation::PreviewRetention { topic, changes } => Ok(Outcome::RetentionPreview(
                retention::preview_changes(gate, &topic, &changes).await?,
            )),
            Operation::Copy(copy) => mirror::copy(node, copy, records).await,
            Operation::SealCopy { topic, partition } => mirror::seal(node, &topic, partition).await,
        }
    };
    outcome.await.unwrap_or_else(|Setback { message, retry }| Outcome::Error { message, retry })
}
