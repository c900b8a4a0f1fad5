//! The objects that a root keeps so that a trim or a compaction can be taken back.
//!
//! ```text
//!             recoverable start      start                        end
//!                    |                 |                           |
//! trimmed, entries  [ a ][ b ][ c ]  [ d' + e' ][     f     ][  g  ]
//! originals         [ a ][ b ][ c ]  [ d ][ e  ]
//! ```
//!
//! - `trimmed` are the entries that lie wholly below the start. With `entries`, they tile the
//!   offsets from the recoverable start on.
//! - `originals` tile the offsets from the recoverable start up to the end of the last entry that
//!   has been rewritten, as they were before the first rewrite. They end where an entry ends, so
//!   they can replace the entries up to there. They may share objects with the other two lists.

use std::ops::Range;

use esker_types::Offset;

use crate::root::{foldable, tile};
use crate::{Entry, Root, Walk};

impl Root {
    /// The first offset that the bucket keeps. It is the start, unless records can be recovered.
    pub fn recoverable_start(&self) -> Offset {
        self.recoverable_start.unwrap_or(self.start_offset)
    }

    pub fn trimmed(&self) -> &[Entry] {
        &self.trimmed
    }

    pub fn originals(&self) -> &[Entry] {
        &self.originals
    }

    /// Whether the root names any object, recoverable ones included.
    pub fn has_objects(&self) -> bool {
        self.lists().iter().any(|list| !list.is_empty())
    }

    /// The size of the originals that only undo needs.
    pub fn originals_bytes(&self) -> u64 {
        let is_extra = |it: &&Entry| !may_name(&self.trimmed, it) && !may_name(&self.entries, it);
        self.originals.iter().filter(is_extra).fold(0, |sum, it| sum.saturating_add(it.size_bytes))
    }

    /// Like [`Root::foldable`], for the entries of [`Root::trimmed`].
    pub fn foldable_trimmed(&self, fan_out: usize) -> Option<Range<usize>> {
        foldable(&self.trimmed, fan_out)
    }

    /// One [walk](Root::walk) for each of the root's lists. Together they visit all that it names.
    pub fn walk_all(&self, from: Offset) -> [Walk; 3] {
        [&self.entries, &self.trimmed, &self.originals]
            .map(|list| Walk::new(list.clone(), from, i64::MIN))
    }

    pub(crate) fn lists(&self) -> [&[Entry]; 3] {
        [&self.entries, &self.trimmed, &self.originals]
    }

    pub(crate) fn originals_end(&self) -> Option<Offset> {
        self.originals.last().map(|last| last.next_offset)
    }

    pub(crate) fn has_sound_undo(&self) -> bool {
        let start = self.recoverable_start();
        let live_base = self.entries.first().map_or(self.end_offset, Entry::base_offset);
        let is_trimmed_sound = match &*self.trimmed {
            [] => (live_base..=self.start_offset).contains(&start),
            trimmed => tile(trimmed, start, live_base),
        };
        let ends_with_an_entry = |end| {
            [&self.trimmed, &self.entries]
                .iter()
                .any(|list| list.binary_search_by_key(&end, |it| it.next_offset).is_ok())
        };
        is_trimmed_sound
            && self
                .originals_end()
                .is_none_or(|end| tile(&self.originals, start, end) && ends_with_an_entry(end))
    }
}

/// Whether `list` has `entry`, or has an index node that may hold it.
pub(crate) fn may_name(list: &[Entry], entry: &Entry) -> bool {
    let base_offset = entry.base_offset();
    let covering = list.get(list.partition_point(|it| it.next_offset <= base_offset));
    covering.is_some_and(|it| {
        it.name == entry.name || it.base_offset() <= base_offset && it.name.level > entry.name.level
    })
}
