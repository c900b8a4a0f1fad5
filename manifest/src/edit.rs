//! The only way that a root changes.
//!
//! An edit comes from a peer or a disk, so one that would break the tiling is refused. That the
//! version rises, and that the start and the end never go back, holds for any edit and is asserted.

use std::ops::Range;

use esker_types::Offset;
use serde::{Deserialize, Serialize};

use crate::{Entry, Root, entry, index_node};

/// A change, and the version that it was made from. Applying it twice changes a root once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub from_version: u64,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Adds a fragment that starts at the end.
    Append(Entry),
    /// Puts an index node in the place of the entries that it holds.
    Fold(Entry),
    /// Puts the children of an index node in its place.
    Unfold(Vec<Entry>),
    /// Moves the start forward, and drops the entries that lie wholly below it. A start beyond the
    /// end moves the end too: that is the only way for the bucket to skip offsets.
    Trim(Offset),
    /// Puts rewritten entries in the place of those that cover the same offsets.
    Replace(Vec<Entry>),
}

/// Why an edit was not applied. The root is unchanged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditError {
    #[error("the edit was made from version {from}, and the manifest is at {current}")]
    Stale { from: u64, current: u64 },
    #[error("the edit does not fit the manifest")]
    DoesNotFit,
}

impl Root {
    /// An edit that makes `change` to this version.
    pub fn edit(&self, change: Change) -> Edit {
        Edit { from_version: self.version, change }
    }

    pub fn apply(&mut self, edit: &Edit) -> Result<(), EditError> {
        if edit.from_version != self.version {
            return Err(EditError::Stale { from: edit.from_version, current: self.version });
        }
        let next =
            self.changed(&edit.change).filter(Root::is_sound).ok_or(EditError::DoesNotFit)?;
        assert!(next.version > self.version, "an edit kept the manifest's version");
        assert!(next.start_offset >= self.start_offset, "an edit moved the manifest's start back");
        assert!(next.end_offset >= self.end_offset, "an edit moved the manifest's end back");
        *self = next;
        Ok(())
    }

    /// The entries whose objects `change` leaves unreferenced. What lies under an index node among
    /// them may be unreferenced too.
    pub fn dropped_by(&self, change: &Change) -> Vec<Entry> {
        match (change, self.splice(change)) {
            (Change::Fold(_), _) | (_, None) => Vec::new(),
            (_, Some((old, new))) => {
                let kept = |entry: &Entry| {
                    new.binary_search_by_key(&entry.base_offset(), Entry::base_offset)
                        .is_ok_and(|index| new[index].name == entry.name)
                };
                let expired = new.iter().filter(|entry| entry.next_offset <= self.start_offset);
                self.entries[old]
                    .iter()
                    .filter(|entry| !kept(entry))
                    .chain(expired)
                    .copied()
                    .collect()
            }
        }
    }

    fn changed(&self, change: &Change) -> Option<Root> {
        let (old, new) = self.splice(change)?;
        let mut entries = [&self.entries[..old.start], new, &self.entries[old.end..]].concat();
        let (start_offset, end_offset) = match change {
            Change::Append(fragment) => (self.start_offset, fragment.next_offset),
            Change::Trim(start) => (*start, self.end_offset.max(*start)),
            _ => (self.start_offset, self.end_offset),
        };
        // An index node that held the start may have held children that lie wholly below it.
        entries.retain(|entry| entry.next_offset > start_offset);
        let version = self.version.checked_add(1)?;
        Some(Root { version, start_offset, end_offset, entries: entries.into() })
    }

    /// Which entries `change` takes out and which it puts in, if it fits.
    fn splice<'a>(&self, change: &'a Change) -> Option<(Range<usize>, &'a [Entry])> {
        match change {
            Change::Append(fragment) => {
                let (new, end) = (std::slice::from_ref(fragment), self.entries.len());
                let fits = !fragment.is_index_node() && entry::tiled(new)?.0 == self.end_offset;
                fits.then_some((end..end, new))
            }
            Change::Fold(index_entry) => {
                let new = std::slice::from_ref(index_entry);
                let old = self.covered_by(new)?;
                let summary = index_node::summarize(index_entry.name, &self.entries[old.clone()])?;
                (summary == *index_entry).then_some((old, new))
            }
            Change::Unfold(children) => {
                let old = self.covered_by(children)?;
                let [index_entry] = self.entries[old.clone()] else { return None };
                (index_node::summarize(index_entry.name, children)? == index_entry)
                    .then_some((old, children))
            }
            Change::Trim(start) => {
                let below = self.entries.partition_point(|entry| entry.next_offset <= *start);
                (*start > self.start_offset).then_some((0..below, &[]))
            }
            Change::Replace(new) => Some((self.covered_by(new)?, new)),
        }
    }

    /// The entries that cover exactly the offsets that `others` do.
    fn covered_by(&self, others: &[Entry]) -> Option<Range<usize>> {
        let (base_offset, next_offset) = entry::tiled(others)?;
        let first = self.entries.binary_search_by_key(&base_offset, Entry::base_offset).ok()?;
        let last =
            self.entries.binary_search_by_key(&next_offset, |entry| entry.next_offset).ok()?;
        (first <= last).then_some(first..last + 1)
    }
}
