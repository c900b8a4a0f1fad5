//! Work queues, which Kafka calls share groups.
//!
//! The coordinator leases offsets, and never sees a record. Whoever asked reads them, and tells it of
//! any that hold nothing to deliver. A lease commits before it is heard of, so tries are never
//! undercounted, and a worker can still acknowledge after a failover.
//!
//! | Module | Job |
//! |---|---|
//! | `state`, `index` | what is replicated, and what a leader derives from it |
//! | `ask` | the requests and answers |
//! | `answers` | what is remembered, so that a repeated request acts once |
//! | `lease`, `priority` | which records go to whom |
//! | `settle`, `breaker` | what becomes of them |
//! | `members` | Kafka's workers |
//! | `operate`, `report` | what operators and the shard's keeper do and see |

pub mod answers;
pub mod ask;
mod breaker;
mod index;
mod lease;
pub(super) mod members;
mod operate;
mod priority;
mod report;
mod settle;
pub mod state;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use ask::{Answer, Ask, Errand, Extent, Extents, Source};
use breaker::Breaker;
use esker_segment::PartitionId;
use index::Index;
use kafka_protocol::ResponseError;
use lease::Waiter;
use priority::Turns;
use state::{Edit, Queue};

use super::coordinator::Groups;
use super::roster::Deadlines;
use super::{Change, Ledger, NAME_BYTES_MAX, Now, Response, Ticket, Turn, require};
use crate::catalog::Catalog;
use crate::settings::QueueSettings;

const CATALOG_WAIT_MS: u64 = 100;

pub type Outcome = Result<Answer, ResponseError>;

#[derive(Debug, Default)]
pub(super) struct Queues {
    desks: BTreeMap<String, Desk>,
    extents: Extents,
    /// The queues that have workers waiting.
    hungry: BTreeSet<String>,
    deadlines: Deadlines,
    /// When each table of remembered answers begins its next generation, in monotonic time.
    rotations: BTreeMap<Source, u64>,
    /// Added to monotonic time, it gives the queues' clock. That starts from the wall clock, but
    /// never behind where the last leader had it, and does not jump.
    clock_base_ms: i64,
    /// Of all desks.
    size: usize,
}

/// What only the leader knows of a queue.
#[derive(Default)]
struct Desk {
    index: Index,
    /// With the version of the catalog that they are from.
    settings: (Option<u64>, Arc<QueueSettings>),
    waiters: VecDeque<Waiter>,
    asked_at_ms: Option<i64>,
    /// The queue's `lost`, and since when it has been that.
    loss: (i64, i64),
    turns: Turns,
    breaker: Breaker,
    sessions: Deadlines,
    /// The members, and the topics of each.
    subscriptions: usize,
    problems: BTreeMap<String, String>,
}

impl std::fmt::Debug for Desk {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.index.fmt(formatter)
    }
}

impl Desk {
    /// What it counts for against the shard's limit.
    fn size(&self, queue: &Queue) -> usize {
        self.index.runs + self.index.leased as usize + queue.lanes.len() + self.subscriptions
    }
}

/// One queue, for the length of a turn.
struct Visit<'a> {
    name: &'a str,
    desk: &'a mut Desk,
    queue: &'a mut Queue,
    settings: Arc<QueueSettings>,
    extents: &'a Extents,
    catalog: &'a Catalog,
    now_ms: i64,
    /// The size that the queue may grow to.
    size_max: usize,
    members_max: usize,
    edits: Vec<Edit>,
    replies: &'a mut Vec<(Ticket, Response)>,
}

impl Visit<'_> {
    fn edit(&mut self, edit: Edit) {
        let index = &mut self.desk.index;
        self.queue.apply(edit.clone(), &mut |id, first, run: &_, comes| {
            index.note(id, first, run, comes)
        });
        self.edits.push(edit);
    }

    fn room(&self) -> usize {
        self.size_max.saturating_sub(self.desk.size(self.queue))
    }

    /// Where the records that may be delivered end.
    fn end_of(&self, partition: PartitionId) -> Option<i64> {
        let extent = self.extents.get(&partition)?;
        Some(if self.settings.only_committed { extent.stable } else { extent.end })
    }
}

