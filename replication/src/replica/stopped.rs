//! The log of a replica that is not running, for a Raft group that has lost its majority.
//!
//! Nothing tells which of its last entries were committed, so all of them count as committed. That
//! keeps every acknowledged entry that the log has.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_log::{Checkpoint, Journal, Log, Vote};
use esker_segment::batch::Header;
use esker_segment::{Entry, Payload, Position};
use esker_types::envelope::{pack, unpack};
use esker_types::{RaftGroup, Term};
use futures::FutureExt;

use super::core::{header_at, synced};
use super::large_state::{replay_start, restore_machine};
use crate::marker::{EntryId, Marker, RaftMembers, SnapshotState};
use crate::{ReplicaId, StateMachine};

const READ_BYTES: usize = 4 << 20;

pub struct StoppedLog {
    group: RaftGroup,
    log: Log,
}

impl StoppedLog {
    pub fn open(journal: &Arc<Journal>, group: RaftGroup) -> io::Result<StoppedLog> {
        Ok(StoppedLog { group, log: Log::open(journal.clone(), &group.directory())? })
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn end(&self) -> Position {
        self.log.end()
    }

    /// The term of the last entry that the checkpoint reflects.
    pub fn checkpoint_term(&self) -> Term {
        self.log.checkpoint().applied.term
    }

    /// Brings `machine` to the log's end. Returns false if the log can't stand alone: it is empty, or
    /// it has yet to receive entries that its snapshot reflects.
    pub fn replay(&self, machine: &dyn StateMachine) -> io::Result<bool> {
        let through = restore_machine(&self.log, self.log.checkpoint(), machine)?.through;
        if self.end().index == 0 || through > EntryId::before(self.end()) {
            return Ok(false);
        }
        self.visit(replay_start(self.log.checkpoint())?, |at, entry| match &entry.payload {
            _ if Some(EntryId(at.term, at.index)) <= through => Ok(()),
            Payload::Batch(bytes) => header_at(bytes, at).map(|it| machine.apply_batch(&it, bytes)),
            Payload::Marker(bytes) => match Marker::decode(bytes)? {
                Marker::Command(command) => machine.apply_command(&command).map(drop),
                _ => Ok(()),
            },
        })?;
        machine.advance(self.end());
        Ok(true)
    }

    /// The voters at the end of a log that can stand alone: one set, or two while they change.
    pub fn voters(&self) -> io::Result<Vec<BTreeSet<ReplicaId>>> {
        let Checkpoint { state, .. } = self.log.checkpoint();
        let mut voters = Vec::new();
        if !state.is_empty() {
            let mut image: SnapshotState = unpack(state).map_err(io::Error::other)?;
            voters = image.memberships.pop().map(|(_, it)| it.voters).unwrap_or_default();
        }
        self.visit(replay_start(self.log.checkpoint())?, |_, entry| {
            if Marker::is_members(&entry.payload)
                && let Marker::Members(members) = Marker::decode(entry.payload.bytes())?
            {
                voters = members.voters;
            }
            Ok(())
        })?;
        Ok(voters)
    }

    /// Reads and checks every entry that is still needed, and shows `see` the batches.
    pub fn scan(&self, mut see: impl FnMut(&Header, &[u8])) -> io::Result<()> {
        self.visit(self.base()?, |at, entry| match &entry.payload {
            Payload::Batch(bytes) => header_at(bytes, at).map(|header| see(&header, bytes)),
            Payload::Marker(_) => Ok(()),
        })
    }

    /// Copies the needed entries into a new log under `journal`, which must have no threads. `replace`
    /// may give another batch with the same offsets. The `appended` batches follow the last entry, in
    /// its term. The copy is durable, and can run only after [`StoppedLog::restart_alone`].
    pub fn copy_to(
        &self,
        journal: &Arc<Journal>,
        segment_bytes: u64,
        appended: Vec<Bytes>,
        replace: impl Fn(&Header) -> Option<Bytes>,
    ) -> io::Result<()> {
        let (mut copy, base) = (Log::open(journal.clone(), &self.group.directory())?, self.base()?);
        copy.save_vote(Vote::for_nobody(self.end().term))?;
        copy.save_checkpoint(Checkpoint { base, applied: base, ..Checkpoint::default() })?;
        run_until_synced(journal, synced(|done| copy.sync_state(done)))?;
        copy.align_with_checkpoint()?;
        let (mut run, mut run_bytes) = (Vec::new(), 0);
        self.visit(base, |at, entry| {
            let payload = match &entry.payload {
                Payload::Batch(bytes) => replace(&header_at(bytes, at)?).map(Payload::Batch),
                // The old members mean nothing to the new cluster.
                payload if Marker::is_members(payload) => {
                    Some(Payload::Marker(Marker::Blank.encode()))
                }
                Payload::Marker(_) => None,
            };
            run_bytes += entry.payload.bytes().len();
            run.push(Entry { term: entry.term, payload: payload.unwrap_or(entry.payload) });
            if run_bytes >= READ_BYTES {
                run_bytes = 0;
                copy.append(&std::mem::take(&mut run), segment_bytes)?;
            }
            Ok(())
        })?;
        let term = self.end().term;
        run.extend(appended.into_iter().map(|it| Entry { term, payload: Payload::Batch(it) }));
        copy.append(&run, segment_bytes)?;
        run_until_synced(journal, synced(|done| copy.sync(done)))
    }

    /// Makes `me` the only member, and `machine` the state at the log's end. `term` must be above every
    /// term that the Raft group has had. The restart is complete once that is the
    /// [`StoppedLog::checkpoint_term`].
    pub async fn restart_alone(
        mut self,
        me: ReplicaId,
        term: Term,
        machine: Bytes,
    ) -> io::Result<()> {
        let (base, log) = (self.base()?, &mut self.log);
        let term = term.max(log.vote().unwrap_or_default().term);
        log.save_vote(Vote::for_nobody(term))?;
        synced(|done| log.sync_state(done)).await?;
        // An entry of the new term also reaches any catch-up target that the log has.
        log.append(&[Entry { term, payload: Payload::Marker(Marker::Blank.encode()) }], u64::MAX)?;
        synced(|done| log.sync(done)).await?;
        let members = RaftMembers { voters: vec![[me].into()], ..RaftMembers::default() };
        let memberships = vec![(EntryId(base.term, base.index - 1), members)];
        let image = SnapshotState { memberships, through: EntryId::before(log.end()), machine };
        let (applied, state) = (log.end(), pack(&image).into());
        log.save_checkpoint(Checkpoint { base, applied, state, chunks: Vec::new() })?;
        synced(|done| log.sync_state(done)).await
    }

    /// Where the needed entries begin. The first entry never counts, so that a new member is sent a
    /// snapshot, and does not work out a state of its own from the old entries.
    fn base(&self) -> io::Result<Position> {
        let base = self.log.checkpoint().base;
        if base.index == 0 { self.log.position_at(1) } else { Ok(base) }
    }

    /// Shows `see` each entry from `at` on, with its index, first offset and own term.
    fn visit(
        &self,
        mut at: Position,
        mut see: impl FnMut(Position, Entry) -> io::Result<()>,
    ) -> io::Result<()> {
        while at.index < self.end().index {
            for entry in self.log.entries(at.index..self.end().index, READ_BYTES)? {
                let start = Position { term: entry.term, ..at };
                at = Position { index: at.index + 1, ..start };
                if let Payload::Batch(bytes) = &entry.payload {
                    at.offset = header_at(bytes, start)?.next_offset();
                }
                see(start, entry)?;
            }
        }
        Ok(())
    }
}

/// Serves the journal's syncs on the caller's thread.
fn run_until_synced(
    journal: &Journal,
    sync: impl Future<Output = io::Result<()>>,
) -> io::Result<()> {
    while !journal.is_idle() {
        journal.run_pending();
    }
    tokio::task::unconstrained(sync).now_or_never().ok_or(io::ErrorKind::WouldBlock)?
}
