//! Follows each commit until every restore will find its transaction whole.
//!
//! 1. The coordinator lists the commit as pending when it decides on it.
//! 2. It forgets the commit once the bucket has the marker of every participant.
//! 3. The commit is released once the bucket has a state of the coordinator that has forgotten it.
//!    Only then may a partition put the marker in a fragment, compact the transaction's records or
//!    drop the commit from its state, or a group drop the offsets that the commit has replaced.
//!
//! So a restore that finds a commit pending can look for all of its markers, and can still abort it
//! everywhere.
//!
//! A coordinator limits its pending commits, and forgets further ones only when those that it forgot
//! last are released. That also limits the unreleased commits that partitions and groups list.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use esker_cluster::PeerCall;
use esker_coordination::{Shard, shard_for};
use esker_coordinator::transactions::{Participant, TransactionRequest};
use esker_coordinator::{CoordinatorState, PendingCommit};
use esker_host::rig::planted;
use esker_partition::Loop;
use esker_types::{CommitId, RaftGroup};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::tails::Tails;

/// Both loops run this many times for each tail object.
const ROUNDS_PER_INTERVAL: u32 = 3;
/// How long a leader waits for its uploads, before it answers without them.
const UPLOAD_WAIT_MAX: Duration = Duration::from_secs(8);
const CALL_TIME_MAX: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// What never goes to the bucket is given this long to reach its followers' disks, from which a
/// restore may take it.
const FOLLOWER_LAG: Duration = Duration::from_secs(1);

/// Asks a node to wait until the bucket has every marker that these Raft groups have committed.
#[derive(Serialize, Deserialize)]
struct AwaitMarkers(Vec<RaftGroup>);

impl PeerCall for AwaitMarkers {
    const NAME: &str = "await-markers";
    /// The Raft groups for which that is so.
    type Response = Vec<RaftGroup>;
}

/// Asks the coordinators' leader which of these commits are released.
#[derive(Serialize, Deserialize)]
struct ListReleased(Vec<CommitId>);

impl PeerCall for ListReleased {
    const NAME: &str = "list-released";
    type Response = Vec<CommitId>;
}

pub fn register_calls(tails: &Arc<Tails>) {
    let peers = &tails.cluster.peers;
    peers.register(tails, |tails, AwaitMarkers(groups)| async move {
        let waits = groups.iter().map(|group| await_markers(&tails, *group));
        let outcomes = join_all(Vec::from_iter(waits)).await;
        groups.into_iter().zip(outcomes).filter_map(|(group, it)| it.map(|()| group)).collect()
    });
    peers.register(tails, |tails, ListReleased(commits)| async move {
        let shards = BTreeSet::from_iter(commits.iter().map(|it| it.shard));
        let lists = shards.into_iter().map(|index| list_released(&tails, index, &commits));
        join_all(Vec::from_iter(lists)).await.into_iter().flatten().flatten().collect()
    });
}

pub async fn run(tails: Arc<Tails>) {
    let forgetting = async {
        // For each shard that this node leads, a version that has forgotten all that the shard has.
        let mut versions = BTreeMap::<u16, u64>::new();
        let mut full_shards = BTreeSet::new();
        loop {
            tails.pause(Instant::now(), ROUNDS_PER_INTERVAL).await;
            let shards = led_shards(&tails);
            full_shards = report_full_shards(&shards, &full_shards);
            let mut rounds = Vec::new();
            for shard in &shards {
                let version = versions.get(&shard.index).copied().unwrap_or(shard.version());
                rounds.push(forget_published(&tails, shard, version));
            }
            let next_versions = join_all(rounds).await;
            versions = shards.iter().map(|it| it.index).zip(next_versions).collect();
        }
    };
    let releasing = async {
        loop {
            tails.pause(Instant::now(), ROUNDS_PER_INTERVAL).await;
            release(&tails).await;
        }
    };
    tokio::join!(biased; forgetting, releasing);
}

