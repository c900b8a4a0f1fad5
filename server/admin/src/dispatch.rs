//! Routes an operation to the code that carries it out.

use std::sync::Arc;

use bytes::Bytes;
use esker_api_types::operator::{Operation, Outcome, RetentionPreview};
use esker_cluster::ApiError;
use esker_coordination::queues::commands;
use esker_metadata::settings::Alteration;
use esker_monitor::{cluster_health, cluster_status, preview_retention, reader_lag};
use esker_security::{Authorizer, Principal, Subject};
use futures::future::BoxFuture;
use kafka_protocol::ResponseError;

use crate::admin::Admin;
use crate::error::OperationError;
use crate::permissions::check_operation;
use crate::{mirror, nodes, restart, tier, undo};

impl Admin {
    /// Checks the principal's right to `operation`, and carries it out. Only a copy has `records`.
    pub fn operate(
        self: Arc<Self>,
        principal: Arc<Principal>,
        operation: Operation,
        records: Bytes,
    ) -> BoxFuture<'static, Outcome> {
        Box::pin(async move {
            let authorizer =
                Authorizer::new(self.security.clone(), principal, Subject::Named(operation.name()));
            match check_operation(&authorizer, &operation) {
                Ok(()) => handle(&self, &authorizer, operation, records).await,
                Err(message) => Outcome::Error { message, retry: false },
            }
        })
    }
}

async fn handle(
    admin: &Admin,
    authorizer: &Authorizer,
    operation: Operation,
    records: Bytes,
) -> Outcome {
    let by = &authorizer.principal;
    let outcome = async {
        match operation {
            Operation::TierStatus { topic } => tier::status(admin, topic).await,
            Operation::TierFlush { topic } => tier::flush(admin, topic).await,
            Operation::TierVerify { topic } => tier::verify(admin, topic).await,
            Operation::TierGc { topic, dry_run } => tier::sweep(admin, topic, dry_run).await,
            Operation::ClusterStatus => Ok(Outcome::ClusterStatus(cluster_status(&admin.cluster))),
            Operation::Drain { node: id } => nodes::drain(admin, by, id).await,
            Operation::Resume { node: id } => nodes::resume(admin, by, id).await,
            Operation::Remove { node: id } => nodes::remove(admin, by, id).await,
            Operation::Rebalance => nodes::rebalance(admin, by).await,
            Operation::Queues => Ok(Outcome::Queues {
                queues: commands::list(&admin.coordinators, authorizer).await?,
            }),
            Operation::Queue { queue, order, idempotency_key } => {
                let key = idempotency_key.as_deref();
                Ok(Outcome::Queue {
                    receipt: commands::carry_out(
                        &admin.coordinators,
                        authorizer,
                        &queue,
                        order,
                        key,
                    )
                    .await?,
                })
            }
            Operation::Health => {
                Ok(Outcome::Health(cluster_health(&admin.monitor, authorizer).await))
            }
            Operation::Lag { name } => Ok(Outcome::Lag {
                lag: reader_lag(&admin.monitor, authorizer, &name).await?.map(Box::new),
            }),
            Operation::PreviewRetention { topic, changes } => Ok(Outcome::RetentionPreview(
                preview_changes(admin, authorizer, &topic, &changes).await?,
            )),
            Operation::UndoPeriod { topic } => undo::undo_period(admin, &topic),
            Operation::DeletedTopics => undo::deleted_topics(admin).await,
            Operation::RecoverTopic { id, name } => undo::recover_topic(admin, by, &id, name).await,
            Operation::PurgeTopic { id } => undo::purge_topic(admin, by, &id).await,
            Operation::RecoverRecords { topic, dry_run } => {
                undo::recover_records(admin, by, &topic, dry_run).await
            }
            Operation::PurgeRecords { topic } => undo::purge_records(admin, by, &topic).await,
            Operation::RestartPartitions { topic, partitions, dry_run, confirmed_ends } => {
                restart::restart_partitions(
                    admin,
                    by,
                    &topic,
                    &partitions,
                    dry_run,
                    &confirmed_ends,
                )
                .await
            }
            Operation::Copy(copy) => mirror::copy(admin, copy, records).await,
            Operation::SealCopy { topic, partition } => {
                mirror::seal(admin, &topic, partition).await
            }
        }
    };
    outcome
        .await
        .unwrap_or_else(|OperationError { message, retry }| Outcome::Error { message, retry })
}

async fn preview_changes(
    admin: &Admin,
    authorizer: &Authorizer,
    name: &str,
    changes: &[(String, Option<String>)],
) -> Result<RetentionPreview, ApiError> {
    let catalog = admin.cluster.catalog();
    let topic = catalog.topics.by_name(name).ok_or(ResponseError::UnknownTopicOrPartition)?;
    let alterations = Vec::from_iter(changes.iter().map(|(key, value)| match value {
        Some(value) => Alteration::set(key, Some(value)),
        None => Alteration::delete(key),
    }));
    preview_retention(&admin.monitor, authorizer, topic, &alterations).await
}
