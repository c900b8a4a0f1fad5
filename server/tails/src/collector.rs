//! Deletes tail objects once fragments and documents have all that they hold.
//!
//! Each node looks after its own objects. The catalog's leader also takes those of nodes that are down
//! or removed, and those of the cluster that this one was restored from.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use esker_archive::Archive;
use esker_host::rig::scaled;
use esker_tiering::{Error, TailName};
use esker_types::{RaftGroup, TopicId};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::coverage::{Coverage, Uncovered};
use crate::tails::Tails;

const INTERVAL: Duration = Duration::from_secs(30);
/// Objects that this node does not know of are looked for in one round of this many.
const ROUNDS_PER_LISTING: usize = 2;
/// Nothing tells what an object with a damaged index holds. Until it is deleted, it makes a restore
/// say that records may be lost. After this long, fragments are taken to have them.
const DAMAGED_KEPT: Duration = Duration::from_secs(3600);
const READS_IN_FLIGHT_MAX: usize = 16;

pub async fn run(tails: Arc<Tails>, archive: Arc<Archive>) {
    archive.verified().await;
    // A catalog that was rolled back would make the objects of a newer topic look unwanted.
    archive.catalog_check.await_passed().await;
    let (interval, mut damaged) = (scaled(INTERVAL, Duration::from_secs(2)), BTreeMap::new());
    let mut erased = BTreeSet::new();
    for round in 0.. {
        sleep(interval).await;
        archive.reader.forget_tails(interval);
        let outcome = async {
            if round % ROUNDS_PER_LISTING == 0 {
                adopt(&tails, &archive, &mut damaged).await?;
            }
            collect(&tails, &archive).await?;
            erase_deleted(&tails, &mut erased).await
        };
        // The writer and the uploaders report an outage.
        if let Err(error) = outcome.await {
            tracing::debug!("tail objects were not deleted: {error}");
        }
    }
}

/// Takes on the listed objects that are this node's to delete. `damaged` has the time at which each
/// damaged one was found.
async fn adopt(
    tails: &Tails,
    archive: &Archive,
    damaged: &mut BTreeMap<TailName, Instant>,
) -> Result<(), Error> {
    let (cluster, bucket) = (&tails.cluster, archive.bucket());
    let leads_catalog = cluster.catalog_group.replica().leading().is_some();
    let is_own = |name: &TailName| {
        let is_current = name.generation == bucket.owner.generation;
        let has_writer = is_current && cluster.transport.live(name.node).is_some();
        (is_current && name.node == cluster.id()) || (leads_catalog && !has_writer)
    };
    let mut listed = bucket.list_tails().await?;
    damaged.retain(|name, _| listed.contains(name));
    listed.retain(|name| is_own(name) && !tails.objects.lock().contains_key(name));
    for (name, object) in read_indexes(archive, listed).await {
        match object {
            Ok(object) => tails.objects.lock().extend(object.map(|it| (name, it))),
            Err(error) if error.is_loss() => {
                let found = *damaged.entry(name).or_insert_with(|| {
                    tracing::error!("{error}");
                    Instant::now()
                });
                if found.elapsed() >= DAMAGED_KEPT {
                    bucket.delete_tails(&[name]).await?;
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

async fn read_indexes(
    archive: &Archive,
    names: BTreeSet<TailName>,
) -> Vec<(TailName, Result<Option<Uncovered>, Error>)> {
    let read = |name| async move {
        let index = archive.bucket().read_tail_index(name).await;
        (name, index.map(|index| index.as_ref().map(Uncovered::of)))
    };
    stream::iter(names).map(read).buffered(READS_IN_FLIGHT_MAX).collect().await
}

async fn collect(tails: &Tails, archive: &Archive) -> Result<(), Error> {
    let (names, groups): (Vec<_>, _) = {
        let objects = tails.objects.lock();
        (objects.keys().copied().collect(), objects.values().flat_map(Uncovered::groups).collect())
    };
    let coverage = Coverage::ask(tails, archive, groups, false).await;
    let mut covered = names;
    covered.retain(|name| {
        tails.objects.lock().get_mut(name).is_some_and(|object| {
            coverage.apply(object, name.generation < archive.bucket().owner.generation);
            object.is_empty()
        })
    });
    if !covered.is_empty() {
        archive.bucket().delete_tails(&covered).await?;
        covered.iter().for_each(|name| _ = tails.objects.lock().remove(name));
    }
    Ok(())
}

/// On the catalog's leader, erases the records of the topics that are gone for good, without waiting
/// for other partitions' fragments. `erased` are the topics for which that has been done.
async fn erase_deleted(tails: &Tails, erased: &mut BTreeSet<TopicId>) -> Result<(), Error> {
    let catalog = tails.cluster.catalog();
    erased.retain(|id| catalog.deleted.contains_key(id));
    let new = catalog.deleted.iter().filter(|(id, it)| it.tiered_ever && !erased.contains(id));
    let new = BTreeSet::from_iter(new.map(|(id, _)| *id));
    if new.is_empty() || tails.cluster.catalog_group.replica().leading().is_none() {
        return Ok(());
    }
    // One attempt is enough, since whatever it leaves goes with the next fragments.
    erased.extend(&new);
    tails.erase_topics(&new).await
}

impl Tails {
    /// Deletes every tail object that has records of `topics`, whoever wrote it. Whatever else those
    /// objects hold is flushed first.
    pub async fn erase_topics(&self, topics: &BTreeSet<TopicId>) -> Result<(), Error> {
        let Some(archive) = &self.archive else { return Ok(()) };
        let bucket = archive.bucket();
        let is_of_topic =
            |group| matches!(group, RaftGroup::Partition(id) if topics.contains(&id.topic));
        let mut objects = Vec::new();
        for (name, object) in read_indexes(archive, bucket.list_tails().await?).await {
            let object = object?.filter(|it| it.groups().any(is_of_topic));
            objects.extend(object.map(|it| (name, it)));
        }
        if objects.is_empty() {
            return Ok(());
        }
        let groups = objects.iter().flat_map(|(_, it)| it.groups()).collect();
        let coverage = Coverage::ask(self, archive, groups, true).await;
        for (name, object) in &mut objects {
            coverage.apply(object, name.generation < bucket.owner.generation);
        }
        let covered = objects.iter().filter(|(_, it)| it.is_empty()).map(|(name, _)| *name);
        bucket.delete_tails(&Vec::from_iter(covered)).await?;
        let needed = objects.iter().flat_map(|(_, it)| it.groups()).next();
        needed.map_or(Ok(()), |group| {
            Err(Error::Unavailable(format!(
                "some of its records share an object with those of {group}, which has no leader or \
                 can't upload"
            )))
        })
    }
}
