//! Carries out what HTTP and `esker queue` ask of a queue. The caller has checked the right to the
//! queue itself, and the rights to its topics are checked here.

use std::collections::BTreeSet;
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
    ANSWER_BYTES_MAX, AcquireRequest, Acquired, deliver, fresh, load, withhold,
};
use crate::queues::requests::{ask, ask_once, has_run, settle, spans};
use crate::queues::{dead_letters, request_ids, status};

const PEEK_DEFAULT: u32 = 10;

/// The right to the queue that an order of this name needs.
pub fn permission(order: &str) -> Operation {
    match order {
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

fn dropping(partition: PartitionId, offsets: std::ops::Range<i64>) -> Settlement {
    let verdict = Disposition::Close(Some(RecordOutcome::Dropped));
    Settlement { partition, offsets, by: Holder::Anybody, disposition: verdict }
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

/// An order that is sent again with the same `idempotency_key` acts once.
pub async fn carry_out(
    coordinators: &Arc<Coordinators>,
    authorizer: &Authorizer,
    queue: &str,
    order: QueueCommand,
    idempotency_key: Option<&str>,
) -> Result<QueueCommandResponse, ApiError> {
    let explained = |problem: ApiError| match (problem.error, &problem.message) {
        (error @ ResponseError::GroupIdNotFound, None) => {
            ApiError::new(error, format!("There is no queue {queue:.255}."))
        }
        (error @ ResponseError::NonEmptyGroup, None) => {
            ApiError::new(error, "The queue has Kafka workers: stop them first.")
        }
        _ => problem,
    };
    coordinators.cluster.check_writable()?;
    let is_change = !matches!(permission((&order).into()), Describe | Read);
    let change = is_change.then(|| format!("Queue {queue:.255}: {:.1000}", format!("{order:?}")));
    let once = request_ids::identify(authorizer, queue, &order, idempotency_key);
    let done = Errands { coordinators, authorizer, queue, once }.run(order).await;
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

struct Errands<'a> {
    coordinators: &'a Arc<Coordinators>,
    authorizer: &'a Authorizer,
    queue: &'a str,
    /// An order makes all its changes to the queue in one errand, which has this name.
    once: Once,
}

impl Errands<'_> {
    async fn run(&self, order: QueueCommand) -> Result<QueueCommandResponse, ApiError> {
        let (coordinators, queue, once) = (self.coordinators, self.queue, self.once);
        let failure =
            |error: Option<String>| error.as_deref().unwrap_or("its worker gave it back").into();
        match order {
            QueueCommand::Describe {} => {
                return Ok(QueueCommandResponse::Status(
                    describe(coordinators, self.authorizer, queue).await?.into(),
                ));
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
                let verdict = Disposition::Release {
                    error: failure(error),
                    delay_ms: delay_ms.map(Into::into),
                };
                return self.settle(leases, verdict).await;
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
                let id = self.authorizer.readable(&topic, partition)?;
                let exists =
                    (0..coordinators.partitions.find(id, Position::Offset(i64::MAX)).await?)
                        .contains(&offset);
                let dropped = exists
                    && settle(coordinators, queue, once, vec![dropping(id, offset..offset + 1)])
                        .await?
                        == [Settled::Done];
                dropped.then_some(()).ok_or(ApiError::new(
                    ResponseError::ResourceNotFound,
                    "The queue has no such unfinished record.",
                ))?;
            }
            QueueCommand::Purge { dead: true } => {
                dead_letters::write_off(coordinators, &self.readable_report().await?, once).await?
            }
            QueueCommand::Purge { dead: false } => {
                let mut drops = Vec::new();
                for (id, lane) in self.readable_report().await?.partitions {
                    drops.push(dropping(
                        id,
                        lane.start..coordinators.partitions.find(id, Position::Latest).await?,
                    ));
                }
                ask_once(coordinators, queue, once, QueueOperation::Settle(drops)).await?;
            }
            QueueCommand::Seek { to, topics } => self.seek(to, topics).await?,
            QueueCommand::Delete {} => self.delete().await?,
        }
        Ok(QueueCommandResponse::Done {})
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
        let wish = AcquireRequest {
            request: self.once.request,
            queue: self.queue.to_owned(),
            worker: format!("{}/{name:.64}", principal.actor.principal).into(),
            partitions: partitions_of(&catalog, &topics).collect(),
            is_local: false,
            count: count.into(),
            size_bytes_max: ANSWER_BYTES_MAX,
            wait: self
                .authorizer
                .limit_wait(Duration::from_millis(wait_ms.min(WAIT_MS_MAX).into())),
            lease_ms: lease_ms.map(Into::into),
        };
        drop(catalog);
        let parcels = deliver(coordinators, wish).await?;
        if let Err(problem) = self.check_still_readable(&topics) {
            withhold(coordinators, self.queue, parcels).await;
            return Err(problem);
        }
        reads.charge(parcels.iter().map(Acquired::taken));
        let (mut records, mut problem) = (Vec::new(), None);
        for parcel in parcels {
            parcel
                .deliveries(coordinators, true)
                .map_or_else(|it| problem = Some(it), |more| records.extend(more));
        }
        problem
            .filter(|_| records.is_empty())
            .map_or(Ok(QueueCommandResponse::Records { records }), Err)
    }

    async fn settle(
        &self,
        leases: Vec<String>,
        verdict: Disposition,
    ) -> Result<QueueCommandResponse, ApiError> {
        if leases.len() > RECORDS_MAX as usize {
            return Err(invalid(format!("An order has at most {RECORDS_MAX} leases.")));
        }
        let settlements = leases.iter().map(|lease| {
            let parts = || {
                let [topic, index, offset, serial] =
                    lease.splitn(5, ':').collect::<Vec<_>>().try_into().ok()?;
                let offset: i64 = offset.parse().ok()?;
                Some((
                    topic,
                    index.parse().ok()?,
                    offset..offset.checked_add(1)?,
                    serial.parse().ok()?,
                ))
            };
            let (topic, index, offsets, serial) =
                parts().ok_or_else(|| invalid(format!("{lease:.300} is not a lease.")))?;
            let partition = self.authorizer.readable(topic, index)?;
            Ok(Settlement {
                partition,
                offsets,
                by: Holder::Lease(serial),
                disposition: verdict.clone(),
            })
        });
        let settlements = settlements.collect::<Result<_, ApiError>>()?;
        let (coordinators, queue) = (self.coordinators, self.queue);
        let outcomes = if let Disposition::Extend(_) = verdict {
            // A repeat extends the leases again, and so says truly whether they hold now.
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
        for lane in spans.chunk_by(|a, b| a.partition == b.partition) {
            let (id, count_max) = (lane[0].partition, count as usize - records.len());
            let Some(topic) = catalog.topics.by_id(id.topic).filter(|_| count_max > 0) else {
                continue;
            };
            self.authorizer.require(Read, Topic, &topic.name)?;
            let how = |it| match dead {
                // Some of the letters may be other queues'.
                true => ReadRequest { count_max: RECORDS_MAX as usize, ..it },
                false => ReadRequest { count_max, ..fresh(coordinators, &settings, it) },
            };
            for parcel in load(
                coordinators,
                lane.to_vec(),
                ANSWER_BYTES_MAX * count_max / count as usize / 4,
                how,
            )
            .await
            {
                reads.charge([parcel.taken()]);
                let shown = parcel.deliveries(coordinators, false)?.into_iter();
                if dead {
                    let both = shown.zip(parcel.records()?);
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

    /// For one who may read all of its topics.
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
            let lanes = status::report(coordinators, self.queue).await?.partitions.into_keys();
            topics
                .extend(lanes.filter_map(|id| Some(catalog.topics.by_id(id.topic)?.name.clone())));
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

    /// The settings go first, or they would bring the queue back.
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
