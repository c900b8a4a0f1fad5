//! Carries out what HTTP and `esker queue` ask of a queue. The caller has checked the right to the
//! queue itself, and the rights to its topics are checked here.

use std::collections::BTreeSet;
use std::time::Duration;

use esker_access::Operation::{self, AlterConfigs, Delete, Describe, Read};
use esker_access::ResourceType::{Group, Topic};
use esker_coordinator::catalog::Command;
use esker_coordinator::groups::queues::ask::{
    Answer, Errand, Holder, Once, Report, Settled, Settlement, Verdict, When,
};
use esker_coordinator::groups::queues::state::Fate;
use esker_coordinator::settings::Alteration;
use esker_schema::queue::{Order, Position, RECORDS_MAX, Receipt, Status, WAIT_MS_MAX};
use esker_segment::PartitionId;
use kafka_protocol::ResponseError;

use super::delivery::{Parcel, Wish, deliver, fresh, load, withhold};
use super::{ask, ask_once, has_run, letters, retries, settle, spans, status};
use crate::access::{Event, Gate};
use crate::api::Problem;
use crate::partition::Reading;
use crate::reach::partitions_of;

/// Of the records in one answer.
pub const ANSWER_BYTES_MAX: usize = 1 << 20;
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

fn invalid(message: impl ToString) -> Problem {
    Problem::new(ResponseError::InvalidRequest, message)
}

fn limit(asked: Option<u32>, default: u32) -> Result<u32, Problem> {
    let limit = Some(asked.unwrap_or(default)).filter(|it| (1..=RECORDS_MAX).contains(it));
    limit.ok_or_else(|| invalid(format!("The limit is from 1 to {RECORDS_MAX}.")))
}

fn dropping(partition: PartitionId, offsets: std::ops::Range<i64>) -> Settlement {
    let verdict = Verdict::Close(Some(Fate::Dropped));
    Settlement { partition, offsets, by: Holder::Anybody, verdict }
}

pub async fn list(gate: &Gate) -> Result<Vec<Status>, Problem> {
    let mut statuses = Vec::new();
    for queue in status::names(&gate.node).await?.iter().filter(|it| gate.shows(Group, it)) {
        match describe(gate, queue).await {
            Err(ResponseError::GroupIdNotFound) => {}
            status => statuses.push(status?),
        }
    }
    Ok(statuses)
}

async fn describe(gate: &Gate, queue: &str) -> Result<Status, ResponseError> {
    let mut status = status::describe(&gate.node, queue).await?;
    status.partitions.retain(|it| gate.shows(Topic, &it.topic));
    Ok(status)
}

/// An order that is sent again with the same `idempotency_key` acts once.
pub async fn carry_out(
    gate: &Gate,
    queue: &str,
    order: Order,
    idempotency_key: Option<&str>,
) -> Result<Receipt, Problem> {
    let explained = |problem: Problem| match (problem.error, &problem.message) {
        (error @ ResponseError::GroupIdNotFound, None) => {
            Problem::new(error, format!("There is no queue {queue:.255}."))
        }
        (error @ ResponseError::NonEmptyGroup, None) => {
            Problem::new(error, "The queue has Kafka workers: stop them first.")
        }
        _ => problem,
    };
    gate.node.check_writable()?;
    let is_change = !matches!(permission((&order).into()), Describe | Read);
    let change = is_change.then(|| format!("Queue {queue:.255}: {:.1000}", format!("{order:?}")));
    let once = retries::identify(gate, queue, &order, idempotency_key);
    let done = Errands { gate, queue, once }.run(order).await;
    if let Some(change) = change {
        let outcome = done.as_ref().map_or_else(|it| format!("{:?}", it.error), |_| "done".into());
        gate.node.audit(Event::Change, &gate.visitor.actor, format_args!("{change}: {outcome}"));
    }
    done.map_err(explained)
}

struct Errands<'a> {
    gate: &'a Gate,
    queue: &'a str,
    /// An order makes all its changes to the queue in one errand, which has this name.
    once: Once,
}

