//! What is stored of a consumer-protocol member, and how the member is reconciled with its target
//! assignment.

use std::collections::{BTreeMap, BTreeSet};

use esker_access::Actor;
use esker_host::rig::planted;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::generation::MemberProfile;
use crate::require;

/// The epoch of a static member that has left, and whose partitions wait for its return.
pub const STATIC_LEAVE_EPOCH: i32 = -2;

/// Partitions, each with the epoch in which it was given.
type Holdings = BTreeMap<PartitionId, i32>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Membership {
    pub epoch: i32,
    pub members: BTreeMap<String, Consumer>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Consumer {
    /// Only a member that speaks the classic protocol has protocols.
    pub profile: MemberProfile,
    pub rack: Option<String>,
    pub subscription: Subscription,
    pub assignor: Option<Assignor>,
    pub epoch: i32,
    pub previous_epoch: i32,
    pub assigned: Holdings,
    /// The partitions that the member has been told to revoke. Its epoch does not advance until it
    /// has revoked them.
    pub revoking: Holdings,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Subscription {
    pub topics: BTreeSet<String>,
    pub pattern: Option<String>,
    /// The pattern matches only the topics that this principal may describe.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub viewer: Option<Actor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Assignor {
    Uniform,
    Range,
}

impl Assignor {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|it| it.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// The assignor that most members ask for.
    pub fn elected(members: &BTreeMap<String, Consumer>) -> Self {
        let votes = |assignor| members.values().filter(|it| it.assignor == Some(assignor)).count();
        if votes(Self::Range) > votes(Self::Uniform) { Self::Range } else { Self::Uniform }
    }
}

impl Consumer {
    pub fn is_classic(&self) -> bool {
        !self.profile.protocols.is_empty()
    }

    pub fn holdings(&self) -> impl Iterator<Item = &PartitionId> {
        self.assigned.keys().chain(self.revoking.keys())
    }

    pub fn holds(&self, partition: PartitionId) -> bool {
        self.assigned.contains_key(&partition) || self.revoking.contains_key(&partition)
    }

    /// The error by which the member's protocol says that a request is out of date.
    pub fn stale_error(&self) -> ResponseError {
        match self.is_classic() {
            true => ResponseError::IllegalGeneration,
            false => ResponseError::StaleMemberEpoch,
        }
    }

    pub fn check_epoch(&self, epoch: i32) -> Result<(), ResponseError> {
        require(epoch == self.epoch, self.stale_error())
    }

    /// A commit from an earlier epoch is valid for the partitions that the member has owned ever
    /// since that epoch.
    pub fn check_commit(
        &self,
        epoch: i32,
        mut partitions: impl Iterator<Item = PartitionId>,
    ) -> Result<(), ResponseError> {
        let given_in = |id| self.assigned.get(&id).or_else(|| self.revoking.get(&id));
        let has_held = |id| given_in(id).is_some_and(|given| *given <= epoch);
        match epoch < self.epoch && !self.is_classic() && partitions.all(has_held) {
            true => Ok(()),
            false => self.check_epoch(epoch),
        }
    }

    pub fn asks_the_same(&self, other: &Consumer) -> bool {
        self.subscription == other.subscription && self.assignor == other.assignor
    }

    /// The member's partitions are left out, because they are counted in the size of the target
    /// assignment.
    pub fn size_bytes(&self) -> usize {
        let Subscription { topics, pattern, viewer } = &self.subscription;
        let texts = topics
            .iter()
            .chain(pattern)
            .chain(viewer.iter().map(|it| &it.principal))
            .chain(&self.rack);
        self.profile.size_bytes() + texts.map(|it| size_of_val(it) + it.len()).sum::<usize>()
    }

    /// Moves the member as far towards `target` as is safe. It keeps a partition until `owned`, its
    /// own report, omits that partition. It gains no partition that is `held` by another member.
    pub fn reconcile(
        &mut self,
        epoch: i32,
        target: &Partitions,
        owned: Option<&Partitions>,
        held: &Partitions,
    ) {
        let still_owns = |holdings: &Holdings| {
            holdings.keys().any(|id| owned.is_none_or(|owned| owned.contains(id)))
        };
        if still_owns(&self.revoking) {
            return;
        }
        self.revoking = self.assigned.extract_if(.., |id, _| !target.contains(id)).collect();
        if still_owns(&self.revoking) {
            return;
        }
        self.revoking.clear();
        for id in
            target.iter().filter(|id| !held.contains(id) || planted("assigned-before-revoked"))
        {
            self.assigned.entry(*id).or_insert(epoch);
        }
        if self.epoch != epoch {
            self.previous_epoch = self.epoch;
            self.epoch = epoch;
        }
    }
}

pub type Partitions = BTreeSet<PartitionId>;
