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
use esker_cluster::{REOPEN_DELAY, members};
use esker_host::rig::scaled;
use esker_metadata::catalog::{Catalog, Placement, SHARDS};
use esker_metadata::settings::{FOLLOWER_THROTTLE, LEADER_THROTTLE};
use esker_partition::PartitionSettings;
use esker_replication::{InitialState, ReplicaId, TargetMembership};
use esker_segment::Damage;
use esker_types::{Offset, RaftGroup, Term};
use futures::future::OptionFuture;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep_until};

use crate::repair::recovery::recover_log;
use crate::replicas::Replicas;
use crate::restart::logs::prepare_log;

/// Opening a log waits for a sync, which many can share.
const OPENING_MAX: usize = 64;

/// Removing logs lists all of them, and checkpoints the catalog. So after a removal the next
/// waits, the longer the larger the catalog is, and then takes all that have become due meanwhile.
const REMOVAL_PAUSE_PER_1000_PARTITIONS: Duration = Duration::from_millis(30);
const REMOVAL_PAUSE_MAX: Duration = Duration::from_secs(3);

/// Where each restored group goes on from.
pub type Origins = BTreeMap<RaftGroup, (Term, Offset, Bytes)>;

/// Runs for as long as the node does.
pub async fn follow_catalog(replicas: Arc<Replicas>) {
    let cluster = &replicas.cluster;
    let (mut changes, mut current_changes) =
        (cluster.catalog_group.watch(), cluster.catalog_group.is_current.subscribe());
    let (mut done, mut peers) = (Reconciled::default(), cluster.transport.watch());
    let (mut logged_errors, mut retry_at) = (BTreeMap::new(), None);
    loop {
        peers.mark_unchanged();
        let is_current = *current_changes.borrow_and_update();
        let catalog = changes.borrow_and_update().clone();
        let failures = reconcile(&replicas, &catalog, is_current, &mut done).await;
        cluster.set_placed_version(is_current.then_some(catalog.version));
        let is_held =
            |group| catalog.placement(group).is_some_and(|it| it.is_held_by(cluster.id()));
        cluster.damage.retain(|group| group == RaftGroup::Catalog || is_held(group));
        logged_errors.retain(|group, _| is_held(*group) && replicas.replica(*group).is_none());
        drop(catalog);
        if is_current && !done.has_swept {
            retry_at.get_or_insert(Instant::now() + REOPEN_DELAY);
        }
        for (group, error) in failures {
            retry_at.get_or_insert(Instant::now() + REOPEN_DELAY);
            let error = error.to_string();
            if logged_errors.insert(group, error.clone()).as_ref() != Some(&error) {
                tracing::error!(log = %group, "a replica is offline: {error}");
            }
        }
        let postponed_sweep = done.next_sweep.filter(|_| done.needs_sweep);
        tokio::select! {
            _ = changes.changed() => {}
            _ = current_changes.changed() => done = Reconciled::default(),
            // A damaged replica may be waiting for that peer.
            _ = peers.changed(), if retry_at.is_some() => {
                done = Reconciled::default();
                retry_at = None;
            }
            () = cluster.damage.replica_stopped.notified(), if retry_at.is_none() => {
                retry_at = Some(Instant::now() + REOPEN_DELAY);
            }
            Some(()) = OptionFuture::from(retry_at.map(sleep_until)) => {
                done = Reconciled::default();
                retry_at = None;
            }
            Some(()) = OptionFuture::from(postponed_sweep.map(sleep_until)) => {}
        }
    }
}

/// What was last carried out, so that a change to one topic costs no work on the others.
#[derive(Default)]
struct Reconciled {
    members: Vec<ReplicaId>,
    catalog: Arc<Catalog>,
    has_swept: bool,
    /// Replicas have been closed whose directories are still there.
    needs_sweep: bool,
    /// No directory is removed before this time.
    next_sweep: Option<Instant>,
}

async fn reconcile(
    replicas: &Arc<Replicas>,
    catalog: &Arc<Catalog>,
    is_current: bool,
    done: &mut Reconciled,
) -> Vec<(RaftGroup, io::Error)> {
    let cluster = &replicas.cluster;
    for (id, peer) in &catalog.nodes {
        cluster.transport.add_peer(*id, peer.peer_address.as_deref().unwrap_or_default());
    }
    let removed = catalog.removed.keys().filter(|id| is_current && !catalog.nodes.contains_key(id));
    removed.for_each(|id| cluster.transport.forget(*id));
    cluster
        .catalog_group
        .replica()
        .set_target_membership(cluster.catalog_group.target_membership(catalog));

    cluster.transport.leader_throttle.set_rate(catalog.throttle(cluster.id(), LEADER_THROTTLE));
    cluster.transport.follower_throttle.set_rate(catalog.throttle(cluster.id(), FOLLOWER_THROTTLE));

    let members = members(catalog, catalog.nodes.keys().copied());
    let mut groups: Vec<_> = (0..SHARDS).map(RaftGroup::Shard).collect();
    groups.extend(catalog.changed_partitions(&done.catalog).into_iter().map(RaftGroup::Partition));
    if members != done.members || !catalog.has_same_defaults(&done.catalog) {
        groups.extend(catalog.placements().map(|(group, _)| group));
    }
    if !done.has_swept {
        groups.extend(replicas.open_groups());
    }
    done.members = members;
    done.catalog = catalog.clone();

    let is_held =
        |group: &RaftGroup| catalog.placement(*group).is_some_and(|it| it.is_held_by(cluster.id()));
    let (held, mut surplus): (BTreeSet<_>, BTreeSet<_>) = groups.into_iter().partition(is_held);
    let failures = place_all(replicas, catalog, held, &Origins::new()).await;
    surplus.retain(|group| replicas.is_open(*group));
    if is_current && !(done.has_swept && surplus.is_empty()) {
        for group in surplus {
            replicas.close(group).await;
        }
        done.needs_sweep = true;
    }
    if done.needs_sweep && done.next_sweep.is_none_or(|time| time <= Instant::now()) {
        let swept = remove_directories(replicas, catalog).await;
        done.needs_sweep = false;
        done.next_sweep = Some(Instant::now() + removal_pause(catalog));
        done.has_swept =
            swept.inspect_err(|error| tracing::warn!(%error, "can't remove old logs")).is_ok();
    }
    failures
}

