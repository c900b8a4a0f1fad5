//! What a leader remembers in order to time the compaction of its log.

use esker_types::{Offset, Term};
use tokio::time::Instant;

use crate::key_index::KeptIndex;

#[derive(Default)]
pub struct Schedule {
    /// When this leader first saw records that are not compacted yet.
    pub dirty_since: Option<Instant>,
    /// When it first saw records in the active segment.
    pub active_since: Option<Instant>,
    pub retry_at: Option<Instant>,
    /// The term of the last roll, and the index after it.
    pub last_roll: Option<(Term, u64)>,
    pub kept_index: Option<Box<KeptIndex>>,
    /// See [`esker_tiering::UploadSource::start_after_purge`].
    pub start_after_purge: Offset,
}
