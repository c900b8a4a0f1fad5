//! The top of the tree. It always holds that:
//!
//! - entries tile the offsets from the first one's base to `end_offset`;
//! - `start_offset` lies in the first entry, or equals `end_offset` if there is none;
//! - version, start and end never go back.

use std::ops::Range;
use std::sync::Arc;

use esker_segment::Offset;
use serde::{Deserialize, Serialize};

use crate::{Entry, Walk, entry};

/// How many entries fold into a group.
pub const FAN_OUT: usize = 1024;

/// One version of a partition's manifest. Clones share their entries.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Root {
    pub(crate) version: u64,
    pub(crate) start_offset: Offset,
    pub(crate) end_offset: Offset,
    pub(crate) entries: Arc<[Entry]>,
}

impl Root {
    /// How many edits made it.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The log start as of the last trim. It may lie in the middle of a fragment or a batch.
    pub fn start_offset(&self) -> Offset {
        self.start_offset
    }

    /// The first offset that is not in the bucket. All before it is uploaded or below the log start.
    pub fn end_offset(&self) -> Offset {
        self.end_offset
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Of all the batches in the bucket.
    pub fn size_bytes(&self) -> u64 {
        entry::size_bytes(&self.entries)
    }

    /// An upper bound: records of the first fragment that lie below the log start count too.
    pub fn largest_timestamp_ms(&self) -> Option<i64> {
        self.entries.iter().map(|entry| entry.largest_timestamp_ms).max()
    }

    /// Whether the invariants hold. Edits keep them; a root from a bucket has to be asked.
    pub fn is_sound(&self) -> bool {
        match self.entries.first() {
            None => self.start_offset == self.end_offset,
            Some(first) => {
                entry::tiled(&self.entries) == Some((first.base_offset(), self.end_offset))
                    && (first.base_offset()..first.next_offset).contains(&self.start_offset)
            }
        }
    }

    /// Visits the entries that end after `from`, oldest first.
    pub fn walk(&self, from: Offset) -> Walk {
        self.walk_by_time(from, i64::MIN)
    }

    /// The same, but only those that may hold a record stamped `timestamp_ms` or later. The record
    /// that put the first fragment among them may lie below `floor`: then go on to the next.
    pub fn walk_by_time(&self, floor: Offset, timestamp_ms: i64) -> Walk {
        Walk::new(self.entries.clone(), floor, timestamp_ms)
    }

    /// The entries that are due to fold into a group, if any.
    ///
    /// A margin stays unfolded at the end of each level, where fragments are merged, and at the
    /// front of the root, or else retention would open each group as soon as it was made.
    pub fn foldable(&self, fan_out: usize) -> Option<Range<usize>> {
        let margin = fan_out.div_ceil(8);
        let mut start = 0;
        for run in self.entries.chunk_by(|left, right| left.name.level == right.name.level) {
            let kept = if start == 0 { margin } else { 0 };
            if run.len() >= kept + fan_out + margin {
                return Some(start + kept..start + kept + fan_out);
            }
            start += run.len();
        }
        None
    }
}
