//! The order in which a node's disk finishes its syncs.

use std::path::Path;

use esker_log::Journal;

use crate::rng;

/// Files whose syncs hang, while those of all other files go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    Journal,
    Segments,
    StateFiles,
}

impl Stall {
    fn holds(self, path: &Path) -> bool {
        match self {
            Stall::Journal => false,
            Stall::Segments => path.extension() == Some("segment".as_ref()),
            Stall::StateFiles => path.extension() == Some("state".as_ref()),
        }
    }
}

/// Finishes one of the syncs that wait, and says whether there was one that `stall` does not hold.
///
/// A real node syncs on several threads, so a later sync may finish before an earlier one.
pub fn finish_one(journal: &Journal, stall: Option<Stall>) -> bool {
    let is_free = |path: &Path| stall.is_none_or(|stall| !stall.holds(path));
    journal.run_in_place_where(|path| is_free(path) && rng::chance(40))
        || (stall != Some(Stall::Journal) && journal.run_copies())
        || journal.run_in_place_where(is_free)
}
