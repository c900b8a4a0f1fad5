//! A fragment: an immutable object of committed batches.
//!
//! | Bytes | Part |
//! |---|---|
//! | 58 | header: an `ESKF` envelope around cluster id, topic id, partition and base offset |
//! | the entry's `size_bytes` | batches, end to end, as they lay in the log |
//! | the entry's `index_bytes` - 4 | footer: an `ESKI` envelope around [`Footer`], as MessagePack |
//! | 4 | the entry's `index_bytes`, for a reader that has no manifest |
//!
//! The batches are divided into blocks, which are the unit of indexing, checking, reading and
//! caching. The same batches always make the same bytes.

use std::ops::Range;

use bytes::{Buf, Bytes};
use esker_manifest::{Entry, ObjectName};
use esker_segment::batch::{BatchError, Batches};
use esker_segment::{AbortedTransaction, OpenTransactions};
use esker_types::envelope::{Format, FormatError};
use esker_types::{ClusterId, Offset, PartitionId, TopicId};
use object_store::PutPayload;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::keys::PartitionKeys;

const HEADER: Format = Format { magic: *b"ESKF", version: 1 };
const FOOTER: Format = Format { magic: *b"ESKI", version: 1 };
pub const HEADER_BYTES: u64 = 58;
/// A block is larger only if it is a single batch.
pub const BLOCK_BYTES: u64 = 1 << 20;

/// What a fragment records of transactions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Transactions {
    /// The aborted transactions whose markers are in the fragment.
    pub aborted: Vec<AbortedTransaction>,
    /// Where the oldest transaction that is still open at the fragment's end began.
    pub oldest_open: Option<Offset>,
}

/// A run of whole batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    /// The block's first byte, counted from the start of the object.
    pub position: u64,
    pub size_bytes: u64,
    pub next_offset: Offset,
    pub largest_timestamp_ms: i64,
    /// The checksum of the whole block. Kafka's own CRC does not cover offsets and epochs.
    pub crc: u32,
}

impl Block {
    pub fn range(&self) -> Range<u64> {
        self.position..self.position + self.size_bytes
    }

