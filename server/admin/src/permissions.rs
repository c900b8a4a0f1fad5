//! The right that each operation needs.

use esker_access::Operation::{Alter, Delete, Describe, Write};
use esker_api_types::operator::{Copy, Operation};
use esker_coordination::queues::commands;
use esker_security::Authorizer;

/// The error is a sentence for the operator.
pub fn check_operation(authorizer: &Authorizer, operation: &Operation) -> Result<(), String> {
    let needed = match operation {
        // A copy can carry any producer's batches and markers, and move the log start.
        Operation::Copy(Copy { topic, .. }) | Operation::SealCopy { topic, .. } => {
            let allowed =
                [Write, Alter, Delete].into_iter().try_for_each(|it| authorizer.topic(it, topic));
            return allowed
                .map_err(|_| "this needs the rights to write, alter and delete the topic".into());
        }
        // The listing has only the queues that the authorizer shows.
        Operation::Queues => return Ok(()),
        Operation::Queue { queue, order, .. } => {
            let needed = commands::permission(order.into());
            return authorizer
                .group(needed, queue)
                .map_err(|_| format!("this needs the right to {needed} the queue"));
        }
        Operation::PreviewRetention { topic, .. } => {
            return authorizer
                .topic(esker_access::Operation::AlterConfigs, topic)
                .map_err(|_| "this needs the right to alter the topic's settings".into());
        }
        Operation::UndoPeriod { topic } => {
            return authorizer
                .topic(Describe, topic)
                .map_err(|_| "this needs the right to describe the topic".into());
        }
        Operation::Lag { name } => {
            return authorizer
                .group(Describe, name)
                .map_err(|_| "this needs the right to describe the group".into());
        }
        Operation::TierStatus { .. }
        | Operation::ClusterStatus
        | Operation::Health
        | Operation::DeletedTopics => Describe,
        Operation::TierFlush { .. }
        | Operation::TierVerify { .. }
        | Operation::TierGc { .. }
        | Operation::RecoverTopic { .. }
        | Operation::PurgeTopic { .. }
        | Operation::RecoverRecords { .. }
        | Operation::PurgeRecords { .. }
        | Operation::RestartPartitions { .. }
        | Operation::Drain { .. }
        | Operation::Resume { .. }
        | Operation::Remove { .. }
        | Operation::Rebalance => Alter,
    };
    authorizer.cluster(needed).map_err(|_| format!("this needs the right to {needed} the cluster"))
}
