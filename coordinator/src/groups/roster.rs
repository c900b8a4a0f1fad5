//! A group's members, with the counts and indexes that let one member's request ignore the rest.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::{Profile, Seat, Ticket, require};

/// Names in order of when each falls due.
#[derive(Debug, Default)]
pub(super) struct Deadlines {
    by_name: BTreeMap<String, u64>,
    by_time: BTreeSet<(u64, String)>,
}

impl Deadlines {
    pub fn set(&mut self, name: &str, deadline: Option<u64>) {
        if self.by_name.get(name).copied() == deadline {
            return;
        }
        if let Some((name, old)) = self.by_name.remove_entry(name) {
            self.by_time.remove(&(old, name));
        }
        if let Some(deadline) = deadline {
            self.by_name.insert(name.to_owned(), deadline);
            self.by_time.insert((deadline, name.to_owned()));
        }
    }

    pub fn get(&self, name: &str) -> Option<u64> {
        self.by_name.get(name).copied()
    }

    pub fn next(&self) -> Option<u64> {
        self.by_time.first().map(|(deadline, _)| *deadline)
    }

    pub fn due(&self, now_ms: u64) -> Option<String> {
        self.by_time.first().filter(|(at, _)| *at <= now_ms).map(|(_, name)| name.clone())
    }
}

/// How many members have each name.
#[derive(Debug, Default)]
pub(super) struct Tally(BTreeMap<String, usize>);

impl Tally {
    pub fn add<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        names.into_iter().for_each(|name| *self.0.entry(name.to_owned()).or_default() += 1);
    }

    pub fn subtract<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) {
        for name in names {
            match self.0.get_mut(name) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.0.remove(name)),
            }
        }
    }

    pub fn count(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn distinct(&self) -> usize {
        self.0.len()
    }
}

#[derive(Debug, Default)]
pub(super) struct Roster {
    seats: BTreeMap<String, Seat>,
    /// Member ids by instance id.
    instances: BTreeMap<String, String>,
    /// How many members know each protocol.
    support: Tally,
    profile_bytes: usize,
    assignment_bytes: usize,
    /// Ids that were handed out with MEMBER_ID_REQUIRED, and have yet to join.
    pub pending: BTreeSet<String>,
    /// When silence ends each member or pending id. A member that waits for us is not silent.
    pub sessions: Deadlines,
    /// JoinGroup requests that wait for the others, with their versions.
    pub joining: BTreeMap<String, (Ticket, i16)>,
    /// SyncGroup requests that wait for the leader.
    pub syncing: BTreeMap<String, Ticket>,
    /// Members that have not asked for this generation's assignment.
    pub unsynced: BTreeSet<String>,
}

impl Roster {
    pub fn seats(&self) -> &BTreeMap<String, Seat> {
        &self.seats
    }

    pub fn headcount(&self) -> usize {
        self.seats.len() + self.pending.len()
    }

    pub fn profile_bytes(&self) -> usize {
        self.profile_bytes
    }

    pub fn size_bytes(&self) -> usize {
        self.profile_bytes + self.assignment_bytes
    }

    pub fn holder_of(&self, instance_id: &str) -> Option<&String> {
        self.instances.get(instance_id)
    }

    pub fn identify(&self, id: &str, instance_id: Option<&str>) -> Result<&Seat, ResponseError> {
        if let Some(instance_id) = instance_id {
            let holder = self.holder_of(instance_id).ok_or(ResponseError::UnknownMemberId)?;
            require(holder == id, ResponseError::FencedInstanceId)?;
        }
        self.seats.get(id).ok_or(ResponseError::UnknownMemberId)
    }

    pub fn seat(&mut self, id: &str, seat: Seat) {
        self.unseat(id);
        self.support.add(seat.profile.protocol_names());
        self.instances.extend(seat.profile.instance_id.clone().map(|it| (it, id.to_owned())));
        self.profile_bytes += seat.profile.size_bytes();
        self.assignment_bytes += seat.assignment.len();
        self.seats.insert(id.to_owned(), seat);
    }

    pub fn unseat(&mut self, id: &str) -> Option<Seat> {
        let seat = self.seats.remove(id)?;
        self.support.subtract(seat.profile.protocol_names());
        if let Some(instance_id) = &seat.profile.instance_id {
            self.instances.remove(instance_id);
        }
        self.profile_bytes -= seat.profile.size_bytes();
        self.assignment_bytes -= seat.assignment.len();
        Some(seat)
    }

    pub fn assign(&mut self, mut assignment: impl FnMut(&str) -> Bytes) {
        self.seats.iter_mut().for_each(|(id, seat)| seat.assignment = assignment(id));
        self.assignment_bytes = self.seats.values().map(|seat| seat.assignment.len()).sum();
    }

    /// Notes that a member is alive.
    pub fn touch(&mut self, id: &str, now_ms: u64) {
        let waiting = self.joining.contains_key(id) || self.syncing.contains_key(id);
        if let Some(seat) = self.seats.get(id).filter(|_| !waiting) {
            self.sessions.set(id, Some(now_ms.saturating_add(seat.profile.session_timeout_ms)));
        }
    }

    pub fn rebalance_timeout_ms(&self) -> u64 {
        self.seats.values().map(|seat| seat.profile.rebalance_timeout_ms).max().unwrap_or(0)
    }

    /// The first of `profile`'s protocols that every member knows.
    pub fn favourite<'a>(&self, profile: &'a Profile) -> Option<&'a str> {
        profile.protocol_names().find(|name| self.support.count(name) == self.seats.len())
    }

    /// The protocol that most members favour.
    pub fn elect_protocol(&self) -> &str {
        let mut votes = BTreeMap::<&str, usize>::new();
        for name in self.seats.values().filter_map(|seat| self.favourite(&seat.profile)) {
            *votes.entry(name).or_default() += 1;
        }
        votes.into_iter().max_by_key(|(_, votes)| *votes).map_or("", |(name, _)| name)
    }
}
