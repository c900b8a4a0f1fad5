//! Reads all that a restore needs from the bucket. It writes nothing, and reads no fragment.

use std::collections::{BTreeMap, BTreeSet};

use esker_archive::{read_catalog, read_document, read_public_catalog};
use esker_cluster::NodeError;
use esker_coordinator::CoordinatorState;
use esker_metadata::catalog::{Catalog, SHARDS};
use esker_metadata::topic_name::CANARY;
use esker_partition::{PartitionSnapshot, read_published_snapshot};
use esker_tiering::{Bucket, Document};
use esker_types::NodeOption::SkipDamaged;
use esker_types::{PartitionId, RaftGroup};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};

use crate::restore::report::{Recovered, Restored};
use crate::restore::state::RestoreState;

const READS_IN_FLIGHT_MAX: usize = 64;

/// Why the bucket could not be read.
pub enum ReadError {
    Store(esker_tiering::Error),
    /// An object is lost, and the operator has not agreed to go on without it.
    Loss(NodeError),
}

impl From<esker_tiering::Error> for ReadError {
    fn from(error: esker_tiering::Error) -> ReadError {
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
    fn skip(&mut self, what: &str, error: esker_tiering::Error) -> Result<(), ReadError> {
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

/// The state that the bucket's owner would start from, and its description for the operator.
pub async fn read(
    bucket: &Bucket,
    skip_damaged: bool,
) -> Result<(RestoreState, Restored), ReadError> {
    let mut skipped = Skipped { is_allowed: skip_damaged, descriptions: Vec::new() };
    let mut catalog = catalog(bucket, &mut skipped).await?;
    let partitions = partitions(bucket, &mut catalog, &mut skipped).await?;

    let ends: BTreeMap<_, _> =
        partitions.iter().map(|(id, state)| (*id, state.root.end_offset())).collect();
    let (mut shards, mut rewound_groups) = (Vec::new(), Vec::new());
    let reads =
        (0..SHARDS).map(|index| read_document::<CoordinatorState>(bucket, RaftGroup::Shard(index)));
    for (index, read) in (0..SHARDS).zip(join_all(reads).await) {
        let mut state = match read {
            Ok(read) => read.map(|it| it.0).unwrap_or_default(),
            Err(error) => {
                skipped.skip(&format!("the offsets in {}", RaftGroup::Shard(index)), error)?;
                CoordinatorState::default()
            }
        };
        rewound_groups.extend(state.rewind(|id| ends.get(&id).copied()));
        shards.push(state);
    }
    let recovered = partitions.iter().filter_map(|(id, state)| {
        let topic = catalog.topics.by_id(id.topic).filter(|it| it.name != CANARY)?.name.clone();
        Some(Recovered {
            topic,
            partition: id.index,
            start: state.log_start,
            end: state.root.end_offset(),
        })
    });
    let restored = Restored {
        partitions: recovered.collect(),
        rewound_groups,
        skipped: skipped.descriptions,
        rootless: rootless(bucket, &catalog, &partitions).await?,
        sign_of_life: None,
    };
    Ok((RestoreState { owner: bucket.owner, catalog, shards, partitions }, restored))
}

async fn catalog(bucket: &Bucket, skipped: &mut Skipped) -> Result<Catalog, ReadError> {
    // A catalog is published before the first upload, so this has to be asked first.
    let has_uploads = bucket.store.has_topics(bucket.owner.cluster).await?;
    let published = match read_catalog(bucket).await {
        Err(error) if error.is_loss() => {
            let public = read_public_catalog(bucket).await?.ok_or_else(|| error.clone())?;
            skipped.skip("the users and the webhooks", error)?;
            Some(public)
        }
        read => read?,
    };
    match published {
        Some(published) => Ok(published.catalog),
        None if has_uploads => Err(ReadError::Loss(NodeError(format!(
            "{}, and only it names the topics: put a copy back, or start the old cluster, which \
             publishes it again",
            bucket.missing_state(Document::Public("catalog"))
        )))),
        None => Ok(Catalog::default()),
    }
}

/// Removes from `catalog` each topic that is left out.
async fn partitions(
    bucket: &Bucket,
    catalog: &mut Catalog,
    skipped: &mut Skipped,
) -> Result<Vec<(PartitionId, PartitionSnapshot)>, ReadError> {
    let ids = catalog.placements().filter_map(|(group, _)| match group {
        RaftGroup::Partition(id) => Some(id),
        _ => None,
    });
    let reads = stream::iter(ids.collect::<Vec<_>>())
        .map(async |id| (id, read_published_snapshot(bucket, id).await));
    let (mut partitions, mut lost) = (Vec::new(), BTreeSet::new());
    for (id, state) in reads.buffered(READS_IN_FLIGHT_MAX).collect::<Vec<_>>().await {
        match state {
            Ok(state) => partitions.push((id, state)),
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
    partitions.retain(|(id, _)| !lost.contains(&id.topic));
    Ok(partitions)
}

/// The partitions that have fragments, and have lost their root.
async fn rootless(
    bucket: &Bucket,
    catalog: &Catalog,
    partitions: &[(PartitionId, PartitionSnapshot)],
) -> Result<Vec<(String, i32)>, ReadError> {
    let empty = partitions.iter().filter(|(_, state)| state.root.version() == 0);
    let named = empty.filter_map(|(id, _)| {
        let topic = catalog.placed_topic(id.topic).filter(|it| it.tiered_ever && it.name != CANARY);
        Some((topic?.name.clone(), *id))
    });
    let checks = Vec::from_iter(named.map(|(name, id)| async move {
        match bucket.require_root(id).await {
            Err(esker_tiering::Error::Missing { .. }) => Ok(Some((name, id.index))),
            read => read.map(|_| None),
        }
    }));
    let found: Vec<_> = stream::iter(checks).buffered(READS_IN_FLIGHT_MAX).try_collect().await?;
    Ok(found.into_iter().flatten().collect())
}
