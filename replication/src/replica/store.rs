//! The log, as openraft's log store.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Arc, Weak};
use std::time::Duration;

use esker_host::rig::planted;
use esker_log::{Log, Sequence};
use esker_segment::{Damage, Payload};
use esker_types::Term;
use futures::{Stream, StreamExt, stream};
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use openraft::{EntryPayload, RaftLogReader};
use tokio::time::{Instant, sleep_until};

use super::core::{Core, Unapplied, Waiter, header_at, synced};
use crate::marker::{EntryId, Marker};
use crate::raft::{self, Entry, LogId, Types, Vote, log_id_before};

/// One append to a follower ends with the entry that passes this size.
const APPEND_BYTES: usize = 1 << 20;
/// When the leader meets a damaged entry in a read for a follower, it waits this long for the
/// repair. It then returns no entries, and openraft reads again.
const REPAIR_WAIT: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct LogStore(pub Arc<Core>);

impl LogStore {
    fn read(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        let entries = self.0.state.lock().entries(indexes.clone(), APPEND_BYTES)?;
        indexes.zip(entries).map(|(index, entry)| raft::entry(index, entry)).collect()
    }

    /// The part of `range` that the log holds.
    fn held(&self, range: impl RangeBounds<u64>) -> Range<u64> {
        let start = match range.start_bound() {
            Bound::Included(&index) => index,
            Bound::Excluded(&index) => index + 1,
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&index) => index + 1,
            Bound::Excluded(&index) => index,
            Bound::Unbounded => u64::MAX,
        };
        let log = &self.0.state.lock().log;
        start.max(log.start().index)..end.min(log.end().index)
    }
}

