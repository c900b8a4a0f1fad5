//! Each member's target, and when to work the targets out again.

use std::collections::BTreeMap;

use esker_types::PartitionId;
use kafka_protocol::ResponseError;

use super::assignors::{self, Claim};
use crate::step::Context;
use esker_coordinator_state::consumer::{Assignor, Consumer, Partitions};
use esker_coordinator_state::require;

/// After computing its targets, a group waits a millisecond for each this many steps before it
/// computes them again. So members that arrive together share one computation, and a large group
/// takes no greater share of the time than a small one.
const STEPS_PER_MS: usize = 100;
/// A partition is stored twice: in a target, and among its member's holdings.
const PARTITION_BYTES: usize = 2 * size_of::<(PartitionId, i32)>();

static NO_PARTITIONS: Partitions = Partitions::new();

#[derive(Debug, Default)]
pub(crate) struct TargetAssignment {
    /// Members have joined or left, or have changed their subscription or assignor.
    pub is_outdated: bool,
    targets: BTreeMap<String, Partitions>,
    partition_count: usize,
    catalog_version: Option<u64>,
    cooldown_until: u64,
}

impl TargetAssignment {
    /// A provisional target assignment in which each member keeps what it has. It is due for
    /// revision at once.
    pub fn as_held(members: &BTreeMap<String, Consumer>) -> Self {
        let targets =
            members.iter().map(|(id, it)| (id.clone(), it.assigned.keys().copied().collect()));
        let partition_count = members.values().map(|it| it.assigned.len()).sum();
        Self { targets: targets.collect(), partition_count, ..Self::default() }
    }

    pub fn target(&self, id: &str) -> &Partitions {
        self.targets.get(id).unwrap_or(&NO_PARTITIONS)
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

    pub fn is_due(&self, context: &Context) -> bool {
        let is_stale = self.is_outdated || self.catalog_version != Some(context.catalog.version);
        is_stale && self.cooldown_until <= context.now.monotonic_ms
    }

    /// Computes the targets again. Returns whether they need a new group epoch.
    pub fn revise(
        &mut self,
        context: &Context,
        members: &BTreeMap<String, Consumer>,
        capacity_bytes: usize,
    ) -> Result<bool, ResponseError> {
        // Members are sorted by instance id, so that a static member keeps its range when its
        // member id changes.
        let mut order: Vec<_> = members.iter().collect();
        order.sort_by_key(|(_, it)| (it.profile.instance_id.is_none(), &it.profile.instance_id));
        let subscriptions = order.iter().map(|(_, member)| &member.subscription);
        let (subscriber_sets, steps) = assignors::subscriber_sets(context.catalog, subscriptions);
        self.cooldown_until = context.after((steps / STEPS_PER_MS) as u64);

        let partition_count = subscriber_sets.iter().map(|it| it.partitions().count()).sum();
        let capacity = self.partition_count.max(capacity_bytes / PARTITION_BYTES);
        require(partition_count <= capacity, ResponseError::GroupMaxSizeReached)?;
        let targets = match Assignor::elected(members) {
            Assignor::Range => assignors::range(&subscriber_sets, order.len()),
            Assignor::Uniform => {
                let claims = order.iter().enumerate().flat_map(|(member, (id, consumer))| {
                    self.target(id).iter().map(move |partition| {
                        let is_held = consumer.assigned.contains_key(partition);
                        (*partition, Claim { member, is_held })
                    })
                });
                assignors::uniform(&subscriber_sets, order.len(), &claims.collect())
            }
        };
        let targets: BTreeMap<_, _> = order.iter().map(|it| it.0.clone()).zip(targets).collect();
        let has_changed = self.is_outdated || targets != self.targets;
        let (catalog_version, cooldown_until) =
            (Some(context.catalog.version), self.cooldown_until);
        *self =
            Self { is_outdated: false, targets, partition_count, catalog_version, cooldown_until };
        Ok(has_changed)
    }
}