fn led_shards(tails: &Tails) -> Vec<Arc<Shard>> {
    let mut shards = tails.coordinators.shards();
    shards.retain(|shard| shard.replica.leading().is_some());
    shards
}

/// Returns the shards that begin no transactions, and logs those that were not `known` to.
fn report_full_shards(shards: &[Arc<Shard>], known: &BTreeSet<u16>) -> BTreeSet<u16> {
    let full = shards.iter().filter(|shard| shard.with_state(|state| state.commits.is_full()));
    let full = BTreeSet::from_iter(full.map(|shard| shard.index));
    for &index in full.difference(known) {
        tracing::warn!(
            log = %RaftGroup::Shard(index),
            "new transactions wait, because too many commits have not reached the store: check \
             `esker tier status`, or run `esker cluster set tail.upload.interval.ms=0`, after which \
             a restore can keep a part of a transaction"
        );
    }
    full
}

fn group_of(participant: &Participant) -> RaftGroup {
    match participant {
        Participant::Partition(id) => RaftGroup::Partition(*id),
        Participant::Group(group) => RaftGroup::Shard(shard_for(group)),
    }
}

/// Has the coordinator forget the pending commits whose markers are all in the bucket.
///
/// `last_version` is a version of the shard that has forgotten all that the shard has so far. Returns
/// such a version for the next call.
async fn forget_published(tails: &Tails, shard: &Shard, last_version: u64) -> u64 {
    let (marked, groups) = shard.with_state(marked_commits);
    if marked.is_empty() {
        return last_version;
    }
    let catalog = tails.cluster.catalog();
    let asked = groups.into_iter().filter(|group| catalog.placement(*group).is_some());
    let request = |groups: &[RaftGroup]| AwaitMarkers(groups.to_vec());
    let asked = asked.map(|group| (group, group)).collect();
    let responses = tails.cluster.call_leaders(asked, CALL_TIME_MAX, request).await;
    let published = BTreeSet::from_iter(responses.into_iter().flat_map(|(_, it)| it).flatten());
    let is_whole = |number, commit: &PendingCommit| {
        let is_deleted =
            |group| catalog.version >= commit.catalog_version && catalog.placement(group).is_none();
        let mut groups = commit.participants.iter().map(group_of);
        let has_markers = groups.all(|group| published.contains(&group) || is_deleted(group));
        marked.contains(&number) && (has_markers || planted("commit-forgotten-early"))
    };
    let whole = shard.with_state(|state| state.commits.whole_prefixes(is_whole));
    if whole.is_empty() {
        return last_version;
    }
    // The participants may answer while this node can't upload, as untiered partitions do in an
    // outage. The commits would then pile up forgotten and not released, which nothing limits.
    if catalog.tail_interval().is_some()
        && await_upload(|| shard.request_in_bucket(last_version)).await.is_none()
    {
        return last_version;
    }
    shard.transact(TransactionRequest::ForgetPendingCommits(whole)).await.ok();
    shard.version()
}

/// The pending commits whose participants have all committed their markers, and those participants.
fn marked_commits(state: &CoordinatorState) -> (BTreeSet<u64>, BTreeSet<RaftGroup>) {
    let (mut marked, mut groups) = (BTreeSet::new(), BTreeSet::new());
    for (&number, commit) in &state.commits.pending {
        let ending = state.transactions.get(&commit.transactional_id).and_then(|it| it.commit);
        if ending.is_none_or(|it| it.number != number) {
            marked.insert(number);
            groups.extend(commit.participants.iter().map(group_of));
        }
    }
    (marked, groups)
}