    pub fn check(&self, bytes: &[u8]) -> Result<(), String> {
        if crc32fast::hash(bytes) != self.crc {
            return Err(format!("the block at byte {} has a wrong checksum", self.position));
        }
        Ok(())
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Footer {
    /// The checksum of the header's body. It ties the footer, and so every block, to one base
    /// offset in one partition.
    pub identity_crc: u32,
    pub blocks: Vec<Block>,
    pub aborted: Vec<AbortedTransaction>,
}

impl Footer {
    /// Where the footer lies in the object that `entry` names.
    pub fn range(entry: &Entry) -> Range<u64> {
        let start = HEADER_BYTES.saturating_add(entry.size_bytes);
        start..start.saturating_add(entry.index_bytes.into())
    }

    /// Decodes the bytes of [`Footer::range`], and checks that they index what `entry` describes.
    pub fn decode(keys: PartitionKeys, entry: &Entry, bytes: &[u8]) -> Result<Footer, FormatError> {
        let (footer, trailer): (Footer, _) = FOOTER.decode(bytes)?;
        let end = footer.blocks.iter().try_fold(
            (HEADER_BYTES, entry.base_offset()),
            |(position, offset), block| {
                let follows = block.position == position && block.next_offset > offset;
                Some((position.checked_add(block.size_bytes)?, block.next_offset))
                    .filter(|_| follows)
            },
        );
        // Compaction may leave no batch at the end of a fragment's offsets.
        let fits = end.is_some_and(|(position, offset)| {
            position == Footer::range(entry).start && offset <= entry.next_offset
        });
        if !fits
            || trailer != entry.index_bytes.to_be_bytes()
            || footer.identity_crc != crc32fast::hash(&identity(keys, entry.base_offset()))
        {
            return Err(FormatError::Content("it is not the fragment that is listed".into()));
        }
        Ok(footer)
    }

    /// Locates and decodes the footer at the end of `bytes`, using only the trailing length.
    pub fn find(bytes: &[u8]) -> Result<(usize, Footer), FormatError> {
        let trailer = bytes.last_chunk().ok_or(FormatError::Short)?;
        let index_bytes = u32::from_be_bytes(*trailer) as usize;
        let position = bytes.len().checked_sub(index_bytes).ok_or(FormatError::Short)?;
        Ok((position, FOOTER.decode::<Footer>(&bytes[position..])?.0))
    }

    /// Describes each way in which `object` does not match this footer.
    fn faults(&self, object: &[u8], identity_crc: u32) -> Vec<String> {
        let mut faults = Vec::new();
        if self.identity_crc != identity_crc {
            faults.push("its footer is that of another fragment".to_owned());
        }
        for block in &self.blocks {
            let rest = object.get(block.position as usize..);
            let bytes = rest.and_then(|rest| rest.get(..block.size_bytes as usize));
            if let Err(fault) = block.check(bytes.unwrap_or_default()) {
                faults.push(fault);
            }
        }
        faults
    }

    /// The blocks that end after `offset`.
    pub fn blocks_from(&self, offset: Offset) -> &[Block] {
        &self.blocks[self.blocks.partition_point(|block| block.next_offset <= offset)..]
    }
}

fn identity(keys: PartitionKeys, base_offset: Offset) -> Vec<u8> {
    let PartitionKeys { cluster, partition } = keys;
    let (index, base_offset) = (partition.index.to_be_bytes(), base_offset.0.to_be_bytes());
    [&cluster.0.as_bytes()[..], partition.topic.0.as_bytes(), &index, &base_offset].concat()
}

/// What can be read from a fragment object alone, without a manifest entry to check it against.
pub struct InspectedFragment {
    pub cluster: ClusterId,
    pub partition: PartitionId,
    pub base_offset: Offset,
    /// The byte range of the batches. If the footer is unreadable, the range runs to the end of the
    /// object.
    pub batches: Range<usize>,
    pub aborted: Vec<AbortedTransaction>,
    pub faults: Vec<String>,
}

impl InspectedFragment {
    pub fn of(object: &[u8]) -> Result<InspectedFragment, FormatError> {
        let (mut identity, rest) = HEADER.open(object)?;
        let start = object.len() - rest.len();
        if start as u64 != HEADER_BYTES {
            return Err(FormatError::Short);
        }
        let identity_crc = crc32fast::hash(identity);
        let cluster = ClusterId(Uuid::from_u128(identity.get_u128()));
        let topic = TopicId(Uuid::from_u128(identity.get_u128()));
        let partition = PartitionId { topic, index: identity.get_i32() };
        let base_offset = Offset(identity.get_i64());

        let (end, aborted, faults) = match Footer::find(rest) {
            Ok((position, footer)) => {
                let faults = footer.faults(object, identity_crc);
                (start + position, footer.aborted, faults)
            }
            Err(error) => {
                (object.len(), Vec::new(), vec![format!("its footer can't be read, as {error}")])
            }
        };
        Ok(InspectedFragment {
            cluster,
            partition,
            base_offset,
            batches: start..end,
            aborted,
            faults,
        })
    }
}

/// Checks that the header of `object` names this cluster, partition and base offset.
pub fn check_header(
    keys: PartitionKeys,
    base_offset: Offset,
    object: &[u8],
) -> Result<(), FormatError> {
    if HEADER.open(object)?.0 != identity(keys, base_offset) {
        return Err(FormatError::Content("its header is that of another fragment".into()));
    }
    Ok(())
}

pub fn header(keys: PartitionKeys, base_offset: Offset) -> Vec<u8> {
    let mut header = Vec::new();
    HEADER.wrap(&[&identity(keys, base_offset)], &mut header);
    header
}

/// Why batches cannot join a fragment.
#[derive(Debug, thiserror::Error)]
pub enum BuildError {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("the batch at offset {0} is out of order")]
    Order(Offset),
}

/// Indexes batches where they lie, and keeps only references to them.
pub struct Builder {
    keys: PartitionKeys,
    base_offset: Offset,
    runs: Vec<Bytes>,
    blocks: Vec<Block>,
    /// The transactions that are open after the batches added so far. For this to be right, the
    /// caller first sets it to those that are open at the base offset.
    pub open: OpenTransactions,
}

impl Builder {
    pub fn new(keys: PartitionKeys, base_offset: Offset) -> Builder {
        Builder {
            keys,
            base_offset,
            runs: Vec::new(),
            blocks: Vec::new(),
            open: Default::default(),
        }
    }

