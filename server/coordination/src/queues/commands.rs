//! Carries out what HTTP and `esker queue` ask of a queue. The caller has checked the right to the
//! queue itself, and the rights to its topics are checked here.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use esker_access::Operation;
use esker_access::Operation::{AlterConfigs, Delete, Describe, Read};
use esker_access::ResourceType::{Group, Topic};
use esker_api_types::queue::{
    Position, QueueCommand, QueueCommandResponse, RECORDS_MAX, Status, WAIT_MS_MAX,
};
use esker_cluster::ApiError;
use esker_coordinator::queues::{
    Disposition, Holder, Once, QueueOperation, QueueReport, QueueResponse, RecordOutcome, Settled,
    Settlement, When,
};
use esker_metadata::catalog::Command;
use esker_metadata::settings::Alteration;
use esker_partition::{ReadRequest, partitions_of};
use esker_security::{AuditEvent, Authorizer};
use esker_types::PartitionId;
use kafka_protocol::ResponseError;

use crate::coordinators::Coordinators;
use crate::queues::delivery::{
    ANSWER_BYTES_MAX, AcquireRequest, Acquired, check_settings_are_current, deliver, load,
    with_queue_filters, withhold,
};
use crate::queues::requests::{ask, ask_once, has_run, settle, spans};
use crate::queues::{dead_letters, request_ids, status};

const PEEK_DEFAULT: u32 = 10;

/// Returns the right to the queue that the named command needs.
pub fn permission(command_name: &str) -> Operation {
    match command_name {
        "describe" => Describe,
        "peek" | "pull" | "ack" | "nack" | "extend" | "release" => Read,
        "delete" => Delete,
        _ => AlterConfigs,
    }
}

fn invalid(message: impl ToString) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

fn limit(asked: Option<u32>, default: u32) -> Result<u32, ApiError> {
    let limit = Some(asked.unwrap_or(default)).filter(|it| (1..=RECORDS_MAX).contains(it));
    limit.ok_or_else(|| invalid(format!("The limit is from 1 to {RECORDS_MAX}.")))
}

fn drop_settlement(partition: PartitionId, offsets: Range<i64>) -> Settlement {
    let disposition = Disposition::Close(Some(RecordOutcome::Dropped));
    Settlement { partition, offsets, by: Holder::Anybody, disposition }
}

/// Splits `TOPIC:PARTITION:OFFSET:SERIAL`. The offset is returned as a range of one record.
fn parse_lease(lease: &str) -> Option<(&str, i32, Range<i64>, u64)> {
    let [topic, index, offset, serial] =
        lease.splitn(5, ':').collect::<Vec<_>>().try_into().ok()?;
    let offset: i64 = offset.parse().ok()?;
    Some((topic, index.parse().ok()?, offset..offset.checked_add(1)?, serial.parse().ok()?))
}

pub async fn list(
    coordinators: &Coordinators,
    authorizer: &Authorizer,
) -> Result<Vec<Status>, ApiError> {
    let mut statuses = Vec::new();
    for queue in status::names(coordinators).await?.iter().filter(|it| authorizer.shows(Group, it))
    {
        match describe(coordinators, authorizer, queue).await {
            Err(ResponseError::GroupIdNotFound) => {}
            status => statuses.push(status?),
        }
    }
    Ok(statuses)
}

async fn describe(
    coordinators: &Coordinators,
    authorizer: &Authorizer,
    queue: &str,
) -> Result<Status, ResponseError> {
    let mut status = status::describe(coordinators, queue).await?;
    status.partitions.retain(|it| authorizer.shows(Topic, &it.topic));
    Ok(status)
}

/// Runs a command. A command that is sent again with the same `idempotency_key` takes effect once.
pub async fn carry_out(
    coordinators: &Arc<Coordinators>,
    authorizer: &Authorizer,
    queue: &str,
    command: QueueCommand,
    idempotency_key: Option<&str>,
) -> Result<QueueCommandResponse, ApiError> {
    let explained = |problem: ApiError| match (problem.error, &problem.message) {
        (error @ ResponseError::GroupIdNotFound, None) => {
            ApiError::new(error, format!("There is no queue {queue:.255}."))
        }
        (error @ ResponseError::NonEmptyGroup, None) => {
            ApiError::new(error, "The queue has Kafka workers: stop them first.")
        }
        (error @ ResponseError::ThrottlingQuotaExceeded, None) => ApiError::new(
            error,
            "The queue's shard remembers too many recent commands to take another: try again later.",
        ),
        _ => problem,
    };
    coordinators.cluster.check_writable()?;
    check_settings_are_current(coordinators)?;
    let is_change = !matches!(permission((&command).into()), Describe | Read);
    let change = is_change.then(|| format!("Queue {queue:.255}: {:.1000}", format!("{command:?}")));
    let once =
        request_ids::identify(&coordinators.cluster, authorizer, queue, &command, idempotency_key);
    let done = CommandRunner { coordinators, authorizer, queue, once }.run(command).await;
    if let Some(change) = change {
        let outcome = done.as_ref().map_or_else(|it| format!("{:?}", it.error), |_| "done".into());
        coordinators.security.audit.record(
            AuditEvent::Change,
            &authorizer.principal.actor,
            format_args!("{change}: {outcome}"),
        );
    }
    done.map_err(explained)
}

