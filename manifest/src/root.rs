//! The top of the tree. It always holds that:
//!
//! - entries tile the offsets from the first one's base to `end_offset`;
//! - `start_offset` lies in the first entry, or equals `end_offset` if there is none;
//! - version and end never go back, and the start goes back only over records that are recoverable.
//!
//! A root also names the objects that [undo](crate::undo) needs. Readers never look at those.

use std::ops::Range;
use std::sync::Arc;

use esker_types::Offset;
use serde::{Deserialize, Serialize};

use crate::{Entry, Walk, entry};

/// How many entries fold into an index node.
pub const FAN_OUT: usize = 1024;

/// One version of a partition's manifest. Clones share their entries.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Root {
    pub(crate) version: u64,
    pub(crate) start_offset: Offset,
    pub(crate) end_offset: Offset,
    pub(crate) entries: Arc<[Entry]>,
    /// How far back the start can be moved, if at all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) recoverable_start: Option<Offset>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub(crate) trimmed: Arc<[Entry]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub(crate) originals: Arc<[Entry]>,
}

impl Root {
    /// The number of edits that made this root.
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

    /// The size of all the batches in the bucket.
    pub fn size_bytes(&self) -> u64 {
        entry::size_bytes(&self.entries)
    }

    /// An upper bound: records of the first fragment that lie below the log start count too.
    pub fn largest_timestamp_ms(&self) -> Option<i64> {
        self.entries.iter().map(|entry| entry.largest_timestamp_ms).max()
    }

    /// Whether the invariants hold. Edits preserve them, but a root read from a bucket must be
    /// checked.
    pub fn is_sound(&self) -> bool {
        tile(&self.entries, self.start_offset, self.end_offset) && self.has_sound_undo()
    }

    /// The root with further entries at its end, for a reader that also has records which no edit has
    /// added yet. It keeps its version. `None` if the entries do not continue it.
    pub fn continued_by(&self, further: &[Entry]) -> Option<Root> {
        let entries = [&self.entries, further].concat().into();
        let end_offset = further.last().map_or(self.end_offset, |last| last.next_offset);
        Some(Root { entries, end_offset, ..self.clone() }).filter(Root::is_sound)
    }

    /// Visits the entries that end after `from`, oldest first.
    pub fn walk(&self, from: Offset) -> Walk {
        self.walk_by_time(from, i64::MIN)
    }

    /// Like [`Root::walk`], but visits only the entries that may hold a record stamped
    /// `timestamp_ms` or later. The first fragment's matching record may lie below `floor`, in
    /// which case the caller goes on to the next fragment.
    pub fn walk_by_time(&self, floor: Offset, timestamp_ms: i64) -> Walk {
        Walk::new(self.entries.clone(), floor, timestamp_ms)
    }

    /// The entries that are due to fold into an index node, if any.
    pub fn foldable(&self, fan_out: usize) -> Option<Range<usize>> {
        foldable(&self.entries, fan_out)
    }
}

/// Whether `entries` cover the offsets up to `end`, and the first of them holds `start`.
pub(crate) fn tile(entries: &[Entry], start: Offset, end: Offset) -> bool {
    match entries.first() {
        None => start == end,
        Some(first) => {
            entry::tiled(entries) == Some((first.base_offset(), end))
                && (first.base_offset()..first.next_offset).contains(&start)
        }
    }
}

/// A margin stays unfolded at the end of each level, where fragments are merged, and at the front,
/// or else retention would open each index node as soon as it was made.
pub(crate) fn foldable(entries: &[Entry], fan_out: usize) -> Option<Range<usize>> {
    let margin = fan_out.div_ceil(8);
    let mut start = 0;
    for run in entries.chunk_by(|left, right| left.name.level == right.name.level) {
        let kept = if start == 0 { margin } else { 0 };
        if run.len() >= kept + fan_out + margin {
            return Some(start + kept..start + kept + fan_out);
        }
        start += run.len();
    }
    None
}
