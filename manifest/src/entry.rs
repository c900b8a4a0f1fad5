//! One fragment or index node, as its parent lists it. Stored as 73 big-endian bytes:
//!
//! | Byte | Field | | Byte | Field |
//! |---|---|---|---|---|
//! | 0 | level | | 37 | bytes of batches |
//! | 1 | base offset | | 45 | bytes of the index |
//! | 9 | generation | | 49 | largest timestamp |
//! | 13 | term | | 57 | retention timestamp |
//! | 21 | id | | 65 | oldest open transaction, or -1 |
//! | 29 | next offset | | | |

use bytes::{Buf, BufMut, Bytes};
use esker_types::{Offset, Term};
use serde::{Deserialize, Serialize};

pub(crate) const ENTRY_BYTES: usize = 73;

/// What names an object within its partition. No name is ever used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    /// 0 for a fragment. An index node is one level above its children.
    pub level: u8,
    /// Where the previous entry ends. The first batch starts later if offsets have a gap there, and
    /// earlier if the log started in the middle of it.
    pub base_offset: Offset,
    /// The generation of the bucket's owner.
    pub generation: u32,
    /// The term of the leader that uploaded the object.
    pub term: Term,
    pub id: u64,
}

/// A fragment or an index node, with all that a seek or retention needs to pass over it unread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Bytes", try_from = "Bytes")]
pub struct Entry {
    pub name: ObjectName,
    pub next_offset: Offset,
    /// The size of the batches in the fragment, or under the index node.
    pub size_bytes: u64,
    /// The size of a fragment's footer, or of a whole index node.
    pub index_bytes: u32,
    pub largest_timestamp_ms: i64,
    /// The time from which compaction and merging count its age. That is the largest timestamp, but
    /// at most an hour after the upload. If no record has a timestamp, it is the time of the upload.
    pub retention_timestamp_ms: i64,
    /// Where the oldest transaction that is still open at `next_offset` began.
    pub oldest_open_transaction: Option<Offset>,
}

impl Entry {
    pub fn base_offset(&self) -> Offset {
        self.name.base_offset
    }

    pub fn is_index_node(&self) -> bool {
        self.name.level > 0
    }

    /// Limits the time that the entry's age counts from. A timestamp far in the future must not hold
    /// compaction up until then.
    pub fn uploaded_at(self, now_ms: i64) -> Entry {
        let latest_ms = now_ms.saturating_add(crate::FUTURE_MS_MAX);
        Entry { retention_timestamp_ms: self.retention_timestamp_ms.min(latest_ms), ..self }
    }

    pub(crate) fn encode(&self) -> [u8; ENTRY_BYTES] {
        let mut bytes = [0; ENTRY_BYTES];
        let mut out = &mut bytes[..];
        out.put_u8(self.name.level);
        out.put_i64(self.name.base_offset.0);
        out.put_u32(self.name.generation);
        out.put_u64(self.name.term.0);
        out.put_u64(self.name.id);
        out.put_i64(self.next_offset.0);
        out.put_u64(self.size_bytes);
        out.put_u32(self.index_bytes);
        out.put_i64(self.largest_timestamp_ms);
        out.put_i64(self.retention_timestamp_ms);
        out.put_i64(self.oldest_open_transaction.map_or(-1, |offset| offset.0));
        bytes
    }

    pub(crate) fn decode(bytes: &[u8; ENTRY_BYTES]) -> Entry {
        let mut fields = &bytes[..];
        Entry {
            name: ObjectName {
                level: fields.get_u8(),
                base_offset: Offset(fields.get_i64()),
                generation: fields.get_u32(),
                term: Term(fields.get_u64()),
                id: fields.get_u64(),
            },
            next_offset: Offset(fields.get_i64()),
            size_bytes: fields.get_u64(),
            index_bytes: fields.get_u32(),
            largest_timestamp_ms: fields.get_i64(),
            retention_timestamp_ms: fields.get_i64(),
            oldest_open_transaction: Some(Offset(fields.get_i64())).filter(|first| first.0 >= 0),
        }
    }
}

impl From<Entry> for Bytes {
    fn from(entry: Entry) -> Bytes {
        Bytes::copy_from_slice(&entry.encode())
    }
}

impl TryFrom<Bytes> for Entry {
    type Error = std::array::TryFromSliceError;

    fn try_from(bytes: Bytes) -> Result<Entry, Self::Error> {
        Ok(Entry::decode(bytes[..].try_into()?))
    }
}

/// The offsets that `entries` cover, if there are some and each starts where the last ended.
pub(crate) fn tiled(entries: &[Entry]) -> Option<(Offset, Offset)> {
    let base_offset = entries.first()?.base_offset();
    let next_offset = entries.iter().try_fold(base_offset, |end, entry| {
        (entry.base_offset() == end && entry.next_offset > end).then_some(entry.next_offset)
    })?;
    Some((base_offset, next_offset))
}

pub(crate) fn size_bytes(entries: &[Entry]) -> u64 {
    entries.iter().fold(0, |sum, entry| sum.saturating_add(entry.size_bytes))
}
