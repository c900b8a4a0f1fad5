//! Groups of the consumer protocol, in which the coordinator assigns and nobody waits for anybody.
//!
//! A [`Plan`] gives each member a target. Each heartbeat moves one member towards its own: it first
//! gives up what it must, and then gains what nobody else holds. So a partition has one holder,
//! whatever the plan says. That is why only the holdings are stored, and a new coordinator simply
//! plans again from them.

mod assignors;
pub(super) mod classic;
pub(super) mod convert;
pub(super) mod describe;
pub(super) mod heartbeat;
mod member;
mod plan;

use std::collections::{BTreeMap, BTreeSet};

use esker_host::rig::planted;
use esker_segment::PartitionId;
use kafka_protocol::ResponseError;
use member::AWAY;
pub use member::{Assignor, Consumer, Membership, Subscription};
use plan::Plan;

use super::coordinator::Room;
use super::roster::{Deadlines, Tally};
use super::{Change, Turn, require};
use crate::catalog::Catalog;

/// Each is matched against every topic whenever the group plans.
const PATTERNS_MAX: usize = 64;

type Partitions = BTreeSet<PartitionId>;

#[derive(Debug, Default)]
pub(super) struct Consumers {
    group: String,
    /// Rises with each plan that differs from the last.
    epoch: i32,
    members: BTreeMap<String, Consumer>,
    plan: Plan,
    /// Member ids by instance id.
    instances: BTreeMap<String, String>,
    /// What any member has, or has yet to give up.
    held: Partitions,
    patterns: Tally,
    classic_protocols: Tally,
    classic_members: usize,
    member_bytes: usize,
    sessions: Deadlines,
    /// When each member must have revoked, joined or synced, as it was told to.
    duties: Deadlines,
}

/// What a member has just said of itself.
struct Report<'a> {
    id: &'a str,
    /// The id that it had until now, which differs where a static member has restarted.
    former_id: &'a str,
    consumer: Consumer,
    /// `None` if it has not said.
    owned: Option<Partitions>,
}

impl Consumers {
    /// Members carry on as they were, each with a full session to find the new coordinator.
    pub fn resume(group: &str, stored: &Membership, now_ms: u64) -> Self {
        let (group, epoch, plan) = (group.to_owned(), stored.epoch, Plan::as_held(&stored.members));
        let mut consumers = Self { group, epoch, plan, ..Self::default() };
        for (id, consumer) in &stored.members {
            consumers.seat(id, consumer.clone());
            if !planted("sessions-not-resumed") {
                consumers.touch(id, now_ms);
            }
            if !consumer.revoking.is_empty() {
                consumers.oblige(id, now_ms);
            }
        }
        consumers
    }

    pub fn headcount(&self) -> usize {
        self.members.len()
    }

    pub fn size_bytes(&self) -> usize {
        self.member_bytes + self.plan.size_bytes()
    }

