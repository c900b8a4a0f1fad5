//! Each member's target, and when to work the targets out again.

use std::collections::BTreeMap;

use esker_segment::PartitionId;
use kafka_protocol::ResponseError;

use super::assignors::{self, Claim};
use super::{Assignor, Consumer, Partitions};
use crate::groups::{Turn, require};

/// A group rests a millisecond for this many steps of planning. So members that arrive together
/// share a plan, and the largest group takes no greater part of the time than a small one.
const STEPS_PER_MS: usize = 100;
/// A partition is in a target, and then among its member's holdings.
const PARTITION_BYTES: usize = 2 * size_of::<(PartitionId, i32)>();

static NOTHING: Partitions = Partitions::new();

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// Members have come or gone, or want something else.
    pub is_outdated: bool,
    targets: BTreeMap<String, Partitions>,
    partition_count: usize,
    catalog_version: Option<u64>,
    rests_until: u64,
}

impl Plan {
    /// A stand-in that moves nothing, and is due for revision.
    pub fn as_held(members: &BTreeMap<String, Consumer>) -> Self {
        let targets =
            members.iter().map(|(id, it)| (id.clone(), it.assigned.keys().copied().collect()));
        let partition_count = members.values().map(|it| it.assigned.len()).sum();
        Self { targets: targets.collect(), partition_count, ..Self::default() }
    }

    pub fn target(&self, id: &str) -> &Partitions {
        self.targets.get(id).unwrap_or(&NOTHING)
    }

    pub fn partitions(&self) -> impl Iterator<Item = &PartitionId> {
        self.targets.values().flatten()
    }

    pub fn contains(&self, partition: PartitionId) -> bool {
        self.targets.values().any(|target| target.contains(&partition))
    }

    pub fn size_bytes(&self) -> usize {
        self.partition_count * PARTITION_BYTES
    }

    pub fn rename(&mut self, old_id: &str, new_id: &str) {
        let target = self.targets.remove(old_id);
        self.targets.extend(target.map(|target| (new_id.to_owned(), target)));
    }

    pub fn drop_member(&mut self, id: &str) {
        self.partition_count -= self.targets.remove(id).map_or(0, |target| target.len());
        self.is_outdated = true;
    }

    pub fn is_due(&self, turn: &Turn) -> bool {
        let is_stale = self.is_outdated || self.catalog_version != Some(turn.catalog.version);
        is_stale && self.rests_until <= turn.now.monotonic_ms
    }

    /// Says whether the new plan needs a new epoch.
    pub fn revise(
        &mut self,
        turn: &Turn,
        members: &BTreeMap<String, Consumer>,
        room_bytes: usize,
    ) -> Result<bool, ResponseError> {
        // By instance id, so that a static member's range outlives its member id.
        let mut order: Vec<_> = members.iter().collect();
        order.sort_by_key(|(_, it)| (it.profile.instance_id.is_none(), &it.profile.instance_id));
        let subscriptions = order.iter().map(|(_, member)| &member.subscription);
        let (audiences, steps) = assignors::audiences(turn.catalog, subscriptions);
        self.rests_until = turn.after((steps / STEPS_PER_MS) as u64);

        let partition_count = audiences.iter().map(|it| it.partitions().count()).sum();
        let room = self.partition_count.max(room_bytes / PARTITION_BYTES);
        require(partition_count <= room, ResponseError::GroupMaxSizeReached)?;
        let targets = match Assignor::elected(members) {
            Assignor::Range => assignors::range(&audiences, order.len()),
            Assignor::Uniform => {
                let claims = order.iter().enumerate().flat_map(|(member, (id, consumer))| {
                    self.target(id).iter().map(move |partition| {
                        let is_held = consumer.assigned.contains_key(partition);
                        (*partition, Claim { member, is_held })
                    })
                });
                assignors::uniform(&audiences, order.len(), &claims.collect())
            }
        };
        let targets: BTreeMap<_, _> = order.iter().map(|it| it.0.clone()).zip(targets).collect();
        let is_news = self.is_outdated || targets != self.targets;
        let (catalog_version, rests_until) = (Some(turn.catalog.version), self.rests_until);
        *self = Self { is_outdated: false, targets, partition_count, catalog_version, rests_until };
        Ok(is_news)
    }
}