struct CommandRunner<'a> {
    coordinators: &'a Arc<Coordinators>,
    authorizer: &'a Authorizer,
    queue: &'a str,
    /// A command makes all its changes to the queue in one operation, which has this id.
    once: Once,
}

impl CommandRunner<'_> {
    async fn run(&self, command: QueueCommand) -> Result<QueueCommandResponse, ApiError> {
        let (coordinators, queue, once) = (self.coordinators, self.queue, self.once);
        let failure =
            |error: Option<String>| error.as_deref().unwrap_or("its worker gave it back").into();
        match command {
            QueueCommand::Describe {} => {
                let status = describe(coordinators, self.authorizer, queue).await?;
                return Ok(QueueCommandResponse::Status(status.into()));
            }
            QueueCommand::Peek { limit: count, dead } => {
                return self.peek(limit(count, PEEK_DEFAULT)?, dead).await;
            }
            QueueCommand::Pull { limit: count, wait_ms, lease_ms, worker } => {
                return self.pull(limit(count, 1)?, wait_ms, lease_ms, worker).await;
            }
            QueueCommand::Ack { leases } => {
                return self
                    .settle(leases, Disposition::Close(Some(RecordOutcome::Accepted)))
                    .await;
            }
            QueueCommand::Nack { leases, error, reject: true, .. } => {
                return self.settle(leases, Disposition::Reject { error: failure(error) }).await;
            }
            QueueCommand::Nack { leases, error, delay_ms, .. } => {
                let disposition = Disposition::Release {
                    error: failure(error),
                    delay_ms: delay_ms.map(Into::into),
                };
                return self.settle(leases, disposition).await;
            }
            QueueCommand::Extend { leases, lease_ms } => {
                return self.settle(leases, Disposition::Extend(lease_ms.map(Into::into))).await;
            }
            QueueCommand::Release { leases } => {
                return self.settle(leases, Disposition::Return { delay_ms: 0 }).await;
            }
            QueueCommand::Redrive { limit: count } => {
                let (count, report) = (limit(count, RECORDS_MAX)?, self.readable_report().await?);
                return dead_letters::redrive(coordinators, &report, once, count as usize).await;
            }
            QueueCommand::Pause {} => {
                _ = ask_once(coordinators, queue, once, QueueOperation::Pause(true)).await?
            }
            QueueCommand::Resume {} => {
                _ = ask_once(coordinators, queue, once, QueueOperation::Pause(false)).await?
            }
            QueueCommand::Drop { topic, partition, offset } => {
                self.drop_record(&topic, partition, offset).await?
            }
            QueueCommand::Purge { dead: true } => {
                dead_letters::write_off(coordinators, &self.readable_report().await?, once).await?
            }
            QueueCommand::Purge { dead: false } => self.purge().await?,
            QueueCommand::Seek { to, topics } => self.seek(to, topics).await?,
            QueueCommand::Delete {} => self.delete().await?,
        }
        Ok(QueueCommandResponse::Done {})
    }

    async fn drop_record(&self, topic: &str, index: i32, offset: i64) -> Result<(), ApiError> {
        let id = self.authorizer.readable(topic, index)?;
        let end = self.coordinators.partitions.find(id, Position::Offset(i64::MAX)).await?;
        if (0..end).contains(&offset) {
            let drops = vec![drop_settlement(id, offset..offset + 1)];
            if settle(self.coordinators, self.queue, self.once, drops).await? == [Settled::Done] {
                return Ok(());
            }
        }
        Err(ApiError::new(
            ResponseError::ResourceNotFound,
            "The queue has no such unfinished record.",
        ))
    }

    /// Drops every unfinished record of the queue.
    async fn purge(&self) -> Result<(), ApiError> {
        let mut drops = Vec::new();
        for (id, partition) in self.readable_report().await?.partitions {
            let end = self.coordinators.partitions.find(id, Position::Latest).await?;
            drops.push(drop_settlement(id, partition.start..end));
        }
        ask_once(self.coordinators, self.queue, self.once, QueueOperation::Settle(drops)).await?;
        Ok(())
    }

    async fn pull(
        &self,
        count: u32,
        wait_ms: u32,
        lease_ms: Option<u32>,
        name: Option<String>,
    ) -> Result<QueueCommandResponse, ApiError> {
        let (coordinators, principal, catalog) =
            (self.coordinators, &self.authorizer.principal, self.coordinators.cluster.catalog());
        let topics = catalog.queue_settings(self.queue).topics;
        if topics.is_empty() {
            status::report(coordinators, self.queue).await?;
            return Err(invalid("The queue has no topics of its own: set its queue.topics."));
        }
        topics.iter().try_for_each(|topic| self.authorizer.require(Read, Topic, topic))?;
        let reads = coordinators.security.http_read_quotas(principal)?;
        let name = name.unwrap_or_else(|| principal.actor.address.to_string());
        let acquire = AcquireRequest {
            request: self.once.request,
            queue: self.queue.to_owned(),
            worker: format!("{}/{name:.64}", principal.actor.principal).into(),
            partitions: partitions_of(&catalog, &topics).collect(),
            is_kafka_worker: false,
            count: count.into(),
            size_bytes_max: ANSWER_BYTES_MAX,
            wait: self
                .authorizer
                .limit_wait(Duration::from_millis(wait_ms.min(WAIT_MS_MAX).into())),
            lease_ms: lease_ms.map(Into::into),
        };
        drop(catalog);
        let acquisitions = deliver(coordinators, acquire).await?;
        if let Err(problem) = self.check_still_readable(&topics) {
            withhold(coordinators, self.queue, acquisitions).await;
            return Err(problem);
        }
        reads.charge(acquisitions.iter().map(Acquired::bytes_read));
        let mut records = Vec::new();
        let mut last_error = None;
        for acquired in acquisitions {
            match acquired.deliveries(coordinators, true) {
                Ok(deliveries) => records.extend(deliveries),
                Err(error) => last_error = Some(error),
            }
        }
        match last_error {
            Some(error) if records.is_empty() => Err(error),
            _ => Ok(QueueCommandResponse::Records { records }),
        }
    }

    async fn settle(
        &self,
        leases: Vec<String>,
        disposition: Disposition,
    ) -> Result<QueueCommandResponse, ApiError> {
        if leases.len() > RECORDS_MAX as usize {
            return Err(invalid(format!("A command has at most {RECORDS_MAX} leases.")));
        }
        let settlements = leases.iter().map(|lease| {
            let (topic, index, offsets, serial) = parse_lease(lease)
                .ok_or_else(|| invalid(format!("{lease:.300} is not a lease.")))?;
            let partition = self.authorizer.readable(topic, index)?;
            Ok(Settlement {
                partition,
                offsets,
                by: Holder::Lease(serial),
                disposition: disposition.clone(),
            })
        });
        let settlements = settlements.collect::<Result<_, ApiError>>()?;
        let (coordinators, queue) = (self.coordinators, self.queue);
        let outcomes = if let Disposition::Extend(_) = disposition {
            // A repeated request extends the leases again, so its response says correctly whether
            // they are still held.
            match ask(coordinators, queue, QueueOperation::Settle(settlements)).await? {
                QueueResponse::Settled(outcomes) => outcomes,
                _ => return Err(ResponseError::CoordinatorNotAvailable.into()),
            }
        } else {
            settle(coordinators, queue, self.once, settlements).await?
        };
        let outcomes = leases.into_iter().zip(outcomes);
        let lost =
            outcomes.filter(|(_, outcome)| *outcome != Settled::Done).map(|(lease, _)| lease);
        Ok(QueueCommandResponse::Settled { lost: lost.collect() })
    }

    async fn peek(&self, count: u32, dead: bool) -> Result<QueueCommandResponse, ApiError> {
        let (coordinators, catalog) = (self.coordinators, self.coordinators.cluster.catalog());
        let (report, settings) =
            (status::report(coordinators, self.queue).await?, catalog.queue_settings(self.queue));
        let spans = match dead {
            true => dead_letters::pending(coordinators, &report).await?,
            // Some of the offsets may hold no record.
            false => {
                spans(coordinators, self.queue, QueueOperation::Peek(2 * i64::from(count) + 8))
                    .await?
            }
        };
        let (mut records, reads) =
            (Vec::new(), coordinators.security.http_read_quotas(&self.authorizer.principal)?);
        for partition_spans in spans.chunk_by(|a, b| a.partition == b.partition) {
            let (id, count_max) = (partition_spans[0].partition, count as usize - records.len());
            let Some(topic) = catalog.topics.by_id(id.topic).filter(|_| count_max > 0) else {
                continue;
            };
            self.authorizer.require(Read, Topic, &topic.name)?;
            let how = |it| match dead {
                // Some of the dead letters may belong to other queues.
                true => ReadRequest { count_max: RECORDS_MAX as usize, ..it },
                false => {
                    ReadRequest { count_max, ..with_queue_filters(coordinators, &settings, it) }
                }
            };
            for acquired in load(
                coordinators,
                partition_spans.to_vec(),
                ANSWER_BYTES_MAX * count_max / count as usize / 4,
                how,
            )
            .await
            {
                reads.charge([acquired.bytes_read()]);
                let shown = acquired.deliveries(coordinators, false)?.into_iter();
                if dead {
                    let both = shown.zip(acquired.records()?);
                    records.extend(both.filter_map(|(it, (_, letter, _))| {
                        dead_letters::explain(self.queue, it, &letter)
                    }));
                } else {
                    records.extend(shown);
                }
                records.truncate(count as usize);
            }
        }
        self.check_still_readable(records.iter().map(|record| &record.topic))?;
        Ok(QueueCommandResponse::Records { records })
    }

    /// A right may have been revoked while the request waited for records.
    fn check_still_readable<'t>(
        &self,
        topics: impl IntoIterator<Item = &'t String>,
    ) -> Result<(), ApiError> {
        let Some(authorizer) = self.authorizer.changed() else { return Ok(()) };
        authorizer.require(Read, Group, self.queue)?;
        topics.into_iter().try_for_each(|topic| authorizer.require(Read, Topic, topic))
    }

    /// Returns the queue's report, if the principal may read all of the queue's topics.
    async fn readable_report(&self) -> Result<QueueReport, ApiError> {
        let (report, catalog) = (
            status::report(self.coordinators, self.queue).await?,
            self.coordinators.cluster.catalog(),
        );
        let mut topics = report.partitions.keys().filter_map(|id| catalog.topics.by_id(id.topic));
        topics.try_for_each(|topic| self.authorizer.require(Read, Topic, &topic.name))?;
        Ok(report)
    }

    async fn seek(&self, to: Position, named: Vec<String>) -> Result<(), ApiError> {
        let (coordinators, catalog) = (self.coordinators, self.coordinators.cluster.catalog());
        let mut topics = BTreeSet::from_iter(named);
        if topics.is_empty() {
            let ids = status::report(coordinators, self.queue).await?.partitions.into_keys();
            topics.extend(ids.filter_map(|id| Some(catalog.topics.by_id(id.topic)?.name.clone())));
        }
        topics.iter().try_for_each(|topic| self.authorizer.readable(topic, 0).map(drop))?;
        let own = catalog.queue_settings(self.queue).topics;
        if let Some(other) = topics.iter().find(|it| !own.is_empty() && !own.contains(it)) {
            return Err(invalid(format!("The queue does not draw from {other}.")));
        }
        let mut offsets = Vec::new();
        for id in Vec::from_iter(partitions_of(&catalog, &topics)) {
            offsets.push((id, coordinators.partitions.find(id, to).await?));
        }
        match ask_once(
            coordinators,
            self.queue,
            self.once,
            QueueOperation::Seek { offsets, when: When::Always },
        )
        .await
        {
            Err(ResponseError::GroupIdNotFound) => Err(invalid("A consumer group has that name.")),
            sought => Ok(sought.map(drop)?),
        }
    }

    /// Deletes the queue. Its settings are deleted first, or they would create the queue again.
    async fn delete(&self) -> Result<(), ApiError> {
        let (coordinators, group) = (self.coordinators, self.queue.to_owned());
        let report = status::report(coordinators, self.queue).await;
        // After an earlier attempt the queue is missing, or it is a new one of the same name.
        if has_run(coordinators, self.queue, self.once).await? {
            return Ok(());
        }
        if report?.members > 0 {
            return Err(ResponseError::NonEmptyGroup.into());
        }
        let names = coordinators.cluster.catalog().overrides_of_group(&group).queue.into_keys();
        let alterations = names.map(|name| Alteration::delete(&name));
        let command = Command::AlterGroupSettings {
            group,
            replace: false,
            alterations: alterations.collect(),
        };
        coordinators.security.change_catalog(&self.authorizer.principal, command, false).await?;
        coordinators.cluster.spread_catalog().await;
        Ok(ask_once(coordinators, self.queue, self.once, QueueOperation::Delete).await.map(drop)?)
    }
}
