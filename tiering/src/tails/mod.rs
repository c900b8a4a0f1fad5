//! Tail objects, which put committed records in the bucket long before their fragments are cut.
//!
//! A partition's tail is its committed records beyond the published root. Every few seconds, each
//! node uploads what is new in the tails of all that it leads, as one object. No manifest names a
//! tail object: a reader lists them, and continues a root with their sections.
//!
//! The promises:
//!
//! - A tail object is deleted only after published roots and documents cover all of it. So a reader
//!   that lists the tail objects first, and reads a root afterwards, misses nothing between them.
//! - A writer counts an object as stored only if no restore had claimed the prefix by then. So a
//!   restore finds everything that the old cluster took to be in the bucket.

mod listing;
mod object;
mod requests;

pub use listing::{StoredSection, TailListing};
pub use object::{Extent, Section, ShardCommands, TailBuilder, TailIndex};
