//! What a replica's log store, state machine and callers share, under one lock.
//!
//! These invariants are asserted after each change. In Raft indexes:
//!
//! - `purged <= base <= applied <= log.end()`: nothing is given up before a snapshot stands for it,
//!   and no snapshot stands for an entry that is not applied.
//! - The entries in `unapplied` are the log's last, and none of them is applied.
//! - The term of the vote never goes back.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use esker_host::IoMutex;
use esker_log::{Checkpoint, Log, Sequence};
use esker_segment::batch::{self, Header};
use esker_segment::{Damage, Entry, Payload, Position};
use esker_types::envelope::pack;
use esker_types::{Offset, Term};
use tokio::sync::{Notify, oneshot};

use super::cached_checkpoints::CachedCheckpoints;
use super::caching::UnsyncedRecords;
use super::flushes::Flushes;
use super::large_state::{replay_start, restore_machine};
use super::settings::WritePolicy;
use crate::marker::{EntryId, Marker, RaftMembers, SnapshotState};
use crate::raft::{DirectPause, Reply, Vote};
use crate::{Outcome, ProposalError, ReplicaId, StateMachine};

pub struct Core {
    pub machine: Arc<dyn StateMachine>,
    pub state: IoMutex<ReplicaState>,
    pub flushes: Flushes,
    /// Held while a checkpoint is made durable, so that an older one never lands on a newer.
    pub checkpointing: tokio::sync::Mutex<()>,
    /// Wakes the driver.
    pub wake: Notify,
    /// The driver wants to be woken by the next entry, because it has no timer that will do
    /// instead.
    pub wake_on_next_entry: AtomicBool,
}

pub struct ReplicaState {
    pub me: ReplicaId,
    pub log: Log,
    pub policy: WritePolicy,
    pub cached: UnsyncedRecords,
    pub cached_checkpoints: CachedCheckpoints,
    pub vote: Option<Vote>,
    /// Raft asks for no entry before this.
    pub purged: Position,
    /// The position at which a follower's log resumes after it installs a snapshot.
    pub base: Position,
    /// The layer above has reported that the records below this offset are safe elsewhere. The
    /// offset may lie inside the batch at `base`.
    pub released: Offset,
    pub applied: Position,
    pub memberships: Vec<(EntryId, RaftMembers)>,
    /// The last entry that the machine reflects.
    pub through: Option<EntryId>,
    /// The log's last entries, so that applying them and sending them reads no file.
    pub unapplied: VecDeque<Unapplied>,
    pub direct: DirectAppends,
    /// The first index of the last read for a follower that met damage.
    pub unsendable_index: Option<u64>,
    /// Rises each time that the replica gives up its Raft instance. See [`super::instance`].
    pub instance_number: u64,
    /// The last checkpoint had no room for the snapshot file that was due, and that has been logged.
    pub lacks_snapshot_room: bool,
}

/// See [`super::direct`].
#[derive(Default)]
pub struct DirectAppends {
    /// The term of the last direct append.
    pub term: Term,
    /// How many entries at the log's end Raft has not passed to the log store yet.
    pub ahead_of_raft: u64,
    /// How many of those have not been passed to Raft.
    pub unannounced: u64,
    pub pause: DirectPause,
    /// The index after the last entry that changes the members.
    pub members_end_index: u64,
    /// The replica is stopping, or its log has failed.
    pub is_stopped: bool,
}

pub struct Unapplied {
    /// A batch is kept whole only while its proposer waits. Otherwise it is cut to its header, so
    /// that it does not hold a network buffer that the message which commits it may need.
    pub entry: Entry,
    pub waiter: Option<Waiter>,
}

pub struct Waiter {
    reply: Option<Reply>,
    /// Why a blank entry stands in place of the proposer's batch.
    pub declined: Option<Sequence>,
}

impl Waiter {
    pub fn new(reply: Reply, declined: Option<Sequence>) -> Waiter {
        Waiter { reply: Some(reply), declined }
    }

    pub fn answer(mut self, outcome: Outcome) {
        if let Some(reply) = self.reply.take() {
            reply.send(Ok(outcome)).ok();
        }
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if let Some(reply) = self.reply.take() {
            reply.send(Err(ProposalError::Unknown)).ok();
        }
    }
}

impl Unapplied {
    pub fn new(entry: &Entry, waiter: Option<Waiter>) -> Unapplied {
        let payload = match &entry.payload {
            Payload::Batch(bytes) if waiter.is_none() => {
                Payload::Batch(batch::part_to_apply(bytes))
            }
            payload => payload.clone(),
        };
        Unapplied { entry: Entry { term: entry.term, payload }, waiter }
    }

    fn is_whole(&self) -> bool {
        self.waiter.is_some() || matches!(self.entry.payload, Payload::Marker(_))
    }
}

