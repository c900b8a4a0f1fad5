//! What the tail objects hold, and which of their sections continue a root.

use std::collections::{BTreeMap, BTreeSet};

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
    /// Each partition's, in order of their base offsets.
    sections: BTreeMap<PartitionId, Vec<StoredSection>>,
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
            let all = self.sections.entry(partition).or_default();
            all.insert(all.partition_point(|it| it.section.base_offset <= base_offset), stored);
        }
    }

    /// Keeps the sections and commands for whose place `keeps` is true.
    pub fn retain(&mut self, keeps: impl Fn(TailName, Extent) -> bool) {
        self.shards.retain(|(object, commands)| keeps(*object, commands.extent));
        self.sections.retain(|_, all| {
            all.retain(|it| keeps(it.object, it.section.extent));
            !all.is_empty()
        });
    }

    pub fn sections_of(&self, partition: PartitionId) -> &[StoredSection] {
        self.sections.get(&partition).map_or(&[], Vec::as_slice)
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
