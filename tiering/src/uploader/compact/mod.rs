//! Compaction: keeps the last record of each key, by rewriting fragments.
//!
//! A pass first indexes the last offset of each key written since the previous pass. The keys that
//! do not fit in its offset map are sorted on the disk. It then rewrites the fragments from the
//! log's start up to the last indexed offset, oldest first, with one edit for each run of
//! fragments. A pass may be abandoned after any edit, because:
//!
//! - a record is removed only in favour of a later record that is in the bucket and is known to be
//!   committed;
//! - a tombstone or a transaction's marker is removed only once an earlier pass has ended beyond it,
//!   so every record that it deletes or aborts has already been removed.

mod cleaner;
mod key;
mod offset_map;
mod pass;
mod progress;
mod rewrite;
mod runs;
mod spill;
#[cfg(test)]
mod tests;
mod workspace;

pub use cleaner::{AbortedTransactions, Cleaned, Cleaner};
pub(super) use pass::{Pass, Task};
pub use progress::{Compacted, Compaction};
pub(super) use rewrite::Rewrite;
pub use spill::KeyIndex;
pub use workspace::Workspace;
