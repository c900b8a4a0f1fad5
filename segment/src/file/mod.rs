//! A segment file: a header, then one frame for each Raft entry.
//!
//! Bytes are only ever appended, or put back as they were. A segment that Raft truncates gets a
//! logical end, so a range that was once handed out stays valid for as long as it is held.
//!
//! These invariants are asserted:
//!
//! - Only a segment whose index is still growing takes entries.
//! - After an append, the index ends where the written frames do.
//!
//! What is read from a file is never asserted on. If it is wrong or unreadable, that is [`Damage`].

mod damage;
mod extent;
mod frame;
mod header;
mod index;
mod index_file;
mod read;
mod scan;
mod segment;

pub use damage::Damage;
pub use extent::FileExtent;
pub use frame::{Cursor, Entry, Payload, Position};
pub use scan::{Scan, scan};
pub use segment::Segment;
