//! Compares each replica with the bucket, once after it is opened.
//!
//! Only committed state is published, and a leader has all committed state. So a leader that knows
//! less than the bucket has forgotten something, and so has a majority of its group. Each replica
//! reads the published version, and does not serve as a leader until its own has reached that. A
//! follower that lags gets there by itself, so a later failover needs no request to the store.
//!
//! While the store does not answer, a replica serves only if its disk is trusted, or if a peer's
//! replica of the same log serves. It publishes nothing until its check has passed.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::{Catalog, SHARDS, Unit};
use esker_host::rig::planted;
use esker_replication::{GroupId, Replica};
use esker_tiering::Bucket;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::{CONSENT, is_trusted};
use crate::archive::read_document;
use crate::cluster::Call;
use crate::node::Node;
use crate::partition::Partition;
use crate::shard::Shard;
use crate::{Error, restore};

/// A store that takes longer to answer is taken to be down.
const STORE_WAIT: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(500);
/// A node becomes ready after this long, even if some of its checks are not done.
const READY_WAIT_MAX: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Pending,
    /// The store does not answer, and there is other reason to believe that nothing was forgotten.
    Postponed,
    Passed,
}

/// Whether one replica is known to have all that its group has published.
pub struct BucketCheck(watch::Sender<Stage>);

impl BucketCheck {
    pub(super) fn new(is_needed: bool) -> BucketCheck {
        BucketCheck(watch::Sender::new(if is_needed { Stage::Pending } else { Stage::Passed }))
    }

    /// For a replica that has just been opened.
    pub fn of(node: &Node, replica: Option<&Arc<Replica>>) -> BucketCheck {
        // A log that begins while the node runs is of a new partition, or is a new member's.
        let is_new = |replica: &Arc<Replica>| {
            node.replicas.version().is_some() && replica.log().end().index <= 1
        };
        BucketCheck::new(bucket(node).is_some() && replica.is_some_and(|it| !is_new(it)))
    }

    pub fn allows_serving(&self) -> bool {
        *self.0.borrow() != Stage::Pending
    }

    pub async fn await_serving(&self) {
        self.0.subscribe().wait_for(|stage| *stage != Stage::Pending).await.ok();
    }

    pub fn has_passed(&self) -> bool {
        *self.0.borrow() == Stage::Passed
    }

    fn set(&self, stage: Stage) {
        self.0.send_replace(stage);
    }
}

/// A leader's state is older than the bucket's.
struct Behind {
    published: u64,
    local: u64,
}

impl Behind {
    fn refusal(&self, node: &Node, what: &str) -> Error {
        let Behind { published, local } = self;
        refusal(node, &format!("version {published} of {what}, and this node has only {local}"))
    }
}

fn refusal(node: &Node, bucket_has: &str) -> Error {
    Error(format!(
        "{} was rolled back: the object store has {bucket_has}. Start from the newest disks, or \
         rebuild the cluster from the store with `esker restore` and an empty --data-dir",
        node.config.data_directory.display()
    ))
}

/// The bucket that this node publishes to.
fn bucket(node: &Node) -> Option<&Bucket> {
    let is_checked = !node.config.read_only && !planted("disk-outranks-bucket");
    node.archive.as_ref().filter(|_| is_checked).map(|archive| archive.bucket())
}

fn with_check(node: &Node, group: GroupId, holds: fn(&BucketCheck) -> bool) -> bool {
    match group {
        GroupId::Catalog => holds(&node.rollback.catalog),
        GroupId::Shard(index) => node.replicas.shard(index).is_some_and(|it| holds(&it.check)),
        GroupId::Partition(id) => node.replicas.partition(id).is_some_and(|it| holds(&it.check)),
    }
}

/// Whether this node's replica of `group` may publish.
pub fn has_passed(node: &Node, group: GroupId) -> bool {
    with_check(node, group, BucketCheck::has_passed)
}

/// Whether this node's replica of `group` would serve as its leader.
pub fn may_serve(node: &Node, group: GroupId) -> bool {
    with_check(node, group, BucketCheck::allows_serving)
}

pub(super) fn have_all_passed(node: &Node) -> bool {
    node.rollback.catalog.has_passed()
        && (0..SHARDS)
            .filter_map(|index| node.replicas.shard(index))
            .all(|it| it.check.has_passed())
        && node.replicas.partitions().iter().all(|partition| partition.check.has_passed())
}

/// Waits, for a while, until the node serves every group that it leads.
pub async fn await_checks(node: &Node) {
    let deadline = Instant::now() + READY_WAIT_MAX;
    let is_done = || node.mesh.led().into_iter().all(|group| may_serve(node, group));
    while !is_done() && Instant::now() < deadline {
        sleep(Duration::from_millis(5)).await;
    }
}

