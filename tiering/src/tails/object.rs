//! The layout of a tail object.
//!
//! | Bytes | Part |
//! |---|---|
//! | the name's `index_bytes` | an `ESKT` envelope around a [`TailIndex`], as MessagePack |
//! | the rest | the body: each shard's commands, and each section's batches |

use std::ops::Range;

use bytes::Bytes;
use esker_segment::batch::{self, BatchError, Batches};
use esker_segment::{AbortedTransaction, OpenTransactions};
use esker_types::envelope::{Format, FormatError, pack};
use esker_types::{ClusterId, CommitId, Offset, PartitionId, Term};
use serde::{Deserialize, Serialize};

use crate::store::DOCUMENT_BYTES_MAX;

pub(super) const INDEX: Format = Format { magic: *b"ESKT", version: 1 };

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TailIndex {
    /// A catalog at this version or later has heard of every partition here.
    pub catalog_version: u64,
    /// Every record here had been appended by this time.
    pub written_ms: i64,
    pub shards: Vec<ShardCommands>,
    pub sections: Vec<Section>,
}

/// Some bytes of the body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// Counted from the start of the body.
    pub position: u64,
    pub size_bytes: u64,
    pub crc: u32,
}

/// The commands that took a shard from `base_version` to `version`, as a MessagePack list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardCommands {
    pub shard: u16,
    pub base_version: u64,
    pub version: u64,
    pub extent: Extent,
}

/// A run of one partition's committed batches, all of one leader epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Section {
    pub partition: PartitionId,
    /// The term of the leader that uploaded it.
    pub term: Term,
    pub leader_epoch: i32,
    /// The first batch starts earlier if the log started in the middle of it.
    pub base_offset: Offset,
    pub next_offset: Offset,
    pub largest_timestamp_ms: i64,
    pub extent: Extent,
    /// Where the oldest transaction that is still open at `next_offset` began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest_open: Option<Offset>,
    /// The aborted transactions whose markers are in the section.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub aborted: Vec<AbortedTransaction>,
    /// The offset of each commit marker that names its transaction.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub commits: Vec<(Offset, CommitId)>,
    /// The topic had `write.caching`, so a power cut may take these records from the cluster.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cached: bool,
}

impl Extent {
    pub(super) fn range(&self) -> Range<u64> {
        self.position..self.position.saturating_add(self.size_bytes)
    }
}

impl Section {
    /// An empty section at `offset`.
    pub fn at(partition: PartitionId, term: Term, offset: Offset, is_cached: bool) -> Section {
        Section {
            partition,
            term,
            leader_epoch: -1,
            base_offset: offset,
            next_offset: offset,
            largest_timestamp_ms: -1,
            extent: Extent::default(),
            oldest_open: None,
            aborted: Vec::new(),
            commits: Vec::new(),
            is_cached,
        }
    }

    /// Adds the batches of `run` up to the first of another leader epoch, and returns their bytes.
    /// `open` follows the transactions that are open at the section's end.
    pub fn push(
        &mut self,
        run: &Bytes,
        open: &mut OpenTransactions,
        cluster: ClusterId,
    ) -> Result<Bytes, BatchError> {
        let mut size_bytes = 0;
        for batch in Batches(run) {
            let (header, bytes) = batch?;
            if self.next_offset > self.base_offset && header.leader_epoch != self.leader_epoch {
                break;
            }
            self.leader_epoch = header.leader_epoch;
            self.next_offset = header.next_offset();
            self.largest_timestamp_ms = self.largest_timestamp_ms.max(header.max_timestamp_ms);
            self.aborted.extend(open.pass_for_abort(&header, bytes));
            let commit = batch::commit_id(&header, bytes, cluster);
            self.commits.extend(commit.map(|id| (header.base_offset, id)));
            size_bytes += bytes.len();
        }
        let mut crc = crc32fast::Hasher::new_with_initial(self.extent.crc);
        crc.update(&run[..size_bytes]);
        self.extent.crc = crc.finalize();
        self.extent.size_bytes += size_bytes as u64;
        self.oldest_open = open.oldest();
        Ok(run.slice(..size_bytes))
    }
}

impl TailIndex {
    pub fn decode(bytes: &[u8]) -> Result<TailIndex, FormatError> {
        let (index, _): (TailIndex, _) = INDEX.decode(bytes)?;
        let of_shards = index.shards.iter().map(|it| (it.extent, it.base_version < it.version));
        let of_sections = index
            .sections
            .iter()
            .map(|it| (it.extent, Offset(0) <= it.base_offset && it.base_offset < it.next_offset));
        let is_sound = of_shards.chain(of_sections).all(|(extent, goes_forward)| {
            goes_forward
                && (1..=DOCUMENT_BYTES_MAX).contains(&extent.size_bytes)
                && extent.position <= u32::MAX.into()
        });
        if !is_sound {
            return Err(FormatError::Content("it lists an impossible range".into()));
        }
        Ok(index)
    }
}

/// Gathers a tail object, and keeps only references to the batches.
#[derive(Default)]
pub struct TailBuilder {
    pub index: TailIndex,
    pub(super) body: Vec<Bytes>,
    body_bytes: u64,
}

impl TailBuilder {
    pub fn body_bytes(&self) -> u64 {
        self.body_bytes
    }

    /// `runs` are what [`Section::push`] has returned.
    pub fn add_section(&mut self, mut section: Section, runs: Vec<Bytes>) {
        section.extent.position = self.body_bytes;
        self.body_bytes += section.extent.size_bytes;
        self.body.extend(runs);
        self.index.sections.push(section);
    }

    pub fn add_commands(&mut self, shard: u16, base_version: u64, commands: &[Bytes]) {
        let bytes = pack(&commands);
        let (size_bytes, crc) = (bytes.len() as u64, crc32fast::hash(&bytes));
        let extent = Extent { position: self.body_bytes, size_bytes, crc };
        self.body_bytes += size_bytes;
        self.body.push(bytes.into());
        let version = base_version + commands.len() as u64;
        self.index.shards.push(ShardCommands { shard, base_version, version, extent });
    }
}