/// `bytes`' header as it is, or will be, stamped at `at`.
pub fn header_at(bytes: &[u8], at: Position) -> io::Result<Header> {
    let header = Header::parse(bytes).map_err(io::Error::other)?;
    Ok(Header { base_offset: at.offset, leader_epoch: at.term.0 as i32, ..header })
}

/// Starts a sync, and gives a future of its result.
pub fn synced(
    start: impl FnOnce(Box<dyn FnOnce(io::Result<()>) + Send>),
) -> impl Future<Output = io::Result<()>> + 'static {
    let (done, result) = oneshot::channel();
    start(Box::new(move |result| drop(done.send(result))));
    async move { result.await.map_err(io::Error::other)? }
}

impl Core {
    /// The log's checkpoint must be durable. `resumed` stands in for it: see [`Log::resume`].
    pub fn new(
        me: ReplicaId,
        log: Log,
        resumed: Option<Checkpoint>,
        machine: Arc<dyn StateMachine>,
        policy: WritePolicy,
    ) -> io::Result<Core> {
        let checkpoint = resumed.as_ref().unwrap_or(log.checkpoint());
        let (base, applied) = (checkpoint.base, replay_start(checkpoint)?);
        let vote = log.vote().map(|vote| Vote::new(vote.term.0, vote.candidate.into()));
        let SnapshotState { memberships, through, .. } =
            restore_machine(&log, checkpoint, &*machine)?;
        let unapplied = VecDeque::new();
        let mut state = ReplicaState {
            me,
            log,
            policy,
            cached: UnsyncedRecords::default(),
            cached_checkpoints: CachedCheckpoints::default(),
            vote,
            purged: base,
            base,
            released: base.offset,
            applied,
            memberships,
            through,
            unapplied,
            direct: DirectAppends::default(),
            unsendable_index: None,
            instance_number: 0,
            lacks_snapshot_room: false,
        };
        state.replay_to_checkpoint(&*machine)?;
        machine.advance(state.applied);
        if machine.clone().large_state().is_some() {
            // A replica that waits for a snapshot writes no checkpoint, and needs the room.
            state.remove_unused_snapshot_files();
        }
        Ok(Core {
            machine,
            state: IoMutex::new(state),
            flushes: Flushes::default(),
            checkpointing: tokio::sync::Mutex::default(),
            wake: Notify::new(),
            wake_on_next_entry: AtomicBool::new(false),
        })
    }

    /// Wakes the driver if it has asked to hear of the next entry.
    pub fn notify_of_entry(&self) {
        if self.wake_on_next_entry.swap(false, Ordering::SeqCst) {
            self.wake.notify_one();
        }
    }

    pub fn image(&self, state: &ReplicaState) -> SnapshotState {
        let machine = self.machine.encode().into();
        SnapshotState { memberships: state.memberships.clone(), through: state.through, machine }
    }

    /// A checkpoint of all that is applied, for a machine that has no large state.
    pub fn encode_checkpoint(&self, state: &ReplicaState) -> Checkpoint {
        let (machine, chunks) = self.machine.encode_checkpoint();
        let (memberships, through) = (state.memberships.clone(), state.through);
        let image = pack(&SnapshotState { memberships, through, machine: machine.into() });
        Checkpoint { base: state.purged, applied: state.applied, state: image.into(), chunks }
    }

    /// What a follower is sent. The leader takes the follower's log to resume at `base`.
    pub async fn snapshot(&self, base: Position) -> io::Result<SnapshotState> {
        let encoding = {
            let state = self.state.lock();
            if state.base != base {
                return Err(io::Error::other("more entries were released meanwhile"));
            }
            match self.machine.clone().large_state() {
                Some(machine) => state.start_encoding(&*machine),
                None => return Ok(self.image(&state)),
            }
        };
        Ok(encoding.await?)
    }

    /// Records how far the log is applied and durable, so that recovery starts there and what Raft
    /// has purged can be evicted.
    pub async fn checkpoint(&self) -> io::Result<()> {
        let _guard = self.checkpointing.lock().await;
        if let Some(machine) = self.machine.clone().large_state() {
            return Box::pin(self.checkpoint_large(machine)).await;
        }
        let (checkpoint, entries) = {
            let mut state = self.state.lock();
            let checkpoint = state.is_ahead_of_checkpoint().then(|| self.encode_checkpoint(&state));
            let synced = synced(|done| match checkpoint {
                // A leader can commit and apply an entry that only its followers have synced.
                Some(_) => state.log.sync(done),
                // The last checkpoint may have been written, but never synced.
                None => state.log.sync_state(done),
            });
            (checkpoint, synced)
        };
        entries.await?;
        let Some(checkpoint) = checkpoint else { return Ok(()) };
        self.save(checkpoint).await
    }

