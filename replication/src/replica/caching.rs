//! What `write.caching` may leave unsynced: how many records, for how long, across a restart, and
//! when a follower is sent a state that reflects them.

use std::io;
use std::time::Duration;

use esker_segment::{Entry, Payload, Position};
use esker_types::Term;
use tokio::time::{Instant, timeout};

use super::core::ReplicaState;
use super::handle::Replica;
use super::proposals::PendingProposal;
use super::settings::FlushLimits;
use crate::ReplicaId;
use crate::marker::{Marker, SnapshotState};

/// A checkpoint syncs the log long before this, so a longer limit needs no timer.
const TIMED_DELAY_MAX: Duration = Duration::from_secs(3600);
/// The default of `flush.messages`.
const RECORDS_UNLIMITED: u64 = i64::MAX as u64;
/// A follower that waits for a state gets no entries meanwhile, and a commit may have come to need it.
const SYNC_WAIT_MAX: Duration = Duration::from_secs(5);

/// What a replica has counted as stored without a sync.
#[derive(Default)]
pub struct UnsyncedRecords {
    records: u64,
    /// When the earliest timer that is running will sync the log.
    sync_at: Option<Instant>,
    /// The log was opened without a sync, and the entry that begins its next term needs none.
    pub opens_term_unsynced: bool,
}

impl ReplicaState {
    /// Whether `entries` may count as stored before they are synced.
    ///
    /// A committed command can reach the bucket, or delete objects there, so a power cut must not
    /// take it back. It is therefore synced, with all the cached records before it, and later appends
    /// wait for that sync. A replica that is alone spares them the wait: it caches the command, and
    /// the proposer syncs it before acting on it.
    pub fn may_cache(&mut self, entries: &[Entry], has_proposer: bool) -> bool {
        let opens_term_unsynced = std::mem::take(&mut self.cached.opens_term_unsynced);
        let may_cache = |Entry { payload, .. }: &Entry| {
            matches!(payload, Payload::Batch(_))
                || Marker::is_blank(payload) && opens_term_unsynced
                || Marker::is_command(payload) && has_proposer && self.is_alone()
        };
        self.policy.write_caching && entries.iter().all(may_cache)
    }

    /// Whether a log that has just been opened may serve before it is synced. A killed node can
    /// leave gigabytes in the page cache, and a partition with one replica would wait for them all.
    ///
    /// Only records and blanks may be unsynced. And the replica must be alone: with other
    /// voters, the first entry of a term has to be durable before it commits earlier entries.
    pub fn may_open_unsynced(&self) -> io::Result<bool> {
        let FlushLimits { records, delay } = self.policy.flush_limits;
        if !self.policy.write_caching || records < RECORDS_UNLIMITED || delay <= TIMED_DELAY_MAX {
            return Ok(false);
        }
        let mut is_alone = self.memberships.last().is_some_and(|(_, it)| it.is_only(self.me));
        let durable_index = self.log.durable_index();
        // After a cached checkpoint, applied entries may be unsynced too.
        let first_index = self.applied.index.min(durable_index);
        for index in self.log.marker_indexes(first_index..self.log.end().index)? {
            let marker = Marker::decode(self.log.entry(index)?.payload.bytes())?;
            if index >= durable_index && marker != Marker::Blank {
                return Ok(false);
            }
            if let Marker::Members(members) = marker {
                is_alone = members.is_only(self.me);
            }
        }
        Ok(is_alone)
    }
}

impl Replica {
    /// Returns whether a majority has synced all that is applied. With write caching, a power cut
    /// could otherwise take back entries that a follower's state would reflect for good.
    pub(super) async fn make_state_durable(&self, term: Term) -> bool {
        let is_caching = self.core.state.lock().policy.write_caching;
        !is_caching || commits_in_time(self.propose_sync(term).await).await
    }

    /// A snapshot for `follower`, whose entries are synced as in [`Replica::make_state_durable`].
    ///
    /// But no majority may exist until the follower has this snapshot. The leader's own sync must then
    /// do, and the follower syncs when it reaches the proposed entry.
    pub(super) async fn durable_snapshot(
        &self,
        follower: ReplicaId,
        term: Term,
        base: Position,
    ) -> io::Result<SnapshotState> {
        let image = self.core.snapshot(base).await?;
        let is_caching = self.core.state.lock().policy.write_caching;
        if !is_caching {
            return Ok(image);
        }
        let proposal = self.propose_sync(term).await;
        let members = self.membership.lock().members.clone();
        let others_suffice = members.has_quorum(|id| id != follower && self.transport.is_live(id));
        let is_synced_on_majority = others_suffice && commits_in_time(proposal).await;
        if !is_synced_on_majority {
            self.sync().await?;
        }
        Ok(image)
    }
}

async fn commits_in_time(proposal: PendingProposal) -> bool {
    matches!(timeout(SYNC_WAIT_MAX, proposal).await, Ok(Ok(_)))
}

impl UnsyncedRecords {
    /// Counts an append of `records`, and says whether it may go without a sync.
    pub fn try_defer_sync(
        &mut self,
        records: u64,
        limits: FlushLimits,
        start_timer: impl FnOnce(Instant),
    ) -> bool {
        self.records = self.records.saturating_add(records);
        if self.records >= limits.records || limits.delay.is_zero() {
            return false;
        }
        if limits.delay <= TIMED_DELAY_MAX {
            let due = Instant::now() + limits.delay;
            if self.sync_at.is_none_or(|sync_at| due < sync_at) {
                self.sync_at = Some(due);
                start_timer(due);
            }
        }
        true
    }

    /// Notes that a sync has begun. Later appends are acknowledged only after it has finished.
    pub fn note_sync(&mut self) {
        self.records = 0;
    }

    /// Notes that the timer for `due` has fired. Returns whether any records are still unsynced.
    pub fn on_timer(&mut self, due: Instant) -> bool {
        if self.sync_at == Some(due) {
            self.sync_at = None;
        }
        self.records > 0
    }
}