/// Starts the catalog's check. The catalog takes no command meanwhile, because new versions would
/// hide that it is behind.
pub(super) fn start(node: &Arc<Node>) {
    if bucket(node).is_none() {
        return node.rollback.catalog.set(Stage::Passed);
    }
    if node.archive.as_ref().is_some_and(|archive| !archive.is_verified()) {
        note_store_error(node, "the object store does not answer".to_owned());
    }
    node.mesh.hold_catalog(true);
    let owned = node.clone();
    node.spawn(async move {
        let mut stages = owned.rollback.catalog.0.subscribe();
        let holding = async {
            loop {
                let stage = *stages.borrow_and_update();
                owned.mesh.hold_catalog(stage == Stage::Pending);
                if stage == Stage::Passed || stages.changed().await.is_err() {
                    break;
                }
            }
        };
        let checking = async {
            match check_catalog(&owned).await {
                Ok(()) => owned.rollback.catalog.set(Stage::Passed),
                Err(error) => owned.fail(error),
            }
        };
        tokio::join!(biased; holding, checking);
    });
}

async fn check_catalog(node: &Arc<Node>) -> Result<(), Error> {
    let (group, check) = (GroupId::Catalog, &node.rollback.catalog);
    let compared = compare(node, group, check, || node.catalog().version).await;
    compared.map_err(|behind| behind.refusal(node, "the catalog"))?;
    // A catalog that took commands before it was checked may have overtaken the published version.
    let Some(bucket) = bucket(node) else { return Ok(()) };
    check.set(Stage::Postponed);
    let published = loop {
        match read_document::<Catalog>(bucket, group).await {
            Ok(published) => break published,
            Err(error) if error.is_loss() => break None,
            Err(_) => sleep(RETRY).await,
        }
    };
    let local = node.catalog();
    let Some((published, (generation, version))) = published else { return Ok(()) };
    if generation != bucket.owner.generation || version > local.version {
        return Ok(());
    }
    for topic in published.topics.iter().filter(|topic| topic.tiered_ever) {
        let is_known = match local.topics.by_id(topic.id) {
            Some(known) => known.tiered_ever && known.partitions.len() >= topic.partitions.len(),
            None => local.deleted.contains_key(&topic.id),
        };
        if !is_known {
            check.set(Stage::Pending);
            let name = &topic.name;
            return Err(refusal(node, &format!("partitions of {name:?} that this node lacks")));
        }
    }
    Ok(())
}

/// Stops the node if it leads the shard and knows less than the bucket.
pub async fn check_shard(node: &Arc<Node>, shard: &Shard, index: u16) {
    let group = GroupId::Shard(index);
    match compare(node, group, &shard.check, || shard.version()).await {
        Ok(()) => shard.check.set(Stage::Passed),
        Err(behind) => {
            // The current catalog may have moved the shard elsewhere, and then this task ends.
            node.replicas.reach(0).await;
            node.fail(behind.refusal(node, &format!("the groups in {group}")));
        }
    }
}

/// Returns once the check has passed. A leader that knows less than the bucket never returns: it
/// starts again from the bucket's end, or stops the node.
pub async fn check_partition(node: &Arc<Node>, partition: &Partition) {
    let (group, check) = (GroupId::Partition(partition.id), &partition.check);
    let version = || partition.ledger.bounds().root.version();
    let Err(behind) = compare(node, group, check, version).await else {
        return check.set(Stage::Passed);
    };
    // The current catalog may have moved or deleted the partition, and then this task ends.
    node.replicas.reach(0).await;
    let catalog = node.catalog();
    let name = catalog.topics.by_id(partition.id.topic).map_or("", |topic| &topic.name);
    let what = format!("partition {} of {name:?}", partition.id.index);
    if !restart_from_bucket(node, partition, &what).await {
        node.fail(behind.refusal(node, &what));
    }
    std::future::pending().await
}

