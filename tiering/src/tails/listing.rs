//! What the tail objects hold, and which of their sections continue a root.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use esker_types::envelope::unpack;
use esker_types::{Offset, PartitionId, TopicId};
use futures::{StreamExt, stream};

use super::object::{Extent, Section, ShardCommands};
use super::requests::READS_IN_FLIGHT_MAX;
use crate::error::Result;
use crate::keys::TailName;
use crate::{Bucket, Error, HighestRoot};

/// A section, and the object that holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredSection {
    pub object: TailName,
    /// See [`TailIndex::written_ms`](super::TailIndex::written_ms).
    pub written_ms: i64,
    pub section: Section,
}

impl StoredSection {
    pub fn place(&self) -> (TailName, Extent) {
        (self.object, self.section.extent)
    }
}

/// The indexes of the tail objects, as of one listing.
#[derive(Clone, Default)]
pub struct TailListing {
    /// If set, the sections of all other topics are left out.
    only_topic: Option<TopicId>,
    objects: BTreeSet<TailName>,
    /// Each partition's, in order of their base offsets. A clone shares those that do not change.
    sections: BTreeMap<PartitionId, Arc<Vec<StoredSection>>>,
    shards: Vec<(TailName, ShardCommands)>,
}

impl TailListing {
    pub fn of_topic(topic: TopicId) -> TailListing {
        TailListing { only_topic: Some(topic), ..TailListing::default() }
    }

    /// Lists the objects again, and reads the indexes of those that are new. Returns an error for each
    /// new one that is damaged, and is left out.
    pub async fn refresh(&mut self, bucket: &Bucket) -> Result<Vec<Error>> {
        let listed = bucket.list_tails().await?;
        let new = Vec::from_iter(listed.difference(&self.objects).copied());
        let read = |name| async move { (name, bucket.read_tail_index(name).await) };
        let mut reads = stream::iter(new).map(read).buffer_unordered(READS_IN_FLIGHT_MAX);
        let mut damage = Vec::new();
        while let Some((object, index)) = reads.next().await {
            let index = match index {
                Err(error) if error.is_loss() => {
                    damage.push(error);
                    None
                }
                index => index?,
            };
            self.objects.insert(object);
            let Some(index) = index else { continue };
            self.shards.extend(index.shards.into_iter().map(|commands| (object, commands)));
            for section in index.sections {
                self.insert(StoredSection { object, written_ms: index.written_ms, section });
            }
        }
        if !self.objects.is_subset(&listed) {
            self.retain(|object, _| listed.contains(&object));
            self.objects = listed;
        }
        Ok(damage)
    }

    fn insert(&mut self, stored: StoredSection) {
        let Section { partition, base_offset, .. } = stored.section;
        if self.only_topic.is_none_or(|topic| topic == partition.topic) {
            let all = Arc::make_mut(self.sections.entry(partition).or_default());
            all.insert(all.partition_point(|it| it.section.base_offset <= base_offset), stored);
        }
    }

    /// Keeps the sections and commands for whose place `keeps` is true.
    pub fn retain(&mut self, keeps: impl Fn(TailName, Extent) -> bool) {
        self.shards.retain(|(object, commands)| keeps(*object, commands.extent));
        self.sections.retain(|_, all| {
            let is_kept = |it: &StoredSection| keeps(it.object, it.section.extent);
            if !all.iter().all(is_kept) {
                Arc::make_mut(all).retain(is_kept);
            }
            !all.is_empty()
        });
    }

    pub fn sections_of(&self, partition: PartitionId) -> &[StoredSection] {
        self.sections.get(&partition).map_or(&[], |all| all.as_slice())
    }

    /// The sections that continue a partition's root without a gap, in order. Each may begin before
    /// the one before it ends. `root` must have been read after the listing.
    ///
    /// Leaders upload only committed records, so two sections agree wherever they overlap, unless the
    /// partition has lost records and used their offsets again. The later leader's section then
    /// counts, and no section counts whose leader was deposed before the last epoch so far began.
    pub fn chain(&self, partition: PartitionId, root: Option<&HighestRoot>) -> Vec<StoredSection> {
        let all = self.sections_of(partition);
        let latest_generation = || all.iter().map(|it| it.object.generation).max();
        let generation = root.map(|it| it.generation).or_else(latest_generation);
        let mut end = root.map_or(Offset(0), |it| it.published.root.end_offset());
        let mut epoch = root.filter(|_| !all.is_empty()).map_or(-1, |it| it.published.last_epoch());
        let mut later = all.iter().filter(|it| Some(it.object.generation) == generation).peekable();
        let (mut candidates, mut chain) = (Vec::<&StoredSection>::new(), Vec::new());
        loop {
            while let Some(begun) = later.next_if(|it| it.section.base_offset <= end) {
                candidates.push(begun);
            }
            candidates.retain(|it| {
                it.section.next_offset > end && it.section.term.0 >= epoch.max(0) as u64
            });
            let best = candidates.iter().max_by_key(|it| (it.section.term, it.section.next_offset));
            let Some(&best) = best else { return chain };
            (end, epoch) = (best.section.next_offset, best.section.leader_epoch);
            chain.push(best.clone());
        }
    }

