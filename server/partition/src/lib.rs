//! The partitions on this node: appending, reading, retention and disk space.
//!
//! [`Partitions`] is the interface that Kafka, HTTP, the queues and the mirror all use. Each
//! [`Partition`] is a log whose older part may be only in the bucket:
//!
//! ```text
//! recoverable start <= log start <= high watermark
//! local start <= max(recoverable start, end of the manifest)
//! ```
//!
//! So every offset from the recoverable start to the high watermark is on the disk, in the bucket,
//! or both.
//!
//! | Module | Job |
//! |---|---|
//! | `snapshot`, `state`, `bounds`, `partition`, `partitions` | what a log's entries add up to, one open partition, and all of them |
//! | `checkpoint_chunks` | the parts of that state which checkpoints write only once |
//! | `validation`, `inflating`, `append`, `transactions` | the write path |
//! | `message_ids` | the ids by which a record that is published twice over HTTP is written once |
//! | `read`, `records`, `offsets`, `watcher` | reading batches, records and offsets, and waiting for more |
//! | `forwarding`, `extents` | the same from a node that does not lead the partition |
//! | `retention`, `housekeeping`, `space` | what leaves the log and the disk |
//! | `activity`, `rounds` | which partitions the periodic loops visit |
//! | `removals`, `undo` | what has left and can be brought back |
//! | `compacted_log`, `compaction_schedule`, `log_compaction` | compaction inside the log, for a topic that is not tiered |
//! | `key_index` | the keys that a compaction pass leaves on the disk for the next |
//! | `tier`, `tail`, `fragment_copies`, `rollback`, `damage`, `read_only` | the partition and the bucket |
//! | `unreleased_commits` | the commits that a restore could still abort |
//! | `bucket_history`, `origin` | where a partition restarts when only the bucket has it |
//! | `log_upload` | how a restore stores what only a surviving disk has |

mod activity;
mod append;
mod append_copied;
mod backlog;
mod backpressure;
mod bounds;
mod bucket_follower;
mod bucket_history;
mod checkpoint_chunks;
mod command;
mod compacted_log;
mod compaction_schedule;
mod damage;
mod extents;
mod forwarding;
mod fragment_copies;
mod housekeeping;
mod inflating;
mod key_index;
mod log_compaction;
mod log_upload;
mod message_ids;
mod offsets;
mod origin;
mod partition;
mod partitions;
mod read;
mod read_only;
mod records;
mod removals;
mod resources;
mod retention;
mod rollback;
mod rounds;
mod snapshot;
mod space;
mod start;
mod state;
mod tail;
mod tier;
mod tier_row;
mod transactions;
mod undo;
mod unreleased_commits;
mod validation;
mod verifications;
mod watcher;

pub use activity::Loop;
pub use append::{
    AppendOptions, AppendOutcome, COMMIT_WAIT_MIN, LeaderTerm, Proposed, ValidBatch, producer_of,
};
pub use append_copied::CopiedBatches;
pub use backpressure::{BACKPRESSURE_TIME, SetBackpressure, TopicBackpressure};
pub use bounds::Bounds;
pub use bucket_history::BucketHistory;
pub use extents::partitions_of;
pub use message_ids::{has_message_id, message_sequence};
pub use offsets::OffsetQuery;
pub use origin::{EPOCH_LEAP, read_history, restart_point_of, seal_history};
pub use partition::{LEADER_WAIT, Partition, PartitionSettings, check_epoch, replication_error};
pub use partitions::Partitions;
pub use read::{Batches, Read, Records};
pub use records::{ReadRequest, ReadResult};
pub use resources::PartitionConfig;
pub use retention::RetentionCut;
pub use snapshot::PartitionSnapshot;
pub use state::PartitionState;
pub use tail::TailProgress;
pub use tier_row::tier_row;
pub use unreleased_commits::UnreleasedCommits;
pub use watcher::Watcher;
