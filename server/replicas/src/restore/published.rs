//! Reads all that a restore needs from the bucket. It writes nothing, and reads no fragment.

use std::collections::{BTreeMap, BTreeSet};

use esker_archive::{read_catalog, read_public_catalog};
use esker_cluster::NodeError;
use esker_coordination::{ShardHistory, ShardSnapshot};
use esker_metadata::catalog::{Catalog, FeatureLevel, SHARDS};
use esker_metadata::topic_name::CANARY;
use esker_partition::BucketHistory;
use esker_tiering::{Bucket, Document, Error, Owner, TailListing};
use esker_types::NodeOption::SkipDamaged;
use esker_types::{PartitionId, RaftGroup};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};

use crate::restore::lost_commits::LostCommits;

const READS_IN_FLIGHT_MAX: usize = 256;

/// Why the bucket could not be read.
pub enum ReadError {
    Store(Error),
    /// An object is lost, and the operator has not agreed to go on without it.
    Loss(NodeError),
}

impl From<Error> for ReadError {
    fn from(error: Error) -> ReadError {
        ReadError::Store(error)
    }
}

impl From<ReadError> for NodeError {
    fn from(error: ReadError) -> NodeError {
        match error {
            ReadError::Store(error) => error.into(),
            ReadError::Loss(error) => error,
        }
    }
}

/// What has been left out so far.
struct Skipped {
    is_allowed: bool,
    descriptions: Vec<String>,
}

impl Skipped {
    fn skip(&mut self, what: &str, error: Error) -> Result<(), ReadError> {
        if !error.is_loss() {
            return Err(error.into());
        }
        if !self.is_allowed {
            return Err(ReadError::Loss(NodeError(format!(
                "{error}: put a copy back and restore again, or leave out {what} with {SkipDamaged}"
            ))));
        }
        self.descriptions.push(format!("{what}: {error}"));
        Ok(())
    }
}

/// How the bucket is read.
#[derive(Clone, Copy)]
pub struct Reading {
    pub skip_damaged: bool,
    /// The old cluster can delete nothing any more, and the tails have been checked once.
    pub is_fenced: bool,
}

#[derive(Default)]
pub struct Published {
    pub catalog: Catalog,
    pub partitions: Vec<BucketHistory>,
    /// Lacks the shards that were left out.
    pub shards: BTreeMap<u16, ShardSnapshot>,
    /// The generation that has published each of those shards.
    pub shard_generations: BTreeMap<u16, u32>,
    pub lost_commits: LostCommits,
    /// The latest generation that has published a catalog, a root or a shard.
    pub generation: u32,
    /// What was left out, and why.
    pub skipped: Vec<String>,
    /// The topic and index of each partition that has fragments but no root.
    pub rootless: Vec<(String, i32)>,
}

impl Published {
    /// For a cluster that had no store.
    pub fn empty(catalog: Catalog) -> Published {
        let partitions = partition_ids(&catalog).into_iter().map(BucketHistory::empty).collect();
        Published { catalog, partitions, ..Published::default() }
    }