fn removal_pause(catalog: &Catalog) -> Duration {
    let thousands = catalog.topics.partition_count() / 1000;
    let pause = REMOVAL_PAUSE_PER_1000_PARTITIONS.saturating_mul(thousands as u32);
    scaled(pause.min(REMOVAL_PAUSE_MAX), Duration::from_millis(100))
}

/// Opens or updates this node's replica of each of `groups`.
pub async fn place_all(
    replicas: &Arc<Replicas>,
    catalog: &Catalog,
    groups: impl IntoIterator<Item = RaftGroup>,
    origins: &Origins,
) -> Vec<(RaftGroup, io::Error)> {
    let placed = groups.into_iter().filter_map(|group| Some((group, catalog.placement(group)?)));
    let placing: Vec<_> = placed
        .map(|(group, placement)| async move {
            let place = || place(replicas, catalog, group, placement, origins.get(&group).cloned());
            let placed = match place().await {
                Err(damage) if Damage::within(&damage).is_some() => {
                    replicas.cluster.damage.note_damage(group, &damage);
                    match Box::pin(recover_log(replicas, group, placement)).await {
                        Ok(()) => place().await,
                        Err(why) => Err(io::Error::other(format!("{damage}, and {why}"))),
                    }
                }
                placed => placed,
            };
            placed.err().map(|error| (group, error))
        })
        .collect();
    let outcomes: Vec<_> = stream::iter(placing).buffer_unordered(OPENING_MAX).collect().await;
    outcomes.into_iter().flatten().collect()
}

async fn place(
    replicas: &Arc<Replicas>,
    catalog: &Catalog,
    group: RaftGroup,
    placement: &Placement,
    origin: Option<(Term, Offset, Bytes)>,
) -> io::Result<()> {
    if replicas.replica(group).is_some_and(|replica| replica.has_stopped()) {
        replicas.close(group).await;
    }
    if let (RaftGroup::Partition(id), Some(restart)) = (group, &placement.restart) {
        Box::pin(prepare_log(replicas, id, restart)).await?;
    }
    let target = TargetMembership {
        voters: members(catalog, placement.destination_voters()),
        third_voter: members(catalog, placement.destination_third_voter()).pop(),
        learners: Vec::new(),
        provisional: !replicas.cluster.is_current(),
    };
    if let RaftGroup::Partition(id) = group
        && let Some(partition) = replicas.partitions.get(id)
    {
        // A new member is not to be sent what was uploaded since the last round of housekeeping.
        partition.release().await.ok();
    }
    if let Some(replica) = replicas.replica(group) {
        replica.set_target_membership(target.clone());
    }
    let founders =
        placement.founders.iter().map(|&(node, incarnation)| ReplicaId { node, incarnation });
    let initial_state = InitialState { voters: founders.collect(), origin };
    match group {
        RaftGroup::Shard(index) if !replicas.is_open(group) => {
            replicas.coordinators.open_shard(index, target, initial_state).await?
        }
        RaftGroup::Shard(_) | RaftGroup::Catalog => {}
        RaftGroup::Partition(id) => {
            let Some(topic) = catalog.placed_topic(id.topic) else { return Ok(()) };
            let settings = PartitionSettings::of(catalog, topic);
            match replicas.partitions.get(id) {
                Some(partition) => partition.configure(settings),
                None => replicas.partitions.open(id, settings, target, initial_state).await?,
            }
        }
    }
    Ok(())
}

/// Removes the logs that `catalog` does not place here, and their copies of fragments. A name that
/// no group could have stays.
async fn remove_directories(replicas: &Replicas, catalog: &Catalog) -> io::Result<()> {
    let cluster = &replicas.cluster;
    let is_held: BTreeMap<_, _> = (catalog.placements())
        .map(|(group, placement)| (group.to_string(), placement.is_held_by(cluster.id())))
        .collect();
    let is_a_group = |name: &str| {
        name.rsplit_once('-').is_some_and(|(owner, index)| {
            index.parse::<u32>().is_ok()
                && (owner == "groups" || owner.parse::<uuid::Uuid>().is_ok())
        })
    };
    if let Some(copies) = replicas.archive.as_ref().and_then(|archive| archive.reader.copies()) {
        let is_held = |id| is_held.get(&RaftGroup::Partition(id).to_string()) == Some(&true);
        copies.remove_partitions(is_held).await?;
    }
    let mut surplus = cluster.host.disk.list(&cluster.config.data_directory.join("logs"))?;
    surplus.retain(|name| is_a_group(name) && is_held.get(name) != Some(&true));
    if surplus.is_empty() {
        return Ok(());
    }
    cluster.catalog_group.checkpoint().await?;
    let exists = move |name: &str| !is_a_group(name) || is_held.contains_key(name);
    let journal = cluster.journal.clone();
    esker_host::spawn_blocking(move || journal.remove_logs(Path::new("logs"), &surplus, exists))
        .await?
}