/// Has the only replica of a partition go on from the bucket's end, so that one node's rollback
/// does not cost a whole cluster a restore. Says whether it could.
async fn restart_from_bucket(node: &Node, partition: &Partition, what: &str) -> bool {
    let (catalog, id) = (node.catalog(), partition.id);
    let placement = catalog.placement(Unit::Partition(id));
    let is_only_replica = placement.is_some_and(|it| it.holders().eq([node.id()]));
    // A lone node has forgotten its groups' offsets too, and only a restore moves those back. A
    // trusted disk may have taken other records at the published offsets.
    let is_possible = is_only_replica && catalog.nodes.len() > 1 && !is_trusted(node);
    let Some((bucket, replica)) = bucket(node).zip(partition.replica()) else { return false };
    if !is_possible {
        return false;
    }
    let state = loop {
        match restore::read_state(bucket, id).await {
            Ok(state) => break state,
            Err(error) if error.is_loss() => return false,
            Err(_) => sleep(RETRY).await,
        }
    };
    let (bounds, end) = (partition.ledger.bounds(), state.root.end_offset());
    // Records that only this disk has must not be dropped.
    if end < bounds.high_watermark || state.root.version() <= bounds.root.version() {
        return false;
    }
    tracing::warn!(
        "this node's disk was rolled back, and has the only replica of {what}: it goes on from the \
         bucket's end, offset {end}, and any later records are lost"
    );
    node.rollback.restarts.lock().insert(id, restore::origin(&state, node.membership.owner));
    replica.stop().await;
    node.replicas.ailing.notify_one();
    true
}

/// Returns once the `local` version has reached the published one, or the replica leads without it.
async fn compare(
    node: &Arc<Node>,
    group: GroupId,
    check: &BucketCheck,
    local: impl Fn() -> u64,
) -> Result<(), Behind> {
    let Some(bucket) = bucket(node).filter(|_| !check.has_passed()) else { return Ok(()) };
    let postponing = async {
        await_postponement(node, group).await;
        check.set(Stage::Postponed);
        std::future::pending::<u64>().await
    };
    // Boxed, so that a replica whose check is over holds none of the state of a request.
    let published = tokio::select! {
        biased;
        published = Box::pin(published_version(node, bucket, group)) => published,
        never = Box::pin(postponing) => never,
    };
    while local() < published {
        check.set(Stage::Pending);
        let Some(replica) = node.replica(group) else {
            sleep(RETRY / 50).await;
            continue;
        };
        let mut leading = replica.watch_leading();
        // A deposed leader is behind for an ordinary reason, and is not confirmed.
        if replica.leading().is_some() && replica.confirm().await.is_ok() {
            let local = local();
            return if local < published { Err(Behind { published, local }) } else { Ok(()) };
        }
        timeout(RETRY, leading.changed()).await.ok();
    }
    Ok(())
}

/// Asks until the store answers. A group that has published nothing has version 0.
async fn published_version(node: &Node, bucket: &Bucket, group: GroupId) -> u64 {
    loop {
        let _turn = node.rollback.listings.acquire().await;
        let mut listing = pin!(async {
            match group {
                GroupId::Partition(id) => bucket.root_version(id).await,
                _ => bucket.state_version(&group.to_string()).await,
            }
        });
        let listed = match timeout(STORE_WAIT, &mut listing).await {
            Ok(listed) => listed,
            Err(_) => {
                note_store_error(node, format!("{} does not answer", bucket.store));
                listing.await
            }
        };
        match listed {
            Ok(version) => {
                node.rollback.store_error.send_if_modified(|error| error.take().is_some());
                return version.unwrap_or(0);
            }
            Err(error @ esker_tiering::Error::Fenced(_)) => node.fail(error.into()),
            Err(error) => note_store_error(node, error.to_string()),
        }
        sleep(RETRY).await;
    }
}

fn note_store_error(node: &Node, error: String) {
    let is_first = node.rollback.store_error.send_replace(Some(error.clone())).is_none();
    if is_first && !is_trusted(node) {
        tracing::warn!(
            "{error}, so this node can't tell whether its disk was rolled back. What no running \
             peer vouches for waits for the store. If the disk was not rolled back, make the file \
             {} to go on",
            node.config.data_directory.join(CONSENT).display()
        );
    }
}

/// Returns once the store is down or slow, and the replica may serve without it.
async fn await_postponement(node: &Arc<Node>, group: GroupId) {
    let mut store_error = node.rollback.store_error.subscribe();
    // A node with many replicas takes long to list them all, even if each listing is quick.
    timeout(STORE_WAIT, store_error.wait_for(Option::is_some)).await.ok();
    loop {
        let catalog = node.catalog();
        let is_untiered = match group {
            GroupId::Partition(id) if node.cluster.is_current() => {
                catalog.topics.by_id(id.topic).is_some_and(|topic| !topic.tiered_ever)
            }
            _ => false,
        };
        if is_trusted(node) || is_untiered {
            return;
        }
        let mut asking = Vec::new();
        for (peer, _) in node.live_nodes(&catalog) {
            if peer != node.id() {
                asking.push(node.ask::<bool>(peer, Call::MayServe(group)));
            }
        }
        if join_all(asking).await.into_iter().any(|answer| matches!(answer, Ok(true))) {
            return;
        }
        sleep(RETRY).await;
    }
}