async fn await_markers(tails: &Tails, group: RaftGroup) -> Option<()> {
    match group {
        RaftGroup::Catalog => None,
        RaftGroup::Shard(index) => {
            let shard = confirmed_shard(tails, index).await?;
            await_version(tails, &shard, shard.version()).await
        }
        RaftGroup::Partition(id) => {
            let partition = tails.partitions.get(id).filter(|it| it.leading().is_some())?;
            // A deposed leader may not have heard of the marker.
            partition.confirm().await.ok()?;
            if !partition.uploads_tail() {
                sleep(FOLLOWER_LAG).await;
                return Some(());
            }
            let last_marker = partition.state.bounds().last_commit_marker;
            await_upload(|| partition.bucket_end() > last_marker).await
        }
    }
}

async fn confirmed_shard(tails: &Tails, index: u16) -> Option<Arc<Shard>> {
    let shard = tails.coordinators.led_shard(index).filter(|it| it.check.allows_serving())?;
    shard.replica.confirm().await.ok().map(|()| shard)
}

async fn await_version(tails: &Tails, shard: &Shard, version: u64) -> Option<()> {
    if tails.cluster.catalog().tail_interval().is_none() {
        sleep(FOLLOWER_LAG).await;
        return Some(());
    }
    await_upload(|| shard.request_in_bucket(version)).await
}

async fn await_upload(is_done: impl Fn() -> bool) -> Option<()> {
    let deadline = Instant::now() + UPLOAD_WAIT_MAX;
    while !is_done() {
        (Instant::now() < deadline).then_some(())?;
        sleep(POLL_INTERVAL).await;
    }
    Some(())
}

/// Those of `commits` that are this shard's, and are released.
async fn list_released(tails: &Tails, index: u16, commits: &[CommitId]) -> Option<Vec<CommitId>> {
    let shard = confirmed_shard(tails, index).await?;
    let forgotten = shard.with_state(|state| {
        let own = commits.iter().filter(|it| it.shard == index);
        Vec::from_iter(own.filter(|it| !state.commits.is_pending_or_unknown(it.number)).copied())
    });
    if !forgotten.is_empty() {
        await_version(tails, &shard, shard.version()).await?;
    }
    Some(forgotten)
}

/// Asks about the commits that this node's partitions and groups wait for, and tells them the answers.
async fn release(tails: &Tails) {
    let partitions =
        tails.partitions.take_active(Loop::CommitReleases).into_iter().map(|partition| {
            // A commit may leave the partition's state before its marker is in a tail object.
            ([partition.unreleased_commits(), partition.held_commits()].concat(), partition)
        });
    let partitions = Vec::from_iter(partitions.filter(|(held, _)| !held.is_empty()));
    partitions.iter().for_each(|(_, partition)| partition.revisit(Loop::CommitReleases));
    let replacing = |state: &CoordinatorState| {
        BTreeSet::from_iter(state.commits.replaced.iter().map(|it| it.commit))
    };
    let shards =
        Vec::from_iter(led_shards(tails).into_iter().map(|it| (it.with_state(replacing), it)));
    let held = partitions.iter().flat_map(|(held, _)| held);
    let awaited = BTreeSet::from_iter(held.chain(shards.iter().flat_map(|(it, _)| it)).copied());
    let asked =
        awaited.into_iter().map(|commit| (RaftGroup::Shard(commit.shard), commit)).collect();
    let request = |commits: &[CommitId]| ListReleased(commits.to_vec());
    let responses = tails.cluster.call_leaders(asked, CALL_TIME_MAX, request).await;
    let released = BTreeSet::from_iter(responses.into_iter().flat_map(|(_, it)| it).flatten());
    if released.is_empty() {
        return;
    }
    for (_, partition) in &partitions {
        // In this order, the root that follows the next fragment lists none of these commits.
        partition.forget_released_commits(&released);
        partition.release_commits(&released);
    }
    let forgetting = shards.iter().filter_map(|(awaited, shard)| {
        let own = Some(awaited & &released).filter(|it| !it.is_empty())?;
        Some(shard.transact(TransactionRequest::ForgetReplacedOffsets(own)))
    });
    join_all(Vec::from_iter(forgetting)).await;
}