    /// `surviving` is a disk's catalog, which is used if it is the later one.
    pub async fn read(
        bucket: &Bucket,
        surviving: Option<&Catalog>,
        reading: Reading,
    ) -> Result<Published, ReadError> {
        let mut skipped = Skipped { is_allowed: reading.skip_damaged, descriptions: Vec::new() };
        let lost_commits = match LostCommits::read(bucket).await {
            Ok(read) => read,
            Err(error) => {
                skipped.skip("what earlier restores have aborted", error)?;
                LostCommits::default()
            }
        };
        // A tail object goes only after roots and documents have all of it, so it is listed first.
        let mut tails = TailListing::default();
        for error in tails.refresh(bucket).await? {
            skipped.skip("the newest records of one node", error)?;
        }
        let (mut catalog, mut generation) = catalog(bucket, surviving, &mut skipped).await?;
        let unused = unused_partitions(bucket, &catalog).await?;
        let mut partitions =
            partitions(bucket, &tails, &unused, &mut catalog, &mut skipped).await?;
        generation =
            partitions.iter().filter_map(|it| it.root_generation).fold(generation, u32::max);

        let mut losses = Vec::new();
        if !reading.is_fenced || reading.skip_damaged {
            for (id, error) in BucketHistory::cut_unreadable_tails(bucket, &mut partitions).await? {
                let name = catalog.placed_topic(id.topic).map_or("", |topic| &topic.name);
                losses.push((
                    format!("the newest records of partition {} of {name:?}", id.index),
                    error,
                ));
            }
        }
        let (mut shards, mut shard_generations) = (BTreeMap::new(), BTreeMap::new());
        let reads = (0..SHARDS).map(|index| ShardHistory::read(bucket, index, &tails));
        for (index, read) in (0..SHARDS).zip(join_all(reads).await) {
            let group = RaftGroup::Shard(index);
            match read {
                Ok(history) => {
                    generation = generation.max(history.generation.unwrap_or(0));
                    losses.extend(
                        history.loss.map(|it| (format!("the newest offsets in {group}"), it)),
                    );
                    // Only the first generation can have commands in a tail and no document.
                    shard_generations.insert(index, history.generation.unwrap_or(1));
                    shards.insert(index, history.snapshot);
                }
                Err(error) => skipped.skip(&format!("the offsets in {group}"), error)?,
            }
        }
        for (what, error) in losses {
            // A cluster that still runs deletes tail objects all the time.
            if reading.is_fenced || !matches!(error, Error::Missing { .. }) {
                skipped.skip(&what, error)?;
            }
        }
        let rootless = rootless(bucket, &catalog, &partitions, &unused).await?;
        let skipped = skipped.descriptions;
        Ok(Published {
            catalog,
            partitions,
            shards,
            shard_generations,
            lost_commits,
            generation,
            skipped,
            rootless,
        })
    }
}

/// Also returns the generation that has published the bucket's catalog.
async fn catalog(
    bucket: &Bucket,
    surviving: Option<&Catalog>,
    skipped: &mut Skipped,
) -> Result<(Catalog, u32), ReadError> {
    // A catalog is published before the first upload, so this has to be asked first.
    let has_uploads = bucket.store.has_topics(bucket.owner.cluster).await?;
    let (published, secrets_loss) = match read_catalog(bucket).await {
        Err(error) if error.is_loss() => match read_public_catalog(bucket).await {
            Ok(Some(public)) => (Some(public), Some(error)),
            Err(other) if !other.is_loss() => return Err(other.into()),
            _ if surviving.is_some() => (None, None),
            read => return Err(read.err().unwrap_or(error).into()),
        },
        read => (read?, None),
    };
    let (generation, version) = published.as_ref().map_or((0, 0), |it| it.revision);
    let surviving = surviving.filter(|it| it.version >= version);
    if let Some(published) = &published
        && let Err(error) =
            check_topics(bucket, surviving.unwrap_or(&published.catalog), published.revision).await
    {
        skipped.skip("the catalog's newest changes", error)?;
    }
    if let Some(catalog) = surviving {
        return Ok((catalog.clone(), generation));
    }
    secrets_loss.map_or(Ok(()), |error| skipped.skip("the users and the webhooks", error))?;
    match published {
        Some(published) => Ok((published.catalog, generation)),
        None if has_uploads => Err(ReadError::Loss(NodeError(format!(
            "{}, and only it names the topics: put a copy back, or start the old cluster, which \
             publishes it again",
            bucket.missing_state(Document::Public("catalog"))
        )))),
        None => Ok((Catalog::default(), generation)),
    }
}

/// If the catalog's newest delta is lost, its base looks like the whole catalog. But a topic is
/// published before its first upload, so the folder of a later topic shows the loss. `revision` is the
/// generation and version that the bucket had when `catalog` was chosen.
async fn check_topics(
    bucket: &Bucket,
    catalog: &Catalog,
    revision: (u32, u64),
) -> Result<(), Error> {
    if catalog.feature_level < FeatureLevel::CATALOG_DELTAS {
        return Ok(());
    }
    let publisher =
        Bucket::new(bucket.store.clone(), Owner { generation: revision.0, ..bucket.owner });
    let is_known = |id| catalog.placed_topic(id).is_some() || catalog.deleted.contains_key(&id);
    let Some(id) = publisher.unknown_topic(is_known).await? else { return Ok(()) };
    // A cluster that still runs may have made the topic since.
    if read_public_catalog(bucket).await?.is_some_and(|now| now.revision > revision) {
        return Ok(());
    }
    let reason = format!("it lacks the topic in topics/{id}, so its newest delta seems to be lost");
    Err(Error::Damaged { key: "state/catalog".to_owned(), reason })
}