    pub async fn save(&self, checkpoint: Checkpoint) -> io::Result<()> {
        let saved = {
            let log = &mut self.state.lock().log;
            log.save_checkpoint(checkpoint)?;
            synced(|done| log.sync_state(done))
        };
        saved.await
    }
}

impl ReplicaState {
    pub fn assert_invariants(&self) {
        let indexes = [self.purged.index, self.base.index, self.applied.index];
        let (end, unapplied) = (self.log.end().index, self.unapplied.len() as u64);
        assert!(indexes.is_sorted(), "purged, base and applied are out of order: {indexes:?}");
        assert!(
            self.applied.index + unapplied <= end,
            "{} applied and {unapplied} unapplied entries are more than the log's {end}",
            self.applied.index
        );
    }

    /// Whether this replica is its Raft group's only member. Ask only a leader that serves: others
    /// may not have applied a change of members that their log was opened with.
    pub fn is_alone(&self) -> bool {
        self.direct.members_end_index <= self.applied.index
            && self.memberships.last().is_some_and(|(_, members)| members.is_only(self.me))
    }

    /// Whether the machine reflects entries from `position` on, which a leader's state has brought.
    pub fn is_state_ahead_of(&self, position: Position) -> bool {
        self.through > EntryId::before(position)
    }

    pub fn is_ahead_of_checkpoint(&self) -> bool {
        let checkpoint = self.log.checkpoint();
        (checkpoint.base, checkpoint.applied) != (self.purged, self.applied)
    }

    /// Gives up the entries through the one at `index`.
    pub fn purge(&mut self, index: u64) -> io::Result<()> {
        if index >= self.purged.index {
            self.purge_to(self.log.position_at(index + 1)?);
        }
        Ok(())
    }

    /// Gives up the entries before `position`.
    pub fn purge_to(&mut self, position: Position) {
        self.purged = position;
        let superseded = self.memberships.partition_point(|(id, _)| id.1 < position.index);
        self.memberships.drain(..superseded.saturating_sub(1));
        self.assert_invariants();
    }

    /// Finds the damage behind a storage error, since openraft passes on only an error's text.
    pub fn first_damage(&self) -> Option<Damage> {
        self.log.span(*self.log.suspects().first()?)?.check().err()
    }

    /// The index of the first of `unapplied`.
    pub fn unapplied_start(&self) -> u64 {
        self.log.end().index - self.unapplied.len() as u64
    }

    /// Some of the entries in `indexes`, from the first on: about `size_bytes_max` of them.
    pub fn entries(&self, indexes: Range<u64>, size_bytes_max: usize) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        if let Some(skipped) = indexes.start.checked_sub(self.unapplied_start()) {
            let held = self.unapplied.iter().skip(skipped as usize).take(indexes.clone().count());
            let mut size_bytes = 0;
            for unapplied in held {
                if !unapplied.is_whole() || size_bytes >= size_bytes_max {
                    break;
                }
                size_bytes += unapplied.entry.payload.bytes().len();
                entries.push(unapplied.entry.clone());
            }
        }
        if entries.is_empty() { self.log.entries(indexes, size_bytes_max) } else { Ok(entries) }
    }

    /// Tells every waiting proposer that the outcome is unknown.
    pub fn abandon_waiters(&mut self) {
        for unapplied in self.unapplied.iter_mut().filter(|unapplied| unapplied.waiter.is_some()) {
            *unapplied = Unapplied::new(&unapplied.entry, None);
        }
    }

    /// Applies the entry at `self.applied`.
    pub fn apply(&mut self, entry: &Entry, machine: &dyn StateMachine) -> io::Result<Outcome> {
        let id = EntryId(entry.term, self.applied.index);
        let is_new = Some(id) > self.through;
        let mut next = Position { index: id.1 + 1, term: id.0, ..self.applied };
        let outcome = match &entry.payload {
            Payload::Batch(bytes) => {
                let header = header_at(bytes, self.applied)?;
                if is_new {
                    machine.apply_batch(&header, bytes);
                }
                next.offset = header.next_offset();
                Outcome::Stored(header.base_offset)
            }
            Payload::Marker(bytes) => match Marker::decode(bytes)? {
                Marker::Command(command) if is_new => {
                    Outcome::Answered(machine.apply_command(&command)?)
                }
                Marker::Members(members) if is_new => {
                    self.memberships.push((id, members));
                    Outcome::Answered(Bytes::new())
                }
                Marker::Data(_) => Outcome::DataAt(id.1),
                _ => Outcome::Answered(Bytes::new()),
            },
        };
        self.applied = next;
        self.through = self.through.max(Some(id));
        Ok(outcome)
    }
}
