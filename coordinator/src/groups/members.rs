//! A group's members, with the counts and indexes that let one member's request ignore the rest.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use kafka_protocol::ResponseError;

use super::name_counts::NameCounts;
use crate::deadlines::Deadlines;
use crate::step::Ticket;
use esker_coordinator_state::generation::{MemberAssignment, MemberProfile};
use esker_coordinator_state::require;

#[derive(Debug, Default)]
pub(crate) struct Members {
    assignments: BTreeMap<String, MemberAssignment>,
    /// Member ids by instance id.
    instances: BTreeMap<String, String>,
    /// How many members know each protocol.
    support: NameCounts,
    profile_bytes: usize,
    assignment_bytes: usize,
    /// Ids that were handed out with MEMBER_ID_REQUIRED, and have yet to join.
    pub pending: BTreeSet<String>,
    /// When the session of each member or pending id times out. A member that waits for the
    /// coordinator's response does not time out.
    pub sessions: Deadlines,
    /// JoinGroup requests that wait for the others, with their versions.
    pub joining: BTreeMap<String, (Ticket, i16)>,
    /// SyncGroup requests that wait for the leader.
    pub syncing: BTreeMap<String, Ticket>,
    /// Members that have not asked for this generation's assignment.
    pub unsynced: BTreeSet<String>,
}

impl Members {
    pub fn assignments(&self) -> &BTreeMap<String, MemberAssignment> {
        &self.assignments
    }

    pub fn member_count(&self) -> usize {
        self.assignments.len() + self.pending.len()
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

    pub fn identify(
        &self,
        id: &str,
        instance_id: Option<&str>,
    ) -> Result<&MemberAssignment, ResponseError> {
        if let Some(instance_id) = instance_id {
            let holder = self.holder_of(instance_id).ok_or(ResponseError::UnknownMemberId)?;
            require(holder == id, ResponseError::FencedInstanceId)?;
        }
        self.assignments.get(id).ok_or(ResponseError::UnknownMemberId)
    }

    pub fn insert_member(&mut self, id: &str, assigned: MemberAssignment) {
        self.remove_member(id);
        self.support.add(assigned.profile.protocol_names());
        self.instances.extend(assigned.profile.instance_id.clone().map(|it| (it, id.to_owned())));
        self.profile_bytes += assigned.profile.size_bytes();
        self.assignment_bytes += assigned.assignment.len();
        self.assignments.insert(id.to_owned(), assigned);
    }

    pub fn remove_member(&mut self, id: &str) -> Option<MemberAssignment> {
        let assigned = self.assignments.remove(id)?;
        self.support.subtract(assigned.profile.protocol_names());
        if let Some(instance_id) = &assigned.profile.instance_id {
            self.instances.remove(instance_id);
        }
        self.profile_bytes -= assigned.profile.size_bytes();
        self.assignment_bytes -= assigned.assignment.len();
        Some(assigned)
    }

    pub fn assign(&mut self, mut assignment: impl FnMut(&str) -> Bytes) {
        self.assignments.iter_mut().for_each(|(id, assigned)| assigned.assignment = assignment(id));
        self.assignment_bytes =
            self.assignments.values().map(|assigned| assigned.assignment.len()).sum();
    }

    /// Notes that a member is alive.
    pub fn touch(&mut self, id: &str, now_ms: u64) {
        let waiting = self.joining.contains_key(id) || self.syncing.contains_key(id);
        if let Some(assigned) = self.assignments.get(id).filter(|_| !waiting) {
            self.sessions.set(id, Some(now_ms.saturating_add(assigned.profile.session_timeout_ms)));
        }
    }

    pub fn rebalance_timeout_ms(&self) -> u64 {
        self.assignments
            .values()
            .map(|assigned| assigned.profile.rebalance_timeout_ms)
            .max()
            .unwrap_or(0)
    }

    /// The first of `profile`'s protocols that every member knows.
    pub fn preferred_protocol<'a>(&self, profile: &'a MemberProfile) -> Option<&'a str> {
        profile.protocol_names().find(|name| self.support.count(name) == self.assignments.len())
    }

    /// The protocol that most members prefer.
    pub fn elect_protocol(&self) -> &str {
        let mut votes = BTreeMap::<&str, usize>::new();
        for name in self
            .assignments
            .values()
            .filter_map(|assigned| self.preferred_protocol(&assigned.profile))
        {
            *votes.entry(name).or_default() += 1;
        }
        votes.into_iter().max_by_key(|(_, votes)| *votes).map_or("", |(name, _)| name)
    }
}
