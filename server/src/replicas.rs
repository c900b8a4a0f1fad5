//! Keeps this node's replicas in step with the catalog.
//!
//! A replica's directory goes only after a checkpoint of the catalog that no longer places it here.
//! So the catalog that a restart begins with never names a replica that has been removed, and no
//! voter comes back without its log.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::catalog::{Catalog, Placement, SHARDS, Topic, Unit};
use esker_replication::{Founding, Goal, GroupId, Replica, ReplicaId, Wreck};
use esker_segment::{Damage, Offset, PartitionId, Term, TopicId};
use futures::future::OptionFuture;
use futures::{StreamExt, stream};
use parking_lot::RwLock;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};

use crate::cluster::members;
use crate::node::Node;
use crate::partition::Partition;
use crate::repair::revive;
use crate::restore::EPOCH_LEAP;
use crate::shard::Shard;

/// Opening a log waits for a sync, which many can share.
const OPENING_MAX: usize = 64;
/// A replica that has stopped, or would not open, is tried again after this long.
pub const REOPEN_DELAY: Duration = Duration::from_secs(5);

/// Where each restored group goes on from.
pub type Origins = BTreeMap<Unit, (Term, Offset, Bytes)>;

#[derive(Default)]
pub struct Replicas {
    partitions: RwLock<BTreeMap<PartitionId, Arc<Partition>>>,
    shards: RwLock<BTreeMap<u16, Arc<Shard>>>,
    /// The last catalog that was carried out in full, once there is a current one.
    version: watch::Sender<Option<u64>>,
    /// A replica has stopped.
    pub ailing: Notify,
}

pub fn group_of(unit: Unit) -> GroupId {
    match unit {
        Unit::Partition(id) => GroupId::Partition(id),
        Unit::Shard(index) => GroupId::Shard(index),
    }
}

impl Replicas {
    pub fn partition(&self, id: PartitionId) -> Option<Arc<Partition>> {
        self.partitions.read().get(&id).cloned()
    }

    pub fn led_shard(&self, index: u16) -> Option<Arc<Shard>> {
        self.shard(index).filter(|shard| shard.replica.leading().is_some())
    }

    pub fn partitions(&self) -> Vec<Arc<Partition>> {
        self.partitions.read().values().cloned().collect()
    }

    pub fn shard(&self, index: u16) -> Option<Arc<Shard>> {
        self.shards.read().get(&index).cloned()
    }

    pub fn version(&self) -> Option<u64> {
        *self.version.borrow()
    }

    /// Returns once the replicas are as that version of the catalog has them, or a later one.
    pub async fn reach(&self, version: u64) {
        self.version.subscribe().wait_for(|done| *done >= Some(version)).await.ok();
    }

    /// Those that have a log here.
    pub fn groups(&self) -> Vec<GroupId> {
        self.units()
            .into_iter()
            .filter(|unit| self.replica(*unit).is_some())
            .map(group_of)
            .collect()
    }

    fn units(&self) -> Vec<Unit> {
        let mut units: Vec<_> = self.shards.read().keys().copied().map(Unit::Shard).collect();
        units.extend(self.partitions.read().keys().copied().map(Unit::Partition));
        units
    }

    fn replica(&self, unit: Unit) -> Option<Arc<Replica>> {
        match unit {
            Unit::Partition(id) => self.partition(id)?.replica().cloned(),
            Unit::Shard(index) => Some(self.shard(index)?.replica.clone()),
        }
    }

    async fn close(&self, unit: Unit) {
        let replica = self.replica(unit);
        match unit {
            Unit::Partition(id) => self.partitions.write().remove(&id).map(|it| it.close()),
            Unit::Shard(index) => self.shards.write().remove(&index).map(|it| it.close()),
        };
        if let Some(replica) = replica {
            replica.close(false).await.ok();
        }
    }
}

impl Node {
    pub fn replica(&self, group: GroupId) -> Option<Arc<Replica>> {
        match group {
            GroupId::Catalog => Some(self.cluster.replica()),
            GroupId::Shard(index) => self.replicas.replica(Unit::Shard(index)),
            GroupId::Partition(id) => self.replicas.replica(Unit::Partition(id)),
        }
    }

    pub fn open_replicas(&self) -> impl Iterator<Item = Arc<Replica>> {
        let placed = self.replicas.units().into_iter();
        placed.filter_map(|unit| self.replicas.replica(unit)).chain([self.cluster.replica()])
    }
}