    pub fn next_offset(&self) -> Offset {
        self.blocks.last().map_or(self.base_offset, |block| block.next_offset)
    }

    pub fn size_bytes(&self) -> u64 {
        self.blocks.last().map_or(0, |block| block.range().end - HEADER_BYTES)
    }

    /// Adds the batches of `run` that start before `until`. After an error, drop the builder.
    pub fn push(&mut self, run: Bytes, until: Offset) -> Result<(), BuildError> {
        let before_bytes = self.size_bytes();
        for batch in Batches(&run) {
            let (header, bytes) = batch?;
            if header.base_offset >= until {
                break;
            }
            let overlaps = !self.blocks.is_empty() && header.base_offset < self.next_offset();
            if overlaps || header.next_offset() <= self.next_offset() {
                return Err(BuildError::Order(header.base_offset));
            }
            self.open.pass(&header);
            let size_bytes = bytes.len() as u64;
            let position = HEADER_BYTES + self.size_bytes();
            let open = self.blocks.pop_if(|block| block.size_bytes + size_bytes <= BLOCK_BYTES);
            let mut crc = crc32fast::Hasher::new_with_initial(open.map_or(0, |block| block.crc));
            crc.update(bytes);
            let earlier_ms = open.map_or(i64::MIN, |block| block.largest_timestamp_ms);
            self.blocks.push(Block {
                position: open.map_or(position, |block| block.position),
                size_bytes: open.map_or(0, |block| block.size_bytes) + size_bytes,
                next_offset: header.next_offset(),
                largest_timestamp_ms: earlier_ms.max(header.max_timestamp_ms),
                crc: crc.finalize(),
            });
        }
        self.runs.push(run.slice(..(self.size_bytes() - before_bytes) as usize));
        Ok(())
    }

    /// The fragment's entry and bytes. The level and base offset in `name` are replaced.
    pub fn finish(
        self,
        name: ObjectName,
        transactions: Transactions,
        now_ms: i64,
    ) -> (Entry, PutPayload) {
        let (next_offset, size_bytes) = (self.next_offset(), self.size_bytes());
        let Builder { keys, base_offset, runs, blocks, .. } = self;
        let largest_ms = blocks.iter().map(|block| block.largest_timestamp_ms).max().unwrap_or(-1);
        let identity_crc = crc32fast::hash(&identity(keys, base_offset));
        let mut footer =
            FOOTER.encode(&Footer { identity_crc, blocks, aborted: transactions.aborted });
        let index_bytes = footer.len() as u32 + 4;
        footer.extend(index_bytes.to_be_bytes());
        let entry = Entry {
            name: ObjectName { level: 0, base_offset, ..name },
            next_offset,
            size_bytes,
            index_bytes,
            largest_timestamp_ms: largest_ms,
            retention_timestamp_ms: if largest_ms < 0 { now_ms } else { largest_ms },
            oldest_open_transaction: transactions.oldest_open,
        };
        let header = Bytes::from(header(keys, base_offset));
        let parts = [header].into_iter().chain(runs).chain([footer.into()]);
        (entry, parts.filter(|part| !part.is_empty()).collect())
    }
}