    /// Kafka's name for how far the group has come.
    pub fn state(&self) -> &'static str {
        if self.members.is_empty() {
            "Empty"
        } else if self.plan.is_outdated {
            "Assigning"
        } else if self.members.keys().all(|id| self.has_arrived(id)) {
            "Stable"
        } else {
            "Reconciling"
        }
    }

    /// The names of the topics that the members read.
    pub fn topics<'a>(&'a self, catalog: &'a Catalog) -> impl Iterator<Item = &'a str> {
        let named = self.members.values().flat_map(|it| &it.subscription.topics);
        let matched = self.plan.partitions().filter_map(|id| catalog.topics.by_id(id.topic));
        named.chain(matched.map(|topic| &topic.name)).map(String::as_str)
    }

    pub fn holder_of(&self, instance_id: &str) -> Option<&String> {
        self.instances.get(instance_id)
    }

    pub fn identify(
        &self,
        id: &str,
        instance_id: Option<&str>,
    ) -> Result<&Consumer, ResponseError> {
        if let Some(instance_id) = instance_id {
            let holder = self.holder_of(instance_id).ok_or(ResponseError::UnknownMemberId)?;
            require(holder == id, ResponseError::FencedInstanceId)?;
        }
        self.members.get(id).ok_or(ResponseError::UnknownMemberId)
    }

    /// A member that is told to give up more, just as it has given some partitions up, stays in its
    /// epoch. Those partitions may have their next owner by then, so the epoch alone does not fence it.
    pub fn check_commit(
        &self,
        member: &Consumer,
        epoch: i32,
        partitions: &[PartitionId],
    ) -> Result<(), ResponseError> {
        if !member.revoking.is_empty() {
            let is_anothers = |id: &PartitionId| {
                !member.holds(*id) && (self.held.contains(id) || self.plan.contains(*id))
            };
            require(!partitions.iter().any(is_anothers), member.stale_error())?;
        }
        member.check_commit(epoch, partitions.iter().copied())
    }

    pub fn next_deadline(&self) -> Option<u64> {
        [self.sessions.next(), self.duties.next()].into_iter().flatten().min()
    }

    pub fn tick(&mut self, turn: &mut Turn) {
        let now_ms = turn.now.monotonic_ms;
        while let Some(id) = self.sessions.due(now_ms).or_else(|| self.duties.due(now_ms)) {
            self.expel(turn, &id);
        }
    }

    pub fn expel(&mut self, turn: &mut Turn, id: &str) {
        self.forget(turn, id);
        self.plan.drop_member(id);
    }

    /// The report of one who joins: a new member, a known one, or an instance that has restarted.
    fn entrant<'a>(
        &self,
        id: &'a str,
        former_id: Option<&'a str>,
    ) -> Result<Report<'a>, ResponseError> {
        let former_id = former_id.unwrap_or(id);
        let mut consumer = self.members.get(former_id).cloned().unwrap_or_default();
        if former_id != id {
            require(!self.members.contains_key(id), ResponseError::FencedInstanceId)?;
        }
        if former_id != id || consumer.epoch == AWAY {
            (consumer.epoch, consumer.previous_epoch) = (0, 0);
        }
        Ok(Report { id, former_id, consumer, owned: Some(Partitions::new()) })
    }

    /// Takes in a report, and moves its member towards its target. Says whether what the member is
    /// assigned has changed.
    fn hear(&mut self, turn: &mut Turn, room: Room, report: Report) -> Result<bool, ResponseError> {
        let Report { id, former_id, mut consumer, owned } = report;
        let before = self.members.get(former_id).cloned();
        self.check_room(turn, room, before.as_ref(), &consumer)?;
        if former_id != id {
            self.forget(turn, former_id);
            self.plan.rename(former_id, id);
        }
        self.plan.is_outdated |= before.as_ref().is_none_or(|it| !it.asks_the_same(&consumer));
        self.seat(id, consumer.clone());
        let planned = self.replan(turn, room);
        self.unseat(id);
        if before.is_none() {
            planned?;
        }
        consumer.reconcile(self.epoch, self.plan.target(id), owned.as_ref(), &self.held);
        let before = before.unwrap_or_default();
        let has_moved = !before.assigned.keys().eq(consumer.assigned.keys());
        let (was_revoking, is_revoking) = (&before.revoking, &consumer.revoking);
        let (has_new_duty, has_duty) = (was_revoking != is_revoking, !is_revoking.is_empty());
        match former_id != id || before != consumer {
            true => self.store(turn, id, consumer),
            false => self.seat(id, consumer),
        }
        self.touch(id, turn.now.monotonic_ms);
        if has_new_duty || !has_duty {
            self.duties.set(id, None);
        }
        if has_duty {
            self.oblige(id, turn.now.monotonic_ms);
        }
        planned.map(|()| has_moved)
    }

    fn check_room(
        &self,
        turn: &Turn,
        room: Room,
        old: Option<&Consumer>,
        new: &Consumer,
    ) -> Result<(), ResponseError> {
        let growth = new.size_bytes().saturating_sub(old.map_or(0, Consumer::size_bytes));
        let has_seat = old.is_some() || self.members.len() < room.members;
        let fits = growth == 0
            || self.member_bytes + growth <= turn.limits.group_bytes_max
                && self.size_bytes() + growth <= room.bytes;
        let mut pattern = new.subscription.pattern.iter();
        let has_pattern = pattern.all(|it| self.patterns.count(it) > 0)
            || self.patterns.distinct() < PATTERNS_MAX;
        require(has_seat && fits && has_pattern, ResponseError::GroupMaxSizeReached)
    }

    /// Plans again, if that is due.
    fn replan(&mut self, turn: &mut Turn, room: Room) -> Result<(), ResponseError> {
        if !self.plan.is_due(turn) {
            return Ok(());
        }
        let room_bytes = room.bytes.saturating_sub(self.member_bytes);
        if self.plan.revise(turn, &self.members, room_bytes)? {
            self.epoch = self.epoch.saturating_add(1);
            let (group, catalog_version) = (self.group.clone(), turn.catalog.version);
            turn.record(Change::Epoch { group, epoch: self.epoch, catalog_version });
        }
        Ok(())
    }

    /// Whether a member has its target, and nothing else.
    fn has_arrived(&self, id: &str) -> bool {
        // In the plan's own epoch, what a member is assigned is a part of its target.
        self.members.get(id).is_some_and(|member| {
            member.epoch == self.epoch && member.assigned.len() == self.plan.target(id).len()
        })
    }

    fn touch(&mut self, id: &str, now_ms: u64) {
        let timeout_ms = self.members.get(id).map(|it| it.profile.session_timeout_ms);
        self.sessions.set(id, timeout_ms.map(|ms| now_ms.saturating_add(ms)));
    }

    /// Starts a member's rebalance timeout, unless that is running.
    fn oblige(&mut self, id: &str, now_ms: u64) {
        let timeout_ms = self.members.get(id).map(|it| it.profile.rebalance_timeout_ms);
        let deadline = self.duties.get(id).or(timeout_ms.map(|ms| now_ms.saturating_add(ms)));
        self.duties.set(id, deadline);
    }

    fn store(&mut self, turn: &mut Turn, id: &str, consumer: Consumer) {
        self.seat(id, consumer.clone());
        let (group, id) = (self.group.clone(), id.to_owned());
        turn.record(Change::PutConsumer { group, id, consumer: Box::new(consumer) });
    }

    fn forget(&mut self, turn: &mut Turn, id: &str) {
        self.unseat(id);
        self.sessions.set(id, None);
        self.duties.set(id, None);
        let (group, id) = (self.group.clone(), id.to_owned());
        turn.record(Change::DropConsumer { group, id, wall_ms: turn.now.wall_ms });
    }

    fn seat(&mut self, id: &str, consumer: Consumer) {
        self.unseat(id);
        self.instances.extend(consumer.profile.instance_id.clone().map(|it| (it, id.to_owned())));
        self.held.extend(consumer.holdings());
        self.patterns.add(consumer.subscription.pattern.as_deref());
        self.classic_protocols.add(consumer.profile.protocol_names());
        self.classic_members += usize::from(consumer.is_classic());
        self.member_bytes += consumer.size_bytes();
        self.members.insert(id.to_owned(), consumer);
    }

    fn unseat(&mut self, id: &str) {
        let Some(consumer) = self.members.remove(id) else { return };
        if let Some(instance_id) = &consumer.profile.instance_id {
            self.instances.remove(instance_id);
        }
        consumer.holdings().for_each(|partition| _ = self.held.remove(partition));
        self.patterns.subtract(consumer.subscription.pattern.as_deref());
        self.classic_protocols.subtract(consumer.profile.protocol_names());
        self.classic_members -= usize::from(consumer.is_classic());
        self.member_bytes -= consumer.size_bytes();
    }
}