/// Runs for as long as the node does.
pub async fn follow_catalog(node: Arc<Node>) {
    let (mut changes, mut currency) = (node.cluster.watch(), node.cluster.is_current.subscribe());
    let (mut done, mut peers) = (Done::default(), node.mesh.watch());
    let (mut complained, mut retry_at) = (BTreeMap::new(), None);
    loop {
        peers.mark_unchanged();
        let is_current = *currency.borrow_and_update();
        let catalog = changes.borrow_and_update().clone();
        let failures = reconcile(&node, &catalog, is_current, &mut done).await;
        node.replicas.version.send_replace(is_current.then_some(catalog.version));
        let is_held = |unit| catalog.placement(unit).is_some_and(|it| it.is_held_by(node.id()));
        node.repairs.retain(|group| match group {
            GroupId::Catalog => true,
            GroupId::Shard(index) => is_held(Unit::Shard(index)),
            GroupId::Partition(id) => is_held(Unit::Partition(id)),
        });
        complained.retain(|unit, _| is_held(*unit) && node.replicas.replica(*unit).is_none());
        drop(catalog);
        if is_current && !done.has_swept {
            retry_at.get_or_insert(Instant::now() + REOPEN_DELAY);
        }
        for (unit, error) in failures {
            retry_at.get_or_insert(Instant::now() + REOPEN_DELAY);
            let error = error.to_string();
            if complained.insert(unit, error.clone()).as_ref() != Some(&error) {
                tracing::error!(log = %group_of(unit), "a replica is offline: {error}");
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            _ = currency.changed() => done = Done::default(),
            // A damaged replica may be waiting for that peer.
            _ = peers.changed(), if retry_at.is_some() => (done, retry_at) = (Done::default(), None),
            () = node.replicas.ailing.notified(), if retry_at.is_none() => {
                retry_at = Some(Instant::now() + REOPEN_DELAY);
            }
            Some(()) = OptionFuture::from(retry_at.map(sleep_until)) => {
                (done, retry_at) = (Done::default(), None);
            }
        }
    }
}

/// What was last carried out, so that a change to one topic costs no work on the others.
#[derive(Default)]
struct Done {
    members: Vec<ReplicaId>,
    topics: BTreeMap<TopicId, Arc<Topic>>,
    has_store: bool,
    has_swept: bool,
}

async fn reconcile(
    node: &Arc<Node>,
    catalog: &Catalog,
    is_current: bool,
    done: &mut Done,
) -> Vec<(Unit, io::Error)> {
    for (id, peer) in &catalog.nodes {
        node.mesh.introduce(*id, peer.peer_address.as_deref().unwrap_or_default());
    }
    let removed = catalog.removed.keys().filter(|id| is_current && !catalog.nodes.contains_key(id));
    removed.for_each(|id| node.mesh.forget(*id));
    node.cluster.replica().set_goal(node.cluster.goal(catalog));

    let members = members(catalog, catalog.nodes.keys().copied());
    let all_changed = (&members, catalog.has_store()) != (&done.members, done.has_store);
    let mut old = std::mem::take(&mut done.topics);
    let mut units: Vec<_> = (0..SHARDS).map(Unit::Shard).collect();
    let units_of = |topic: &Topic| topic.partition_ids().map(Unit::Partition);
    for topic in catalog.topics.iter() {
        if !old.remove(&topic.id).is_some_and(|old| Arc::ptr_eq(&old, topic)) || all_changed {
            units.extend(units_of(topic));
        }
        done.topics.insert(topic.id, topic.clone());
    }
    units.extend(old.values().flat_map(|deleted| units_of(deleted)));
    if !done.has_swept {
        units.extend(node.replicas.units());
    }
    (done.members, done.has_store) = (members, catalog.has_store());

    let is_held = |unit: &Unit| catalog.placement(*unit).is_some_and(|it| it.is_held_by(node.id()));
    let (held, mut surplus): (BTreeSet<_>, BTreeSet<_>) = units.into_iter().partition(is_held);
    let failures = place_all(node, catalog, held, &Origins::new()).await;
    surplus.retain(|unit| match unit {
        Unit::Partition(id) => node.replicas.partition(*id).is_some(),
        Unit::Shard(index) => node.replicas.shard(*index).is_some(),
    });
    if is_current && !(done.has_swept && surplus.is_empty()) {
        for unit in surplus {
            node.replicas.close(unit).await;
        }
        let swept = remove_directories(node, catalog).await;
        done.has_swept =
            swept.inspect_err(|error| tracing::warn!(%error, "can't remove old logs")).is_ok();
    }
    failures
}

/// Opens or updates this node's replica of each of `units`.
pub async fn place_all(
    node: &Arc<Node>,
    catalog: &Catalog,
    units: impl IntoIterator<Item = Unit>,
    origins: &Origins,
) -> Vec<(Unit, io::Error)> {
    let placed = units.into_iter().filter_map(|unit| Some((unit, catalog.placement(unit)?)));
    let placing: Vec<_> = placed
        .map(|(unit, placement)| async move {
            let place = || place(node, catalog, unit, placement, origins.get(&unit).cloned());
            let placed = match place().await {
                Err(damage) if Damage::within(&damage).is_some() => {
                    node.repairs.note_damage(group_of(unit), &damage);
                    match Box::pin(revive(node, unit, placement)).await {
                        Ok(()) => place().await,
                        Err(why) => Err(io::Error::other(format!("{damage}, and {why}"))),
                    }
                }
                placed => placed,
            };
            placed.err().map(|error| (unit, error))
        })
        .collect();
    let outcomes: Vec<_> = stream::iter(placing).buffer_unordered(OPENING_MAX).collect().await;
    outcomes.into_iter().flatten().collect()
}

async fn place(
    node: &Arc<Node>,
    catalog: &Catalog,
    unit: Unit,
    placement: &Placement,
    origin: Option<(Term, Offset, Bytes)>,
) -> io::Result<()> {
    let replicas = &node.replicas;
    if replicas.replica(unit).is_some_and(|replica| replica.has_stopped()) {
        replicas.close(unit).await;
    }
    let voters = members(catalog, placement.destination().iter().copied());
    let goal = Goal { voters, learners: vec![], provisional: !node.cluster.is_current() };
    if let Unit::Partition(id) = unit
        && let Some(partition) = replicas.partition(id)
    {
        // A new member is not to be sent what was uploaded since the last round of housekeeping.
        partition.release().await.ok();
    }
    if let Some(replica) = replicas.replica(unit) {
        replica.set_goal(goal.clone());
    }
    let founders =
        placement.founders.iter().map(|&(node, incarnation)| ReplicaId { node, incarnation });
    let founding = Founding { voters: founders.collect(), origin };
    match unit {
        Unit::Shard(index) if replicas.shard(index).is_none() => {
            let shard = Shard::open(node, index, goal, founding).await?;
            replicas.shards.write().insert(index, shard);
        }
        Unit::Shard(_) => {}
        Unit::Partition(id) => {
            let Some(topic) = catalog.topics.by_id(id.topic) else { return Ok(()) };
            let settings = (catalog.settings(topic), topic.tiered_ever);
            match replicas.partition(id) {
                Some(partition) => partition.configure(settings),
                None => {
                    if let Some((term, end, state)) = node.rollback.take_restart(id) {
                        let old = Wreck::open(&node.mesh, &node.journal, group_of(unit))?;
                        let term = term.max(Term(old.term().0 + EPOCH_LEAP));
                        old.refound(term, end, state).await?;
                    }
                    let partition = Partition::open(node, id, settings, goal, founding).await?;
                    replicas.partitions.write().insert(id, partition);
                }
            }
        }
    }
    Ok(())
}

/// Removes the logs that `catalog` does not place here. A name that no group could have stays.
async fn remove_directories(node: &Node, catalog: &Catalog) -> io::Result<()> {
    let is_held: BTreeMap<_, _> = (catalog.units())
        .map(|(unit, placement)| (group_of(unit).to_string(), placement.is_held_by(node.id())))
        .collect();
    let is_a_group = |name: &str| {
        name.rsplit_once('-').is_some_and(|(owner, index)| {
            index.parse::<u32>().is_ok()
                && (owner == "groups" || owner.parse::<uuid::Uuid>().is_ok())
        })
    };
    let mut surplus = node.host.disk.list(&node.config.data_directory.join("logs"))?;
    surplus.retain(|name| is_a_group(name) && is_held.get(name) != Some(&true));
    if surplus.is_empty() {
        return Ok(());
    }
    node.cluster.checkpoint().await?;
    let exists = move |name: &str| !is_a_group(name) || is_held.contains_key(name);
    let journal = node.journal.clone();
    esker_host::spawn_blocking(move || journal.remove_logs(Path::new("logs"), &surplus, exists))
        .await?
}
