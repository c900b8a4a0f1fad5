//! Fragments in an object store: upload, remote reads and sweeping.
//!
//! A [`Store`] is a prefix in S3 or a directory, and a [`Bucket`] is one cluster's view of it. Each
//! leader runs an uploader, from [`Uploaders`], which moves committed batches there and applies
//! retention. The node's one [`Reader`] brings them back. `docs/bucket.md` has the formats.
//!
//! The promises:
//!
//! - An edit is committed only after its object is stored, and an object is deleted only after a
//!   root that does not name it is published. So neither the committed root nor the highest
//!   published one names a missing object.
//! - No byte from the store is served before its checksum is verified. A damaged or missing object
//!   is an error that names its key, and is never skipped.
//! - Nothing is deleted once another generation has claimed the prefix.

mod bucket;
mod doctor;
mod documents;
mod error;
mod fragment;
mod heartbeat;
mod keys;
mod owner;
mod ownership;
mod published;
mod reader;
mod store;
mod tails;
mod uploader;

pub use bucket::{Bucket, HighestRoot, PublishedRoot};
pub use doctor::{Finding, Severity};
pub use documents::{
    ChainWriter, ChainedState, Document, DocumentDraft, Part, PartList, PublishedState,
    StoredChain, StoredDocument,
};
pub use error::Error;
pub use fragment::InspectedFragment;
pub use keys::TailName;
pub use owner::Owner;
pub use ownership::{OwnerStatus, Ownership};
pub use published::HistoryEnd;
pub use reader::{ContinuedRoot, FoundRecord, LocalCopies, Reader, UnreadableRange, VerifyReport};
pub use store::{Counters, OperationCounters, Store, StoreClock, StoreOptions};
pub use tails::{
    Extent, Section, ShardCommands, StoredSection, TailBuilder, TailIndex, TailListing,
};
pub use uploader::{
    AbortedTransactions, Cleaned, Cleaner, Compacted, Compaction, KeyIndex, PartitionError,
    Settings, Status, SweepReport, Undo, UploadLimits, UploadSource, Uploader, Uploaders, View,
    Workspace,
};
