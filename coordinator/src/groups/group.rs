//! One group, and a classic one's way from generation to generation.
//!
//! Empty → Joining → Syncing → Stable. Any change of members goes back to Joining, which ends in
//! Empty if nobody is left. JoinGroup requests wait only in Joining, and SyncGroup requests only in
//! Syncing. Each of those phases has a deadline, so no request waits for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::consumers::{Consumers, convert};
use super::embedded::{self, CONSUMER_PROTOCOL};
use super::roster::Roster;
use super::{Change, Generation, Turn, join, require, session};
use crate::catalog::Catalog;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Empty,
    Joining,
    Syncing,
    Stable,
}

/// The wait that lets the members of a new group start together, and rebalance once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gathering {
    pub someone_came: bool,
    ends_by: u64,
}

#[derive(Debug, Default)]
pub(super) struct Group {
    pub id: String,
    /// While it has these, it uses the consumer protocol, and its classic side is empty.
    pub consumers: Option<Consumers>,
    pub phase: Phase,
    pub generation: i32,
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub roster: Roster,
    pub gathering: Option<Gathering>,
    /// The member id that the ledger has for each instance id.
    pub recorded_instances: BTreeMap<String, String>,
    pub expiry_check_at: u64,
    /// When those who have not joined, or not synced, are given up on.
    phase_deadline: Option<u64>,
}

impl Group {
    /// Members carry on as they were, each with a full session to find the new coordinator.
    pub fn resume(id: &str, stored: &Generation, now_ms: u64, expiry_check_at: u64) -> Self {
        let mut roster = Roster::default();
        for (id, seat) in &stored.members {
            roster.seat(id, seat.clone());
            roster.touch(id, now_ms);
        }
        Self {
            id: id.to_owned(),
            phase: if stored.members.is_empty() { Phase::Empty } else { Phase::Stable },
            generation: stored.id,
            protocol_type: stored.protocol_type.clone(),
            protocol: stored.protocol.clone(),
            leader: stored.leader.clone(),
            recorded_instances: instances(stored),
            roster,
            expiry_check_at,
            ..Self::default()
        }
    }

    /// Kafka's name for the phase.
    pub fn state(&self) -> &'static str {
        if let Some(consumers) = &self.consumers {
            return consumers.state();
        }
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Joining => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub fn is_empty(&self) -> bool {
        self.phase == Phase::Empty && self.consumers.iter().all(|it| it.headcount() == 0)
    }

    pub fn headcount(&self) -> usize {
        self.consumers.as_ref().map_or(self.roster.headcount(), Consumers::headcount)
    }

    pub fn size_bytes(&self) -> usize {
        self.consumers.as_ref().map_or(self.roster.size_bytes(), Consumers::size_bytes)
    }

    /// What the members read, whose offsets neither expire nor can be deleted. `None` where their
    /// metadata cannot be read, so that any topic may be in use.
    pub fn topics<'a>(&'a self, catalog: &'a Catalog) -> Option<BTreeSet<&'a str>> {
        let mut topics: BTreeSet<_> =
            self.consumers.iter().flat_map(|it| it.topics(catalog)).collect();
        for seat in self.roster.seats().values() {
            if self.protocol_type != CONSUMER_PROTOCOL {
                return None;
            }
            for (_, metadata) in &seat.profile.protocols {
                topics.extend(embedded::topics(&mut &metadata[..])?);
            }
        }
        Some(topics)
    }

    pub fn check_member(
        &self,
        id: &str,
        instance_id: Option<&str>,
        generation: i32,
    ) -> Result<(), ResponseError> {
        self.roster.identify(id, instance_id)?;
        require(generation == self.generation, ResponseError::IllegalGeneration)
    }

    pub fn next_deadline(&self) -> u64 {
        let of_consumers = self.consumers.as_ref().and_then(Consumers::next_deadline);
        let others = [self.phase_deadline, self.roster.sessions.next(), of_consumers];
        others.into_iter().flatten().fold(self.expiry_check_at, u64::min)
    }

    pub fn tick(&mut self, turn: &mut Turn) {
        self.consumers.iter_mut().for_each(|consumers| consumers.tick(turn));
        convert::follow_members(self, turn);
        let now_ms = turn.now.monotonic_ms;
        while let Some(id) = self.roster.sessions.due(now_ms) {
            self.expel(turn, &id);
        }
        if self.phase_deadline.take_if(|deadline| *deadline <= now_ms).is_none() {
            return;
        }
        match (self.phase, self.gathering) {
            (_, Some(Gathering { someone_came: true, ends_by })) if now_ms < ends_by => {
                self.gather(turn, ends_by);
            }
            (Phase::Joining, _) => self.end_joining(turn),
            _ => take(&mut self.roster.unsynced).iter().for_each(|id| self.expel(turn, id)),
        }
    }

