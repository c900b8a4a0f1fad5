//! The versioned tree of a partition's fragments. Nothing here does I/O.
//!
//! A [`Root`] lists [`Entry`]s that tile the offsets in the bucket, with no hole and no overlap. An
//! entry names a fragment, or an immutable index node of [`FAN_OUT`] entries one level down, so a
//! petabyte is two index node reads deep. An [`Edit`] names the version it was made from, and every
//! replica that applies the same edits holds the same root.
//!
//! The tree is shallow at both ends: appends and merges need no index node, and retention needs one
//! for every [`FAN_OUT`] fragments that it drops.

mod append_times;
mod edit;
mod entry;
pub mod index_node;
mod retention;
mod root;
mod undo;
mod walk;

pub use append_times::AppendTimes;
pub use edit::{Change, Edit, EditError};
pub use entry::{Entry, ObjectName};
pub use retention::{Expiry, FUTURE_MS_MAX, Retention, Span};
pub use root::{FAN_OUT, Root};
pub use walk::Walk;