fn partition_ids(catalog: &Catalog) -> Vec<PartitionId> {
    catalog.placed_topics().flat_map(|topic| topic.partition_ids()).collect()
}

/// Partitions that have no object. Listing a wide topic spares three listings for each of these.
async fn unused_partitions(
    bucket: &Bucket,
    catalog: &Catalog,
) -> Result<BTreeSet<PartitionId>, Error> {
    let topics = catalog.placed_topics().filter(|topic| topic.partitions.len() > 1);
    let listings =
        Vec::from_iter(topics.map(|it| bucket.find_unused(it.partition_ids().collect())));
    let listings = stream::iter(listings).buffer_unordered(READS_IN_FLIGHT_MAX);
    listings.try_concat().await.map(BTreeSet::from_iter)
}

/// Removes from `catalog` each topic that is left out.
async fn partitions(
    bucket: &Bucket,
    tails: &TailListing,
    unused: &BTreeSet<PartitionId>,
    catalog: &mut Catalog,
    skipped: &mut Skipped,
) -> Result<Vec<BucketHistory>, ReadError> {
    let reads = stream::iter(partition_ids(catalog)).map(|id| async move {
        match unused.contains(&id) {
            true => (id, BucketHistory::new(id, None, tails)),
            false => (id, BucketHistory::read(bucket, id, tails).await),
        }
    });
    let (mut partitions, mut lost) = (Vec::new(), BTreeSet::new());
    for (id, state) in reads.buffered(READS_IN_FLIGHT_MAX).collect::<Vec<_>>().await {
        match state {
            Ok(state) => partitions.push(state),
            Err(error) => {
                let name = catalog.placed_topic(id.topic).map_or("", |topic| &topic.name);
                let is_deleted = catalog.recoverable.by_id(id.topic).is_some();
                let kind = if is_deleted { "deleted topic" } else { "topic" };
                skipped.skip(&format!("{kind} {name:?}"), error)?;
                lost.insert(id.topic);
            }
        }
    }
    // A restored cluster never touches the objects of a topic that it doesn't know, so these can
    // be salvaged.
    catalog.topics =
        Vec::from_iter(catalog.topics.iter().filter(|it| !lost.contains(&it.id)).cloned()).into();
    let recoverable = catalog.recoverable.iter().filter(|it| !lost.contains(&it.topic.id));
    catalog.recoverable = Vec::from_iter(recoverable.cloned()).into();
    partitions.retain(|it| !lost.contains(&it.id.topic));
    Ok(partitions)
}

/// The partitions that have fragments, and have lost their root.
async fn rootless(
    bucket: &Bucket,
    catalog: &Catalog,
    partitions: &[BucketHistory],
    unused: &BTreeSet<PartitionId>,
) -> Result<Vec<(String, i32)>, ReadError> {
    let empty =
        partitions.iter().filter(|it| it.root_generation.is_none() && !unused.contains(&it.id));
    let named = empty.filter_map(|BucketHistory { id, .. }| {
        let topic = catalog.placed_topic(id.topic).filter(|it| it.tiered_ever && it.name != CANARY);
        Some((topic?.name.clone(), *id))
    });
    let checks = Vec::from_iter(named.map(|(name, id)| async move {
        match bucket.require_root_for_fragments(id).await {
            Err(Error::Missing { .. }) => Ok(Some((name, id.index))),
            read => read.map(|_| None),
        }
    }));
    let found: Vec<_> = stream::iter(checks).buffered(READS_IN_FLIGHT_MAX).try_collect().await?;
    Ok(found.into_iter().flatten().collect())
}