impl RaftLogReader<Types> for LogStore {
    /// Raft calls this only at start-up. It needs only the term of an applied entry, which is known
    /// even if the batch is damaged.
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let (mut missing, mut entries) = (self.held(range), Vec::new());
        {
            let state = self.0.state.lock();
            while missing.start < missing.end.min(state.applied.index) {
                let term = state.log.position_at(missing.start + 1)?.term;
                let log_id = EntryId(term, missing.start).into();
                entries.push(Entry { log_id, payload: EntryPayload::Blank });
                missing.start += 1;
            }
        }
        while !missing.is_empty() {
            let some = self.read(missing.clone())?;
            missing.start += some.len() as u64;
            entries.extend(some);
        }
        Ok(entries)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        // A deposed leader's stream may still ask for what has since been truncated or evicted.
        match self.held(start..end) {
            held if held.is_empty() || held.start != start => Ok(Vec::new()),
            held => match self.read(held) {
                Err(error) if Damage::within(&error).is_some() => {
                    tokio::time::sleep(REPAIR_WAIT).await;
                    Ok(Vec::new())
                }
                read => read,
            },
        }
    }

    /// This stream feeds our applier, which takes each entry's content and term from [`Core`]. So
    /// most entries here are blanks, whose `Term(0)` is only a placeholder. The exception is a
    /// membership entry that may have a proposer: openraft builds its answer to `change_membership`
    /// from the entry itself, so that entry is returned whole.
    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<Entry>> + Send {
        let (indexes, core) = (self.held(range), self.0.clone());
        stream::iter(indexes).map(move |index| {
            let state = core.state.lock();
            let skipped = index.checked_sub(state.unapplied_start());
            match skipped.and_then(|skipped| state.unapplied.get(skipped as usize)) {
                Some(Unapplied { entry, .. }) if Marker::is_members(&entry.payload) => {
                    raft::entry(index, entry.clone())
                }
                _ => Ok(Entry {
                    log_id: EntryId(Term(0), index).into(),
                    payload: EntryPayload::Blank,
                }),
            }
        })
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.state.lock().vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = LogStore;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.0.state.lock();
        let (purged, end) = (state.purged, state.log.end());
        Ok(LogState { last_purged_log_id: log_id_before(purged), last_log_id: log_id_before(end) })
    }

    async fn get_log_reader(&mut self) -> LogStore {
        self.clone()
    }

    /// When this returns, openraft acknowledges every earlier append. So it waits for their syncs,
    /// even if the vote itself needs no write.
    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        if !planted("vote-overtakes-appends") {
            self.0.flushes.drained().await?;
        }
        let saved = {
            let mut state = self.0.state.lock();
            let old_term = state.vote.map_or(0, |old| old.leader_id.term);
            assert!(old_term <= vote.leader_id.term, "the vote {vote} is below term {old_term}");
            state.vote = Some(*vote);
            // The first vote of a term is saved, and stays on disk. A later change within the term
            // only names the election's winner, so that change need not be saved.
            let term = Term(vote.leader_id.term);
            if state.log.vote().is_some_and(|saved| saved.term == term || planted("vote-not-saved"))
            {
                return Ok(());
            }
            state
                .log
                .save_vote(esker_log::Vote { term, candidate: vote.leader_id.voted_for.into() })?;
            synced(|done| state.log.sync_state(done))
        };
        saved.await
    }

    /// A leader checks its producers' sequence numbers here, where the order in the log is final.
    /// It can't refuse an entry, but no follower has seen the entry yet, so a declined batch is
    /// replaced by a blank. The producer is answered when the blank commits, and so after every
    /// entry that the decision relied on has committed.
    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let state = &mut *self.0.state.lock();
        let (mut at, mut stored, mut unapplied) = (state.log.end(), Vec::new(), Vec::new());
        let first_offset = at.offset;
        for entry in entries {
            if entry.log_id.index != at.index {
                return Err(io::Error::other(format!("entry {} is out of place", entry.log_id)));
            }
            let (mut entry, reply) = raft::stored(entry);
            at.index += 1;
            at.term = entry.term;
            let mut declined = None;
            if let Payload::Batch(bytes) = &entry.payload {
                let header = header_at(bytes, at)?;
                // Only the leader has a proposer to answer. A follower stores what the leader
                // decided.
                let sequence = if reply.is_some() {
                    self.0.machine.admit(&header, bytes)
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
            return Err(error);
        }
        state.unapplied.extend(unapplied);
        state.assert_invariants();
        let flushed = self.0.flushes.register(|result| callback.io_completed(result));
        // Only records may be cached. A committed command can reach the bucket, or delete objects
        // there, so a power cut must not take it back. The same goes for a change of members.
        let are_records = stored.iter().all(|entry| matches!(entry.payload, Payload::Batch(_)));
        let record_count = (at.offset - first_offset) as u64;
        let start_timer = |due| drop(tokio::spawn(sync_later(Arc::downgrade(&self.0), due)));
        let may_cache = state.policy.write_caching && are_records;
        let is_cached = may_cache
            && state.cached.try_defer_sync(record_count, state.policy.flush_limits, start_timer);
        if is_cached || planted("ack-before-sync") {
            flushed(Ok(()));
        } else {
            state.cached.note_sync();
            state.log.sync(flushed);
        }
        self.0.notify_of_entry();
        Ok(())
    }

    /// The truncation becomes durable with the next append. A crash before that brings back the log
    /// as it was, which is safe, because nothing has been acknowledged in place of those entries.
    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        // A later sync skips the files that are dropped here, so it can't vouch for their appends.
        // The planted bug removes this wait as well as the one in `save_vote`.
        if !planted("vote-overtakes-appends") {
            self.0.flushes.drained().await?;
        }
        let state = &mut *self.0.state.lock();
        let index = last.map_or(0, |last| last.index + 1);
        if index < state.applied.index {
            return Err(io::Error::other("the leader contradicts entries that were committed"));
        }
        tracing::debug!(index, "dropping entries that were never committed");
        let kept = index.saturating_sub(state.unapplied_start());
        state.unapplied.truncate(kept as usize);
        state.log.truncate(index)?;
        state.assert_invariants();
        Ok(())
    }

    /// The files stay until they are evicted, but a follower that needs the purged entries gets a
    /// snapshot even while the files are here. Unlike a vote, a purge need not wait for earlier
    /// syncs: it writes nothing, and openraft does not take it to mean that earlier appends are
    /// durable.
    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.0.state.lock().purge(last.index)
    }
}

/// Appends `entries`, and starts a new segment before each roll marker among them.
fn append_rolling(
    log: &mut Log,
    entries: &[esker_segment::Entry],
    segment_bytes: u64,
) -> io::Result<()> {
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