    /// The runs of commands that continue a shard's document without a gap, in order. `document` is
    /// its generation and version, and must have been read after the listing.
    pub fn shard_chain(
        &self,
        shard: u16,
        document: Option<(u32, u64)>,
    ) -> Vec<(TailName, ShardCommands)> {
        // A restored cluster publishes a document before any command.
        let (generation, mut version) = document.unwrap_or((1, 0));
        let mut runs = self.shards.clone();
        runs.retain(|(object, it)| it.shard == shard && object.generation == generation);
        runs.sort_by_key(|(_, it)| it.base_version);
        runs.retain(|(_, it)| {
            let continues = (it.base_version..it.version).contains(&version);
            if continues {
                version = it.version;
            }
            continues
        });
        runs
    }
}

impl ShardCommands {
    /// Decodes the extent's bytes, and returns the commands that follow `version`.
    pub fn after(&self, version: u64, bytes: &[u8]) -> Option<Vec<Bytes>> {
        let commands: Vec<Bytes> = unpack(bytes).ok()?;
        let is_whole = commands.len() as u64 == self.version - self.base_version;
        let known = usize::try_from(version.checked_sub(self.base_version)?).ok()?;
        is_whole.then(|| commands.into_iter().skip(known).collect())
    }
}

#[cfg(test)]
mod tests {
    use esker_types::{NodeId, Term};

    use super::*;
    use crate::PublishedRoot;

    const PARTITION: PartitionId = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };

    fn object(generation: u32) -> TailName {
        TailName { generation, node: NodeId(1), id: 0, index_bytes: 0 }
    }

    /// Each section is a generation, a term that is also its epoch, and its offsets.
    fn chain(root_generation: Option<u32>, sections: &[(u32, u64, i64, i64)]) -> Vec<(i64, i64)> {
        let mut listing = TailListing::default();
        for &(generation, term, base, next) in sections {
            let empty = Section::at(PARTITION, Term(term), Offset(base), false);
            let section = Section { next_offset: Offset(next), leader_epoch: term as i32, ..empty };
            listing.insert(StoredSection { object: object(generation), written_ms: 0, section });
        }
        let root = root_generation
            .map(|generation| HighestRoot { generation, published: PublishedRoot::default() });
        let chain = listing.chain(PARTITION, root.as_ref());
        chain.iter().map(|it| (it.section.base_offset.0, it.section.next_offset.0)).collect()
    }

    #[test]
    fn a_chain_passes_overlaps_and_ends_at_a_gap() {
        let sections = [(1, 1, 9, 12), (1, 1, 3, 8), (1, 1, 0, 5), (1, 1, 0, 2)];
        assert_eq!(chain(None, &sections), [(0, 5), (3, 8)]);
    }

    #[test]
    fn a_deposed_leaders_section_does_not_continue_a_later_leaders() {
        assert_eq!(chain(None, &[(1, 1, 0, 5), (1, 1, 5, 9), (1, 2, 5, 7)]), [(0, 5), (5, 7)]);
    }

    #[test]
    fn only_the_roots_own_generation_continues_it() {
        let sections = [(1, 1, 0, 5), (2, 1, 0, 3)];
        assert_eq!(chain(Some(1), &sections), [(0, 5)]);
        assert_eq!(chain(Some(2), &sections), [(0, 3)]);
        assert_eq!(chain(Some(3), &sections), []);
    }

    #[test]
    fn a_shards_commands_continue_its_document_up_to_a_gap() {
        let run = |(base_version, version)| {
            (
                object(1),
                ShardCommands { shard: 3, base_version, version, extent: Extent::default() },
            )
        };
        let shards = [(9, 12), (0, 2), (2, 6), (5, 8)].map(run).into();
        let listing = TailListing { shards, ..TailListing::default() };
        assert_eq!(listing.shard_chain(3, Some((1, 4))), [(2, 6), (5, 8)].map(run));
        assert_eq!(listing.shard_chain(3, Some((2, 4))), []);
        assert_eq!(listing.shard_chain(4, None), []);
    }
}
