//! The log, as openraft's log store.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use esker_host::rig::planted;
use esker_segment::Damage;
use esker_types::Term;
use futures::{Stream, StreamExt, stream};
use openraft::storage::{IOFlushed, LogState, RaftLogStorage};
use openraft::{EntryPayload, RaftLogReader};
use parking_lot::MutexGuard;

use super::core::{Core, ReplicaState, Unapplied, synced};
use super::waking::Waking;
use crate::marker::{EntryId, Marker};
use crate::raft::{self, Content, Entry, LogId, Proposal, Types, Vote, log_id_before};

/// One append to a follower ends with the entry that passes this size.
const APPEND_BYTES: usize = 1 << 20;
/// When the leader meets a damaged entry in a read for a follower, it waits this long for the
/// repair. It then returns no entries, and openraft reads again.
const REPAIR_WAIT: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct LogStore {
    core: Arc<Core>,
    /// See [`ReplicaState::instance_number`].
    instance_number: u64,
    waking: Option<Arc<Waking>>,
}

impl LogStore {
    pub fn new(core: Arc<Core>, waking: Option<Arc<Waking>>) -> LogStore {
        let instance_number = core.state.lock().instance_number;
        LogStore { core, instance_number, waking }
    }

    /// A late answer from a peer can make an instance act after the replica has given it up.
    fn state_to_change(&self) -> io::Result<MutexGuard<'_, ReplicaState>> {
        let state = self.core.state.lock();
        if state.instance_number != self.instance_number {
            return Err(io::Error::other("this instance of Raft has been given up"));
        }
        Ok(state)
    }

    fn waking(&self) -> Option<&Waking> {
        self.waking.as_deref().filter(|waking| !waking.is_over())
    }

    fn read(&self, indexes: Range<u64>) -> io::Result<Vec<Entry>> {
        let entries = self.core.state.lock().entries(indexes.clone(), APPEND_BYTES)?;
        indexes.zip(entries).map(|(index, entry)| raft::entry(index, entry)).collect()
    }

    /// A follower that is far behind needs entries that have left the page cache. Entries that are
    /// not applied yet have only just been written.
    async fn load_into_page_cache(&self, index: u64) {
        let range = {
            let state = self.core.state.lock();
            let around =
                || state.log.range_around(|at| at.index <= index, APPEND_BYTES as u64, true);
            (index < state.applied.index).then(around).flatten()
        };
        if let Some(range) = range {
            range.load_if_cold().await;
        }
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
        let log = &self.core.state.lock().log;
        start.max(log.start().index)..end.min(log.end().index)
    }
}

impl RaftLogReader<Types> for LogStore {
    /// Raft calls this only at start-up, to find where terms begin and which entries change the
    /// members. So only unapplied markers are read, and a blank stands in for each other entry.
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let indexes = self.held(range);
        if let Some(waking) = self.waking() {
            return Ok(waking.placeholders(indexes));
        }
        let ReplicaState { log, applied, .. } = &*self.core.state.lock();
        let mut markers = log.marker_indexes(indexes.clone())?.peekable();
        let (mut entries, mut term) = (Vec::new(), Term(0));
        for index in indexes {
            let is_marker = markers.next_if_eq(&index).is_some();
            // Every term begins with a marker.
            if is_marker || entries.is_empty() {
                // A batch's term is in the index, which spares a start reading the segment.
                term = match log.span(index) {
                    Some(batches) if !is_marker => batches.start().term,
                    _ => log.position_at(index + 1)?.term,
                };
            }
            entries.push(match is_marker && index >= applied.index {
                true => raft::entry(index, log.entry(index)?)?,
                false => {
                    Entry { log_id: EntryId(term, index).into(), payload: EntryPayload::Blank }
                }
            });
        }
        Ok(entries)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        if let Some(waking) = self.waking() {
            return Ok(waking.placeholders(start..end));
        }
        self.load_into_page_cache(start).await;
        // A deposed leader's stream may still ask for what has since been truncated or evicted.
        match self.held(start..end) {
            held if held.is_empty() || held.start != start => Ok(Vec::new()),
            held => match self.read(held) {
                Err(error) if Damage::within(&error).is_some() => {
                    self.core.state.lock().unsendable_index = Some(start);
                    self.core.machine.request_maintenance();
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
        let (indexes, core) = (self.held(range), self.core.clone());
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
        Ok(self.core.state.lock().vote)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = LogStore;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let state = self.core.state.lock();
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
            self.core.flushes.drained().await?;
        }
        let saved = {
            let mut state = self.state_to_change()?;
            if state.direct.ahead_of_raft > 0 {
                state.direct.is_stopped = true;
                return Err(io::Error::other("Raft has voted without knowing the whole log"));
            }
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

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
        I::IntoIter: Send,
    {
        let state = &mut *self.state_to_change()?;
        let mut new = Vec::new();
        for entry in entries {
            let ahead = state.direct.ahead_of_raft;
            let is_announcement = matches!(
                entry.payload,
                EntryPayload::Normal(Proposal { content: Content::Announcement, .. })
            );
            let next_index = state.log.end().index - ahead + new.len() as u64;
            if entry.log_id.index != next_index || is_announcement != (ahead > 0) {
                state.direct.is_stopped = true;
                return Err(io::Error::other(format!("entry {} is out of place", entry.log_id)));
            }
            match is_announcement {
                true => state.direct.ahead_of_raft -= 1,
                false => new.push(raft::stored(entry)),
            }
        }
        let report = |result| callback.io_completed(result);
        if new.is_empty() {
            // Announced entries are durable once the earlier writes have been reported.
            self.core.flushes.register(report)(Ok(()));
            return Ok(());
        }
        self.core.append(state, new, report)
    }

    /// The truncation becomes durable with the next append. A crash before that brings back the log
    /// as it was, which is safe, because nothing has been acknowledged in place of those entries.
    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        // A later sync skips the files that are dropped here, so it can't vouch for their appends.
        // The planted bug removes this wait as well as the one in `save_vote`.
        if !planted("vote-overtakes-appends") {
            self.core.flushes.drained().await?;
        }
        let state = &mut *self.state_to_change()?;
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
        self.state_to_change()?.purge(last.index)
    }
}