impl Errands<'_> {
    async fn run(&self, order: Order) -> Result<Receipt, Problem> {
        let (node, queue, once) = (&self.gate.node, self.queue, self.once);
        let failure =
            |error: Option<String>| error.as_deref().unwrap_or("its worker gave it back").into();
        match order {
            Order::Describe {} => {
                return Ok(Receipt::Status(describe(self.gate, queue).await?.into()));
            }
            Order::Peek { limit: count, dead } => {
                return self.peek(limit(count, PEEK_DEFAULT)?, dead).await;
            }
            Order::Pull { limit: count, wait_ms, lease_ms, worker } => {
                return self.pull(limit(count, 1)?, wait_ms, lease_ms, worker).await;
            }
            Order::Ack { leases } => {
                return self.settle(leases, Verdict::Close(Some(Fate::Accepted))).await;
            }
            Order::Nack { leases, error, reject: true, .. } => {
                return self.settle(leases, Verdict::Reject { error: failure(error) }).await;
            }
            Order::Nack { leases, error, delay_ms, .. } => {
                let verdict =
                    Verdict::Release { error: failure(error), delay_ms: delay_ms.map(Into::into) };
                return self.settle(leases, verdict).await;
            }
            Order::Extend { leases, lease_ms } => {
                return self.settle(leases, Verdict::Extend(lease_ms.map(Into::into))).await;
            }
            Order::Release { leases } => {
                return self.settle(leases, Verdict::Return { delay_ms: 0 }).await;
            }
            Order::Redrive { limit: count } => {
                let (count, report) = (limit(count, RECORDS_MAX)?, self.readable_report().await?);
                return letters::redrive(node, &report, once, count as usize).await;
            }
            Order::Pause {} => _ = ask_once(node, queue, once, Errand::Pause(true)).await?,
            Order::Resume {} => _ = ask_once(node, queue, once, Errand::Pause(false)).await?,
            Order::Drop { topic, partition, offset } => {
                let id = self.gate.readable(&topic, partition)?;
                let exists =
                    (0..node.find(id, Position::Offset(i64::MAX)).await?).contains(&offset);
                let dropped = exists
                    && settle(node, queue, once, vec![dropping(id, offset..offset + 1)]).await?
                        == [Settled::Done];
                dropped.then_some(()).ok_or(Problem::new(
                    ResponseError::ResourceNotFound,
                    "The queue has no such unfinished record.",
                ))?;
            }
            Order::Purge { dead: true } => {
                letters::write_off(node, &self.readable_report().await?, once).await?
            }
            Order::Purge { dead: false } => {
                let mut drops = Vec::new();
                for (id, lane) in self.readable_report().await?.lanes {
                    drops.push(dropping(id, lane.start..node.find(id, Position::Latest).await?));
                }
                ask_once(node, queue, once, Errand::Settle(drops)).await?;
            }
            Order::Seek { to, topics } => self.seek(to, topics).await?,
            Order::Delete {} => self.delete().await?,
        }
        Ok(Receipt::Done {})
    }

    async fn pull(
        &self,
        count: u32,
        wait_ms: u32,
        lease_ms: Option<u32>,
        name: Option<String>,
    ) -> Result<Receipt, Problem> {
        let (node, visitor, catalog) =
            (&self.gate.node, &self.gate.visitor, self.gate.node.catalog());
        let topics = catalog.queue_settings(self.queue).topics;
        if topics.is_empty() {
            status::report(node, self.queue).await?;
            return Err(invalid("The queue has no topics of its own: set its queue.topics."));
        }
        topics.iter().try_for_each(|topic| self.gate.require(Read, Topic, topic))?;
        let reads = visitor.spare_reads(node)?;
        let name = name.unwrap_or_else(|| visitor.actor.address.to_string());
        let wish = Wish {
            request: self.once.request,
            queue: self.queue.to_owned(),
            worker: format!("{}/{name:.64}", visitor.actor.principal).into(),
            partitions: partitions_of(&catalog, &topics).collect(),
            is_local: false,
            count: count.into(),
            size_bytes_max: ANSWER_BYTES_MAX,
            wait: self.gate.limit_wait(Duration::from_millis(wait_ms.min(WAIT_MS_MAX).into())),
            lease_ms: lease_ms.map(Into::into),
        };
        drop(catalog);
        let parcels = deliver(node, wish).await?;
        if let Err(problem) = self.check_still_readable(&topics) {
            withhold(node, self.queue, parcels).await;
            return Err(problem);
        }
        reads.charge(node, parcels.iter().map(Parcel::taken));
        let (mut records, mut problem) = (Vec::new(), None);
        for parcel in parcels {
            parcel
                .deliveries(node, true)
                .map_or_else(|it| problem = Some(it), |more| records.extend(more));
        }
        problem.filter(|_| records.is_empty()).map_or(Ok(Receipt::Records { records }), Err)
    }

    async fn settle(&self, leases: Vec<String>, verdict: Verdict) -> Result<Receipt, Problem> {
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
            let partition = self.gate.readable(topic, index)?;
            Ok(Settlement {
                partition,
                offsets,
                by: Holder::Lease(serial),
                verdict: verdict.clone(),
            })
        });
        let settlements = settlements.collect::<Result<_, Problem>>()?;
        let (node, queue) = (&self.gate.node, self.queue);
        let outcomes = if let Verdict::Extend(_) = verdict {
            // A repeat extends the leases again, and so says truly whether they hold now.
            match ask(node, queue, Errand::Settle(settlements)).await? {
                Answer::Settled(outcomes) => outcomes,
                _ => return Err(ResponseError::CoordinatorNotAvailable.into()),
            }
        } else {
            settle(node, queue, self.once, settlements).await?
        };
        let outcomes = leases.into_iter().zip(outcomes);
        let lost =
            outcomes.filter(|(_, outcome)| *outcome != Settled::Done).map(|(lease, _)| lease);
        Ok(Receipt::Settled { lost: lost.collect() })
    }

    async fn peek(&self, count: u32, dead: bool) -> Result<Receipt, Problem> {
        let (node, catalog) = (&self.gate.node, self.gate.node.catalog());
        let (report, settings) =
            (status::report(node, self.queue).await?, catalog.queue_settings(self.queue));
        let spans = match dead {
            true => letters::pending(node, &report).await?,
            // Some of the offsets may hold no record.
            false => spans(node, self.queue, Errand::Peek(2 * i64::from(count) + 8)).await?,
        };
        let (mut records, reads) = (Vec::new(), self.gate.visitor.spare_reads(node)?);
        for lane in spans.chunk_by(|a, b| a.partition == b.partition) {
            let (id, count_max) = (lane[0].partition, count as usize - records.len());
            let Some(topic) = catalog.topics.by_id(id.topic).filter(|_| count_max > 0) else {
                continue;
            };
            self.gate.require(Read, Topic, &topic.name)?;
            let how = |it| match dead {
                // Some of the letters may be other queues'.
                true => Reading { count_max: RECORDS_MAX as usize, ..it },
                false => Reading { count_max, ..fresh(node, &settings, it) },
            };
            for parcel in
                load(node, lane.to_vec(), ANSWER_BYTES_MAX * count_max / count as usize / 4, how)
                    .await
            {
                reads.charge(node, [parcel.taken()]);
                let shown = parcel.deliveries(node, false)?.into_iter();
                if dead {
                    let both = shown.zip(parcel.records()?);
                    records.extend(both.filter_map(|(it, (_, letter, _))| {
                        letters::explain(self.queue, it, &letter)
                    }));
                } else {
                    records.extend(shown);
                }
                records.truncate(count as usize);
            }
        }
        self.check_still_readable(records.iter().map(|record| &record.topic))?;
        Ok(Receipt::Records { records })
    }

    /// A right may have been revoked while the request waited for records.
    fn check_still_readable<'t>(
        &self,
        topics: impl IntoIterator<Item = &'t String>,
    ) -> Result<(), Problem> {
        let Some(gate) = self.gate.changed() else { return Ok(()) };
        gate.require(Read, Group, self.queue)?;
        topics.into_iter().try_for_each(|topic| gate.require(Read, Topic, topic))
    }

    /// For one who may read all of its topics.
    async fn readable_report(&self) -> Result<Report, Problem> {
        let (report, catalog) =
            (status::report(&self.gate.node, self.queue).await?, self.gate.node.catalog());
        let mut topics = report.lanes.keys().filter_map(|id| catalog.topics.by_id(id.topic));
        topics.try_for_each(|topic| self.gate.require(Read, Topic, &topic.name))?;
        Ok(report)
    }

    async fn seek(&self, to: Position, named: Vec<String>) -> Result<(), Problem> {
        let (node, catalog) = (&self.gate.node, self.gate.node.catalog());
        let mut topics = BTreeSet::from_iter(named);
        if topics.is_empty() {
            let lanes = status::report(node, self.queue).await?.lanes.into_keys();
            topics
                .extend(lanes.filter_map(|id| Some(catalog.topics.by_id(id.topic)?.name.clone())));
        }
        topics.iter().try_for_each(|topic| self.gate.readable(topic, 0).map(drop))?;
        let own = catalog.queue_settings(self.queue).topics;
        if let Some(other) = topics.iter().find(|it| !own.is_empty() && !own.contains(it)) {
            return Err(invalid(format!("The queue does not draw from {other}.")));
        }
        let mut offsets = Vec::new();
        for id in Vec::from_iter(partitions_of(&catalog, &topics)) {
            offsets.push((id, node.find(id, to).await?));
        }
        match ask_once(node, self.queue, self.once, Errand::Seek { offsets, when: When::Always })
            .await
        {
            Err(ResponseError::GroupIdNotFound) => Err(invalid("A consumer group has that name.")),
            sought => Ok(sought.map(drop)?),
        }
    }

    /// The settings go first, or they would bring the queue back.
    async fn delete(&self) -> Result<(), Problem> {
        let (node, group) = (&self.gate.node, self.queue.to_owned());
        let report = status::report(node, self.queue).await;
        // After an earlier attempt the queue is missing, or it is a new one of the same name.
        if has_run(node, self.queue, self.once).await? {
            return Ok(());
        }
        if report?.members > 0 {
            return Err(ResponseError::NonEmptyGroup.into());
        }
        let names = node.catalog().overrides_of_group(&group).queue.into_keys();
        let alterations = names.map(|name| Alteration::delete(&name));
        let command = Command::AlterGroupSettings {
            group,
            replace: false,
            alterations: alterations.collect(),
        };
        node.change(&self.gate.visitor, command, false).await?;
        node.spread().await;
        Ok(ask_once(node, self.queue, self.once, Errand::Delete).await.map(drop)?)
    }
}