impl Queues {
    pub fn resume(ledger: &Ledger, catalog: &Catalog, now: Now) -> Queues {
        let clock_ms = now.expiry_ms.max(ledger.queue_clock_ms).max(0);
        let mut queues =
            Queues { clock_base_ms: clock_ms - now.monotonic_ms as i64, ..Queues::default() };
        queues.rotations = answers::first_rotations(ledger, now.monotonic_ms);
        for (name, queue) in &ledger.queues {
            let mut desk = Desk::default();
            for (id, lane) in &queue.lanes {
                lane.runs.iter().for_each(|(first, run)| desk.index.note(*id, *first, run, true));
            }
            let until_ms = clock_ms + catalog.queue_settings(name).session_timeout_ms;
            for (id, member) in &queue.members {
                desk.subscriptions += 1 + member.topics.len();
                desk.sessions.set(id, Some(until_ms as u64));
            }
            queues.size += desk.size(queue);
            queues.desks.insert(name.clone(), desk);
            queues.deadlines.set(name, Some(now.monotonic_ms));
        }
        queues
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.rotations.values().copied().chain(self.deadlines.next()).min()
    }

    pub fn tick(&mut self, turn: &mut Turn) {
        self.expire_answers(turn);
        while let Some(name) = self.deadlines.due(turn.now.monotonic_ms) {
            if self.visit(turn, &name, |_| Ok(())).is_err() {
                self.deadlines.set(&name, Some(turn.now.monotonic_ms + CATALOG_WAIT_MS));
            }
        }
    }

    /// `None` is a worker that is left waiting.
    pub fn handle(
        &mut self,
        groups: &Groups,
        turn: &mut Turn,
        ticket: Ticket,
        ask: &Ask,
    ) -> Result<Option<Answer>, ResponseError> {
        match ask {
            Ask::Of(name, errand) => self.run(groups, turn, ticket, name, errand),
            Ask::Once(once, name, errand) => {
                if let Some(answer) = answers::recall(turn.ledger, *once) {
                    return Ok(Some(answer));
                }
                let changes_before = turn.step.changes.len();
                let answer = self.run(groups, turn, ticket, name, errand)?;
                // A worker's request that has changed nothing can safely run again. An operator's
                // can't: a purge of an empty queue would later find records to drop.
                let has_acted = turn.step.changes.len() > changes_before;
                if let Some(answer) = &answer
                    && (has_acted || once.source == Source::Operator)
                {
                    self.remember(turn, *once, answer);
                }
                Ok(answer)
            }
            Ask::Recall(once) => {
                Ok(Some(Answer::Recalled(answers::recall(turn.ledger, *once).is_some())))
            }
            Ask::Learn(news) => {
                for &(id, extent) in news {
                    match extent {
                        Some(extent) => self.extents.insert(id, extent),
                        None => self.extents.remove(&id),
                    };
                }
                let is_news = |name: &&String| {
                    turn.ledger
                        .queues
                        .get(*name)
                        .is_some_and(|it| news.iter().any(|(id, _)| it.lanes.contains_key(id)))
                };
                for name in Vec::from_iter(self.hungry.iter().filter(is_news).cloned()) {
                    self.visit(turn, &name, |_| Ok(()))?;
                }
                Ok(Some(Answer::Done))
            }
            Ask::Survey(shard) => self.survey(groups, turn, (*shard).into()).map(Some),
            Ask::List => Ok(Some(Answer::Names(self.desks.keys().cloned().collect()))),
        }
    }

    fn run(
        &mut self,
        groups: &Groups,
        turn: &mut Turn,
        ticket: Ticket,
        name: &str,
        errand: &Errand,
    ) -> Result<Option<Answer>, ResponseError> {
        if let Errand::Take(ask::Take { offers: extents, .. }) | Errand::Describe(extents) = errand
        {
            extents.iter().for_each(|(id, extent)| self.hear(*id, *extent));
        }
        turn.check_catalog()?;
        let is_configured = || !turn.catalog.queue_settings(name).topics.is_empty();
        let founds =
            matches!(errand, Errand::Seek { when: ask::When::Always | ask::When::Vacant, .. });
        if !self.desks.contains_key(name) && (founds || is_configured()) {
            self.open(groups, turn, name)?;
        }
        match errand {
            Errand::Delete => self.delete(turn, name).map(|()| Some(Answer::Done)),
            Errand::Take(take) => self.visit(turn, name, |it| {
                it.wait(ticket, take);
                Ok(None)
            }),
            errand => self.visit(turn, name, |it| it.run(errand).map(Some)),
        }
    }

