//! Appending entries to a replica's log, and deciding when they are synced.

use std::io;
use std::sync::{Arc, Weak};

use esker_host::rig::planted;
use esker_log::{Log, Sequence};
use esker_segment::{Entry, Payload};
use tokio::time::{Instant, sleep_until};

use super::core::{Core, ReplicaState, Unapplied, Waiter, header_at};
use crate::marker::Marker;
use crate::raft::Reply;

impl Core {
    /// Calls `report` once `entries`, and all before them, count as durable.
    ///
    /// A leader checks its producers' sequence numbers here, where the order in the log is final.
    /// It can't refuse an entry, but no follower has seen the entry yet, so a declined batch is
    /// replaced by a blank. The producer is answered when the blank commits, and so after every
    /// entry that the decision relied on has committed.
    pub fn append(
        self: &Arc<Self>,
        state: &mut ReplicaState,
        entries: impl IntoIterator<Item = (Entry, Option<Reply>)>,
        report: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let (mut at, mut stored, mut unapplied) = (state.log.end(), Vec::new(), Vec::new());
        let first_offset = at.offset;
        for (mut entry, reply) in entries {
            at.index += 1;
            at.term = entry.term;
            if Marker::is_members(&entry.payload) {
                state.direct.members_end_index = at.index;
            }
            let mut declined = None;
            if let Payload::Batch(bytes) = &entry.payload {
                let header = header_at(bytes, at)?;
                // Only the leader has a proposer to answer. A follower stores what the leader
                // decided.
                let sequence = if reply.is_some() {
                    self.machine.admit(&header, bytes)
                } else {
                    Sequence::Next
                };
                if sequence == Sequence::Next {
                    at.offset = header.next_offset();
                } else {
                    entry.payload = Payload::Marker(Marker::Blank.encode());
                    declined = Some(sequence);
                }
            }
            unapplied.push(Unapplied::new(&entry, reply.map(|reply| Waiter::new(reply, declined))));
            stored.push(entry);
        }
        if let Err(error) = append_rolling(&mut state.log, &stored, state.policy.segment_bytes) {
            state.unapplied.clear();
            state.direct.is_stopped = true;
            return Err(error);
        }
        let has_proposer = unapplied.iter().any(|it| it.waiter.is_some());
        state.unapplied.extend(unapplied);
        state.assert_invariants();
        let flushed = self.flushes.register(report);
        let record_count = (at.offset - first_offset) as u64;
        let start_timer = |due| drop(tokio::spawn(sync_later(Arc::downgrade(self), due)));
        let is_cached = state.may_cache(&stored, has_proposer)
            && state.cached.try_defer_sync(record_count, state.policy.flush_limits, start_timer);
        if is_cached || planted("ack-before-sync") {
            flushed(Ok(()));
        } else {
            state.cached.note_sync();
            state.log.sync(flushed);
        }
        self.count_towards_cached_checkpoint(state, &stored);
        self.notify_of_entry();
        Ok(())
    }
}

/// Appends `entries`, and starts a new segment before each roll marker among them.
fn append_rolling(log: &mut Log, entries: &[Entry], segment_bytes: u64) -> io::Result<()> {
    for run in entries.chunk_by(|_, next| !Marker::is_roll(&next.payload)) {
        let is_active_empty = || log.summaries().next_back().is_none_or(|it| it.start == it.end);
        if Marker::is_roll(&run[0].payload) && !is_active_empty() {
            log.roll()?;
        }
        log.append(run, segment_bytes)?;
    }
    Ok(())
}

/// Syncs the cached records at `due`, unless another sync has covered them by then.
async fn sync_later(core: Weak<Core>, due: Instant) {
    sleep_until(due).await;
    let Some(core) = core.upgrade() else { return };
    let state = &mut *core.state.lock();
    if state.cached.on_timer(due) {
        state.cached.note_sync();
        // Later appends are reported behind this sync. So a slow disk can't let unsynced records
        // pile up, and a failed sync fails the next append.
        state.log.sync(core.flushes.register(drop));
    }
}
