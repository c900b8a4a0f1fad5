//! The only way that a root changes.
//!
//! An edit comes from a peer or a disk, so one that would break the tiling is refused. That the
//! version rises, and that the recoverable start and the end never go back, holds for any edit and is
//! asserted.

use std::ops::Range;

use esker_types::Offset;
use serde::{Deserialize, Serialize};

use crate::undo::may_name;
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
    /// Moves the recoverable start forward, and the start too if it is lower, and drops the entries
    /// that lie wholly below. An offset beyond the end moves the end too: that is the only way for
    /// the bucket to skip offsets.
    Trim(Offset),
    /// Puts rewritten entries in the place of those that cover the same offsets. If the root has
    /// originals, the replaced entries join them.
    Replace(Vec<Entry>),
    /// Moves the start forward, up to the end at most, and drops nothing.
    TrimRecoverably(Offset),
    /// Like `Replace`, but the replaced entries become originals even if the root has none yet.
    ReplaceRecoverably(Vec<Entry>),
    DropOriginals,
    /// Moves the start back, and perhaps puts the originals in the place of the rewritten entries.
    Recover {
        start: Offset,
        restores_originals: bool,
    },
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
        assert!(
            next.recoverable_start() >= self.recoverable_start(),
            "an edit moved the manifest's start back over records that were dropped"
        );
        assert!(next.end_offset >= self.end_offset, "an edit moved the manifest's end back");
        *self = next;
        Ok(())
    }

    /// The entries whose objects `change` leaves unreferenced. What lies under an index node among
    /// them may be unreferenced too.
    pub fn dropped_by(&self, change: &Change) -> Vec<Entry> {
        let added = match change {
            Change::Append(_) | Change::Fold(_) | Change::TrimRecoverably(_) => return Vec::new(),
            Change::Unfold(new) | Change::Replace(new) | Change::ReplaceRecoverably(new) => {
                &new[..]
            }
            Change::Trim(_) | Change::DropOriginals | Change::Recover { .. } => &[],
        };
        let Some(next) = self.changed(change) else { return Vec::new() };
        let known = self.lists().into_iter().flatten().chain(added).copied();
        let is_dropped = |entry: &Entry| !next.lists().iter().any(|list| may_name(list, entry));
        let mut dropped = Vec::from_iter(known.filter(is_dropped));
        dropped.sort_by_key(|entry| (entry.base_offset(), entry.name));
        dropped.dedup();
        dropped
    }

    fn changed(&self, change: &Change) -> Option<Root> {
        let mut all = [&self.trimmed[..], &self.entries].concat();
        let mut originals = self.originals.to_vec();
        let (mut kept_from, mut start) = (self.recoverable_start(), self.start_offset);
        let mut end = self.end_offset;
        match change {
            Change::Append(fragment) => {
                require(!fragment.is_index_node() && entry::tiled(&[*fragment])?.0 == end)?;
                all.push(*fragment);
                end = fragment.next_offset;
            }
            Change::Fold(index_entry) => {
                let old = covered_by(&all, &[*index_entry])?;
                let children = Vec::from_iter(all.splice(old, [*index_entry]));
                require(index_node::summarize(index_entry.name, &children)? == *index_entry)?;
            }
            Change::Unfold(children) => {
                let old = covered_by(&all, children)?;
                let [index_entry] = all[old.clone()] else { return None };
                require(index_node::summarize(index_entry.name, children)? == index_entry)?;
                all.splice(old, children.iter().copied());
            }
            Change::Trim(offset) => {
                require(*offset > kept_from)?;
                (kept_from, start, end) = (*offset, start.max(*offset), end.max(*offset));
            }
            Change::TrimRecoverably(offset) => {
                require(start < *offset && *offset <= end)?;
                start = *offset;
            }
            Change::Replace(new) | Change::ReplaceRecoverably(new) => {
                let old = covered_by(&all, new)?;
                if matches!(change, Change::ReplaceRecoverably(_)) || !originals.is_empty() {
                    let first_new = self.count_with_originals(&all).min(old.end);
                    originals.extend(&all[first_new..old.end]);
                }
                all.splice(old, new.iter().copied());
            }
            Change::DropOriginals => originals.clear(),
            Change::Recover { start: offset, restores_originals } => {
                require((kept_from..=start).contains(offset))?;
                start = *offset;
                if *restores_originals {
                    let rewritten = ..self.count_with_originals(&all);
                    all.splice(rewritten, originals.drain(..));
                }
            }
        }
        // An index node that held the start may have held children that lie wholly below it.
        all.retain(|entry| entry.next_offset > kept_from);
        originals.retain(|entry| entry.next_offset > kept_from);
        let (trimmed, entries) = all.split_at(all.partition_point(|it| it.next_offset <= start));
        Some(Root {
            version: self.version.checked_add(1)?,
            start_offset: start,
            end_offset: end,
            entries: entries.into(),
            recoverable_start: (kept_from < start).then_some(kept_from),
            trimmed: trimmed.into(),
            originals: originals.into(),
        })
    }

    /// How many of the first entries of `all` the originals stand for.
    fn count_with_originals(&self, all: &[Entry]) -> usize {
        all.partition_point(|entry| Some(entry.next_offset) <= self.originals_end())
    }
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

/// The part of `entries` that covers exactly the offsets that `others` do.
fn covered_by(entries: &[Entry], others: &[Entry]) -> Option<Range<usize>> {
    let (base_offset, next_offset) = entry::tiled(others)?;
    let first = entries.binary_search_by_key(&base_offset, Entry::base_offset).ok()?;
    let last = entries.binary_search_by_key(&next_offset, |entry| entry.next_offset).ok()?;
    (first <= last).then_some(first..last + 1)
}