    pub fn delete(&mut self, turn: &mut Turn, name: &str) -> Result<(), ResponseError> {
        let queue = turn.ledger.queues.get(name).ok_or(ResponseError::GroupIdNotFound)?;
        require(queue.members.is_empty(), ResponseError::NonEmptyGroup)?;
        let desk = self.desks.remove(name).unwrap_or_default();
        self.size -= desk.size(queue);
        self.hungry.remove(name);
        self.deadlines.set(name, None);
        for waiter in desk.waiters {
            turn.reply(waiter.ticket, Response::Queue(Err(ResponseError::GroupIdNotFound)));
        }
        turn.record(Change::DeleteGroup { group: name.to_owned() });
        Ok(())
    }

    /// What an asker says may be older than what is known.
    fn hear(&mut self, id: PartitionId, Extent { start, stable, end }: Extent) {
        let known = self.extents.entry(id).or_default();
        *known = Extent {
            start: start.max(known.start),
            stable: stable.max(known.stable),
            end: end.max(known.end),
        };
    }

    /// A name is either a queue's or a consumer group's.
    fn open(&mut self, groups: &Groups, turn: &mut Turn, name: &str) -> Result<(), ResponseError> {
        if !self.desks.contains_key(name) {
            require((1..=NAME_BYTES_MAX).contains(&name.len()), ResponseError::InvalidGroupId)?;
            require(groups.get(name).is_none(), ResponseError::GroupIdNotFound)?;
            require(
                self.desks.len() < turn.limits.shard_groups_max,
                ResponseError::PolicyViolation,
            )?;
            self.desks.insert(name.to_owned(), Desk::default());
            turn.record(Change::Queue {
                queue: name.to_owned(),
                clock_ms: 0,
                catalog_version: 0,
                edits: Vec::new(),
            });
        }
        Ok(())
    }

    /// Ends what is overdue, acts, and then serves the workers that wait.
    fn visit<T>(
        &mut self,
        turn: &mut Turn,
        name: &str,
        act: impl FnOnce(&mut Visit) -> Result<T, ResponseError>,
    ) -> Result<T, ResponseError> {
        // A node that has just started may not know the settings yet, and the defaults drop records.
        turn.check_catalog()?;
        let found = self.desks.get_mut(name).zip(turn.ledger.queues.get_mut(name));
        let (desk, queue) = found.ok_or(ResponseError::GroupIdNotFound)?;
        let catalog = turn.catalog;
        if desk.settings.0 != Some(catalog.version) {
            desk.settings = (Some(catalog.version), Arc::new(catalog.queue_settings(name)));
        }
        self.size -= desk.size(queue);
        let now_ms = self.clock_base_ms + turn.now.monotonic_ms as i64;
        let size_max = turn.limits.shard_queue_size_max.saturating_sub(self.size);
        let mut visit = Visit {
            name,
            settings: desk.settings.1.clone(),
            desk,
            queue,
            extents: &self.extents,
            catalog,
            now_ms,
            size_max: size_max.min(turn.limits.queue_size_max),
            members_max: turn.limits.group_members_max,
            edits: Vec::new(),
            replies: &mut turn.step.replies,
        };
        visit.expire_members();
        visit.expire_leases();
        let outcome = act(&mut visit);
        visit.dispatch();
        let deadline_ms = visit.next_deadline().map(|at| at.max(now_ms + 1) - self.clock_base_ms);
        let Visit { desk, queue, edits, .. } = visit;
        self.size += desk.size(queue);
        self.deadlines.set(name, deadline_ms.map(|ms| ms as u64));
        match desk.waiters.is_empty() {
            true => self.hungry.remove(name),
            false => self.hungry.insert(name.to_owned()),
        };
        if !edits.is_empty() {
            // The leader's ledger has had them already.
            turn.ledger.queue_clock_ms = now_ms;
            let catalog_version = catalog.version;
            turn.ledger.catalog_version = turn.ledger.catalog_version.max(catalog_version);
            turn.step.changes.push(Change::Queue {
                queue: name.to_owned(),
                clock_ms: now_ms,
                catalog_version,
                edits,
            });
        }
        outcome
    }
}