    /// Removes a member or a pending id, and moves on without it.
    pub fn expel(&mut self, turn: &mut Turn, id: &str) {
        self.dismiss(turn, id, ResponseError::UnknownMemberId);
        self.roster.pending.remove(id);
        if self.roster.unseat(id).is_some() || self.phase == Phase::Joining {
            self.rebalance(turn);
        }
    }

    /// Fails whatever `id` is waiting for, and stops waiting for it.
    pub fn dismiss(&mut self, turn: &mut Turn, id: &str, error: ResponseError) {
        if let Some((ticket, version)) = self.roster.joining.remove(id) {
            turn.reply(ticket, join::refusal(version, id, error));
        }
        if let Some(ticket) = self.roster.syncing.remove(id) {
            turn.reply(ticket, session::sync_refusal(error));
        }
        self.roster.unsynced.remove(id);
        self.roster.sessions.set(id, None);
    }

    /// Starts a rebalance unless one is under way, and ends its joining if everyone is here.
    pub fn rebalance(&mut self, turn: &mut Turn) {
        if self.phase != Phase::Joining {
            for (id, ticket) in take(&mut self.roster.syncing) {
                turn.reply(ticket, session::sync_refusal(ResponseError::RebalanceInProgress));
                self.roster.touch(&id, turn.now.monotonic_ms);
            }
            self.roster.unsynced.clear();
            let deadline = turn.after(self.roster.rebalance_timeout_ms());
            self.phase_deadline = Some(deadline);
            if self.phase == Phase::Empty && turn.limits.initial_rebalance_delay_ms > 0 {
                self.gather(turn, deadline);
            }
            self.phase = Phase::Joining;
        }
        if self.gathering.is_none() && self.roster.joining.len() == self.roster.headcount() {
            self.end_joining(turn);
        }
    }

    /// Stores the generation as it stands.
    pub fn settle(&mut self, turn: &mut Turn) {
        let generation = Generation {
            id: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            members: self.roster.seats().clone(),
            settled_wall_ms: turn.now.wall_ms,
        };
        self.phase = if generation.members.is_empty() { Phase::Empty } else { Phase::Stable };
        self.recorded_instances = instances(&generation);
        turn.record(Change::Settle { group: self.id.clone(), generation });
    }

    fn gather(&mut self, turn: &Turn, ends_by: u64) {
        self.gathering = Some(Gathering { someone_came: false, ends_by });
        self.phase_deadline = Some(turn.after(turn.limits.initial_rebalance_delay_ms).min(ends_by));
    }

    fn end_joining(&mut self, turn: &mut Turn) {
        self.gathering = None;
        // A static member keeps its seat until its session ends, whether or not it joins.
        let absent = self.roster.seats().iter().filter(|(id, seat)| {
            seat.profile.instance_id.is_none() && !self.roster.joining.contains_key(*id)
        });
        for id in absent.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.roster.unseat(&id);
            self.roster.sessions.set(&id, None);
        }
        let timeout_ms = self.roster.rebalance_timeout_ms();
        if self.roster.joining.is_empty() && !self.roster.seats().is_empty() {
            // Nobody is here to lead. The floor keeps a timeout of zero from spinning.
            self.phase_deadline = Some(turn.after(timeout_ms.max(1_000)));
            return;
        }
        if !self.roster.joining.contains_key(&self.leader) {
            self.leader = self.roster.joining.keys().next().cloned().unwrap_or_default();
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.roster.elect_protocol().to_owned();
        if self.roster.seats().is_empty() {
            self.phase_deadline = None;
            return self.settle(turn);
        }
        self.phase = Phase::Syncing;
        self.phase_deadline = Some(turn.after(timeout_ms));
        self.roster.assign(|_| Bytes::new());
        self.roster.unsynced = self.roster.seats().keys().cloned().collect();
        for (id, (ticket, _)) in take(&mut self.roster.joining) {
            turn.reply(ticket, join::welcome(self, &id));
            self.roster.touch(&id, turn.now.monotonic_ms);
        }
    }
}

fn instances(generation: &Generation) -> BTreeMap<String, String> {
    let members = generation.members.iter();
    members.filter_map(|(id, seat)| Some((seat.profile.instance_id.clone()?, id.clone()))).collect()
}
