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

#[cfg(test)]
mod tests {
    use esker_segment::batch::Builder;
    use esker_types::TopicId;

    use super::*;

    fn index() -> (TailIndex, Bytes) {
        let mut batch = Builder::new();
        batch.push(42, None, None, &[]);
        let partition = PartitionId { topic: TopicId(uuid::Uuid::from_bytes([7; 16])), index: 2 };
        let mut section = Section::at(partition, Term(3), Offset(0), false);
        let run = section.push(&batch.finish(), &mut Default::default(), ClusterId::default());
        let mut builder = TailBuilder::default();
        builder.add_commands(1, 4, &[Bytes::from_static(b"x")]);
        builder.add_section(section, vec![run.unwrap()]);
        (builder.index, builder.body.concat().into())
    }

    /// Spelled out from `docs/bucket.md`.
    #[test]
    fn golden_bytes() {
        let (mut index, body) = index();
        assert_eq!(body[..4], *b"\x91\xc4\x01x");
        assert_eq!(index.sections[0].extent.crc, crc32fast::hash(&body[4..]));
        (index.shards[0].extent.crc, index.sections[0].extent.crc) = (5, 6);
        (index.sections[0].extent.size_bytes, index.sections[0].leader_epoch) = (9, 1);
        let golden = [
            &b"\x84\xafcatalog_version\0\xaawritten_ms\0"[..],
            b"\xa6shards\x91\x84\xa5shard\x01\xacbase_version\x04\xa7version\x05",
            b"\xa6extent\x83\xa8position\0\xaasize_bytes\x04\xa3crc\x05",
            b"\xa8sections\x91\x87\xa9partition\x82\xa5topic\xc4\x10",
            &[7; 16],
            b"\xa5index\x02\xa4term\x03\xacleader_epoch\x01\xabbase_offset\0\xabnext_offset\x01",
            b"\xb4largest_timestamp_ms\x2a\xa6extent\x83\xa8position\x04\xaasize_bytes\x09\xa3crc\x06",
        ];
        let stored = INDEX.encode(&index);
        assert_eq!(
            (&stored[..6], INDEX.open(&stored).unwrap().0),
            (&b"ESKT\0\x01"[..], &golden.concat()[..])
        );
        assert_eq!(TailIndex::decode(&stored).unwrap(), index);
    }

    #[test]
    fn an_index_with_an_impossible_range_is_refused() {
        let changes: [fn(&mut TailIndex); 4] = [
            |it| it.sections[0].next_offset = Offset(0),
            |it| it.sections[0].extent.size_bytes = u64::MAX,
            |it| it.sections[0].extent.position = u64::MAX,
            |it| it.shards[0].version = 0,
        ];
        for change in changes {
            let (mut index, _) = index();
            change(&mut index);
            assert!(TailIndex::decode(&INDEX.encode(&index)).is_err(), "{index:?}");
        }
    }
}
