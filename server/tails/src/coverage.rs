//! Asks the leaders how much of a tail object their fragments and documents have.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use esker_archive::{Archive, PublishSource};
use esker_cluster::PeerCall;
use esker_host::rig::planted;
use esker_tiering::TailIndex;
use esker_types::{Offset, PartitionId, RaftGroup, Term};
use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::tails::Tails;

const CALL_TIME_MAX: Duration = Duration::from_secs(5);
const FLUSHING_CALL_TIME_MAX: Duration = Duration::from_secs(120);
const FLUSHES_IN_FLIGHT_MAX: usize = 64;

/// The parts of a tail object that a restore may still need.
#[derive(Clone)]
pub struct Uncovered {
    catalog_version: u64,
    /// Each section's partition, term and end.
    sections: Vec<(PartitionId, Term, Offset)>,
    /// Each shard, and the version after its commands.
    shards: Vec<(u16, u64)>,
}

/// What a leader has published, under its own cluster's generation.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Published {
    Root { term: Term, end: Offset, has_all_committed: bool },
    Document { version: u64 },
}

/// Asks about those of the Raft groups that the node leads.
#[derive(Serialize, Deserialize)]
struct DescribePublished {
    groups: Vec<RaftGroup>,
    flushes_first: bool,
}

impl PeerCall for DescribePublished {
    const NAME: &str = "describe-published";
    type Response = Vec<(RaftGroup, Published)>;
}

pub fn register_calls(tails: &Arc<Tails>) {
    tails.cluster.peers.register(tails, |tails, request: DescribePublished| async move {
        let describing = request.groups.into_iter().map(|group| {
            let describing = describe(&tails, group, request.flushes_first);
            async move { Some((group, describing.await?)) }
        });
        let describing = stream::iter(Vec::from_iter(describing));
        let described = describing.buffer_unordered(FLUSHES_IN_FLIGHT_MAX).collect::<Vec<_>>();
        match request.flushes_first {
            true => tails.hurrying(described).await.into_iter().flatten().collect(),
            false => described.await.into_iter().flatten().collect(),
        }
    });
}

async fn describe(tails: &Tails, group: RaftGroup, flushes_first: bool) -> Option<Published> {
    match group {
        RaftGroup::Catalog => None,
        RaftGroup::Shard(index) => {
            let shard = tails.coordinators.shard(index)?;
            if flushes_first {
                tails.archive.as_ref()?.publish(PublishSource::Shard(&*shard)).await.ok()?;
            }
            Some(Published::Document { version: shard.document_version() })
        }
        RaftGroup::Partition(id) => {
            let partition = tails.partitions.get(id)?;
            let (term, uploader) = (partition.leading()?, partition.state.uploader()?);
            let committed_end = partition.state.bounds().high_watermark;
            if flushes_first {
                uploader.flush(committed_end).await.ok()?;
            }
            let end = match planted("tail-deleted-before-root") {
                true => committed_end,
                false => uploader.status().published_end?,
            };
            Some(Published::Root { term, end, has_all_committed: end >= committed_end })
        }
    }
}

impl Uncovered {
    pub fn of(index: &TailIndex) -> Uncovered {
        let sections = index.sections.iter().map(|it| (it.partition, it.term, it.next_offset));
        Uncovered {
            catalog_version: index.catalog_version,
            sections: sections.collect(),
            shards: index.shards.iter().map(|it| (it.shard, it.version)).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sections.is_empty() && self.shards.is_empty()
    }

    pub fn groups(&self) -> impl Iterator<Item = RaftGroup> {
        let partitions = self.sections.iter().map(|(id, ..)| RaftGroup::Partition(*id));
        partitions.chain(self.shards.iter().map(|(index, _)| RaftGroup::Shard(*index)))
    }
}

/// What is published of some Raft groups.
pub struct Coverage {
    published: BTreeMap<RaftGroup, Published>,
    /// The partitions that are gone or whose uploads are off, in the catalog of `catalog_version`. The
    /// bucket has that catalog.
    unwanted: BTreeSet<PartitionId>,
    catalog_version: u64,
}

impl Coverage {
    /// With `flushes_first`, the leaders first publish all that they have committed.
    pub async fn ask(
        tails: &Tails,
        archive: &Archive,
        groups: BTreeSet<RaftGroup>,
        flushes_first: bool,
    ) -> Coverage {
        let catalog = tails.cluster.catalog();
        let (mut unwanted, mut asked) = (BTreeSet::new(), Vec::new());
        for group in groups {
            let is_tiered = |id: PartitionId| {
                catalog.placed_topic(id.topic).is_some_and(|it| catalog.settings(it).remote_storage)
            };
            match group {
                RaftGroup::Partition(id) if !is_tiered(id) => _ = unwanted.insert(id),
                group => asked.push((group, group)),
            }
        }
        if !unwanted.is_empty() {
            archive.await_catalog().await;
        }
        let request =
            |groups: &[RaftGroup]| DescribePublished { groups: groups.to_vec(), flushes_first };
        let time_limit = if flushes_first { FLUSHING_CALL_TIME_MAX } else { CALL_TIME_MAX };
        let responses = tails.cluster.call_leaders(asked, time_limit, request).await;
        let published = responses.into_iter().flat_map(|(_, it)| it).flatten().collect();
        Coverage { published, unwanted, catalog_version: catalog.version }
    }

    /// Drops from `object` what is covered. Any root or document of this cluster covers an object
    /// that `is_inherited` from an earlier generation.
    pub fn apply(&self, object: &mut Uncovered, is_inherited: bool) {
        let knows_topics = is_inherited || self.catalog_version >= object.catalog_version;
        object.sections.retain(|&(id, section_term, section_end)| {
            let is_covered = match self.published.get(&RaftGroup::Partition(id)) {
                Some(&Published::Root { term, end, has_all_committed }) => {
                    // A later leader has published all of its log, so it has lost the rest.
                    let is_lost = term > section_term && has_all_committed;
                    is_inherited || end >= section_end || is_lost
                }
                _ => knows_topics && self.unwanted.contains(&id),
            };
            !is_covered
        });
        object.shards.retain(|&(index, last_version)| {
            let needed = if is_inherited { 1 } else { last_version };
            let published = self.published.get(&RaftGroup::Shard(index));
            !matches!(published, Some(Published::Document { version }) if *version >= needed)
        });
    }
}
