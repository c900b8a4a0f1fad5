//! One node's member of one group.

mod applier;
mod caching;
mod campaign;
mod core;
mod flushes;
mod leadership;
mod proposals;
mod repair;
mod steward;
mod store;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use esker_log::{Checkpoint, Journal, Log, Vote};
use esker_segment::envelope::pack;
use esker_segment::{Damage, Entry, Offset, Payload, Position, Term};
use futures::future::BoxFuture;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::linearizable_read::LinearizerOption;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::watch;

use self::caching::Cached;
pub use self::caching::FlushLimits;
use self::core::{Core, synced};
use self::proposals::Gathering;
use crate::marker::{EntryId, Image, Marker, Members};
use crate::mesh::Dialer;
use crate::raft::{self, Raft};
use crate::{GroupId, Machine, Mesh, ReplicaId};

pub use applier::Applier;
pub use proposals::{Fault, Outcome, Receipt};
pub use repair::{Memory, Wreck};

/// How long a leader waits for a majority to confirm it, and for Raft to let go of old entries.
const PATIENCE: Duration = Duration::from_secs(2);

/// How a replica writes its log.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub segment_bytes: u64,
    /// Count a batch as stored once it is in the page cache.
    pub write_caching: bool,
    pub flush_limits: FlushLimits,
}

/// The members that a group should have. Its leader works towards them, one safe step at a time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Goal {
    /// The first is the preferred leader.
    pub voters: Vec<ReplicaId>,
    pub learners: Vec<ReplicaId>,
    /// It may be out of date, so it ranks candidates and changes no members.
    pub provisional: bool,
}

/// How a log begins, if it has no entry yet.
#[derive(Clone, Debug, Default)]
pub struct Founding {
    /// A replica that is not among them waits for a leader to take it in.
    pub voters: Vec<ReplicaId>,
    /// The term and offset to go on from, and the machine's state there.
    pub origin: Option<(Term, Offset, Bytes)>,
}

impl Founding {
    async fn begin(self, log: &mut Log, policy: Policy) -> io::Result<()> {
        let members =
            Members { voters: vec![self.voters.into_iter().collect()], ..Members::default() };
        let Some((term, offset, machine)) = self.origin else {
            let payload = Payload::Marker(Marker::Members(members).encode());
            return log.append(&[Entry { term: Term(0), payload }], policy.segment_bytes);
        };
        log.save_vote(Vote::for_nobody(term))?;
        let base = Position { index: 1, term, offset };
        log.save_checkpoint(first_checkpoint(members, base, machine))?;
        synced(|done| log.sync_state(done)).await?;
        log.rebase()
    }
}

/// For a log that begins at `base`, and has no entry.
fn first_checkpoint(members: Members, base: Position, machine: Bytes) -> Checkpoint {
    let first = EntryId(base.term, base.index - 1);
    let image = Image { memberships: vec![(first, members)], through: Some(first), machine };
    Checkpoint { base, applied: base, state: pack(&image).into() }
}

/// What the steward last saw, and what it is asked for.
#[derive(Default)]
struct Standing {
    members: Members,
    /// No change of `members` is under way.
    members_are_settled: bool,
    goal: Goal,
    /// Hand over to the preferred leader without the usual wait.
    hurry: bool,
}

pub struct Replica {
    group: GroupId,
    mesh: Arc<Mesh>,
    pub(crate) raft: Raft,
    core: Arc<Core>,
    standing: Mutex<Standing>,
    leading: watch::Sender<Option<Term>>,
    gathering: Gathering,
    /// The steward has left, as it does when Raft ends.
    is_deserted: AtomicBool,
    /// Since it was opened, it has led or a leader has told it what is committed.
    pub(crate) is_informed: AtomicBool,
}

impl Replica {
    /// Opens the group's log, or makes it. After an error that is [`Damage`], see [`Wreck`].
    ///
    /// The future is boxed so that Raft is compiled here alone, and not again by each caller.
    pub fn open<'a>(
        mesh: &'a Arc<Mesh>,
        journal: &'a Arc<Journal>,
        group: GroupId,
        machine: Arc<dyn Machine>,
        policy: Policy,
        goal: Goal,
        founding: Founding,
    ) -> BoxFuture<'a, io::Result<Arc<Replica>>> {
        Box::pin(Self::start(mesh, journal, group, machine, policy, goal, founding))
    }

    async fn start(
        mesh: &Arc<Mesh>,
        journal: &Arc<Journal>,
        group: GroupId,
        machine: Arc<dyn Machine>,
        policy: Policy,
        goal: Goal,
        founding: Founding,
    ) -> io::Result<Arc<Replica>> {
        // After a crash, this reads all that was written since the last checkpoint.
        let journal = journal.clone();
        let opening = esker_host::spawn_blocking(move || Log::open(journal, &group.directory()));
        let mut log = opening.await??;
        if log.vote().is_some() {
            // A killed process leaves unsynced writes in the page cache, and Raft takes all that it
            // finds as promised.
            let entries = synced(|done| log.sync(done));
            synced(|done| log.sync_state(done)).await?;
            entries.await?;
        }
        if log.end().index == 0 && log.debt().is_none() && founding.voters.contains(&mesh.me()) {
            founding.begin(&mut log, policy).await?;
        }
        let core = Arc::new(Core::new(log, machine, policy)?);
        let (store, applier) = (store::Store(core.clone()), Applier(core.clone()));
        let dialer = Dialer { mesh: mesh.clone(), group };
        let raft = Raft::new(mesh.me(), raft::CONFIG.clone(), dialer, store, applier).await;
        let raft = raft.map_err(|error| {
            core.state.lock().first_damage().map_or_else(|| io::Error::other(error), Damage::into)
        })?;
        let standing = Standing { goal, ..Standing::default() };
        let replica = Arc::new(Replica {
            group,
            mesh: mesh.clone(),
            raft,
            core,
            standing: Mutex::new(standing),
            leading: watch::Sender::new(None),
            gathering: Gathering::new(),
            is_deserted: AtomicBool::new(false),
            is_informed: AtomicBool::new(false),
        });
        mesh.register(group, replica.clone());
        tokio::spawn(steward::run(replica.clone()));
        Ok(replica)
    }

    /// Stops taking part in the group. With `keep`, the log is left synced and quick to open.
    pub async fn close(&self, keep: bool) -> io::Result<()> {
        self.mesh.unregister(self.group);
        self.leading.send_replace(None);
        self.raft.shutdown().await.ok();
        self.core.state.lock().abandon_waiters();
        // A timer for `flush.ms` must not sync a log that has been closed.
        self.core.state.lock().cached = Cached::default();
        self.core.attention.notify_one();
        let kept = if keep { self.core.checkpoint().await } else { Ok(()) };
        self.log().close();
        kept
    }

    /// Has Raft stop, as a storage error does.
    pub async fn stop(&self) {
        self.raft.shutdown().await.ok();
    }

    /// Whether Raft has stopped. After a storage error it stays so, until the log is opened again.
    pub fn has_stopped(&self) -> bool {
        self.is_deserted.load(Relaxed)
            || self.raft.metrics().borrow_watched().running_state.is_err()
    }

    /// Stops if the leader of `term` names entries in the place of those that are committed here,
    /// as after a commit that `write_caching` has lost. Raft would keep its own and differ, or panic.
    pub(crate) async fn stop_if_contradicted(
        &self,
        term: Term,
        ids: impl IntoIterator<Item = EntryId>,
    ) {
        let committed = {
            let metrics = self.raft.metrics();
            let metrics = metrics.borrow_watched();
            (metrics.local_committed.max(metrics.last_applied))
                .filter(|_| term.0 >= metrics.current_term && metrics.running_state.is_ok())
        };
        if committed.is_some_and(|last| ids.into_iter().any(|id| id.displaces(last.into()))) {
            tracing::error!(log = %self.group, "the leader contradicts entries that were committed");
            self.stop().await;
        }
    }

    /// For reading. The entries past what the machine was told are not committed.
    pub fn log(&self) -> MappedMutexGuard<'_, Log> {
        MutexGuard::map(self.core.state.lock(), |state| &mut state.log)
    }

    pub fn set_policy(&self, policy: Policy) {
        self.core.state.lock().policy = policy;
    }

    /// The term in which this replica leads, if it has applied an entry of that term and its node
    /// has heard from a majority within the last moment.
    pub fn leading(&self) -> Option<Term> {
        let term = *self.leading.borrow();
        // The pong that makes a peer fresh again may be the one that names another leader.
        term.filter(|_| self.standing.lock().members.has_quorum(|id| self.mesh.is_fresh(id)))
            .filter(|term| !self.mesh.is_outranked(self.group, *term))
    }

    /// Whether another voter could take over from this one.
    pub fn has_successor(&self) -> bool {
        let (mesh, standing) = (&self.mesh, self.standing.lock());
        standing.members.has_quorum(|id| mesh.is_live(id))
            && standing
                .members
                .all()
                .into_iter()
                .any(|id| standing.members.is_voter(id) && mesh.is_live(id) && !mesh.is_leaving(id))
    }

    /// Follows [`Replica::leading`], a little behind it.
    pub fn watch_leading(&self) -> watch::Receiver<Option<Term>> {
        self.leading.subscribe()
    }

    /// Returns once the machine reflects all that any leader had committed before the call.
    pub async fn confirm(&self) -> Result<(), Fault> {
        let round = LinearizerOption::new(Some(Duration::ZERO), true).with_wait_timeout(PATIENCE);
        match tokio::time::timeout(PATIENCE, self.raft.ensure_linearizable(round)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(Fault::NotLeader),
        }
    }

    /// Returns once all that is applied now is on `copies` voters, where a commit asks for fewer.
    pub async fn spread_to(&self, copies: usize) -> Result<(), Fault> {
        let (index, mut metrics) = (self.core.state.lock().applied.index, self.raft.metrics());
        loop {
            let holders = {
                let metrics = metrics.borrow_watched();
                let matched = metrics.replication.as_ref().ok_or(Fault::Unknown)?;
                let holds = |id: &ReplicaId| {
                    matched.get(id).copied().flatten().is_some_and(|last| last.index + 1 >= index)
                };
                metrics.membership_config.voter_ids().filter(holds).count()
            };
            if holders >= copies {
                return Ok(());
            }
            metrics.changed().await.map_err(|_| Fault::Unknown)?;
        }
    }

    /// Returns once this replica's entries are on its own disk, whatever its policy.
    pub async fn sync(&self) -> io::Result<()> {
        let entries = synced(|done| self.log().sync(done));
        entries.await
    }

    /// Returns once a restart would find all that is applied now, without a leader's help.
    pub async fn checkpoint(&self) -> io::Result<()> {
        self.core.checkpoint().await
    }

    pub fn set_goal(&self, goal: Goal) {
        let old = std::mem::replace(&mut self.standing.lock().goal, goal.clone());
        if old != goal {
            self.core.attention.notify_one();
        }
    }

    /// The voters, unless they are changing.
    pub fn voters(&self) -> Option<BTreeSet<ReplicaId>> {
        let standing = self.standing.lock();
        standing.members.voters.first().filter(|_| standing.members_are_settled).cloned()
    }

    /// Asks a leader to hand over to the preferred one now.
    pub fn hurry(&self) {
        self.standing.lock().hurry = true;
        self.core.attention.notify_one();
    }

    /// Says that the records below `offset` are safe elsewhere, or expired. From then on a replica
    /// that lacks them gets a snapshot in their place.
    pub async fn release(&self, offset: Offset) -> io::Result<()> {
        if !self.has_released(offset) {
            self.raise_base(|at| at.offset <= offset).await?;
            let state = &mut *self.core.state.lock();
            state.released = offset.min(state.applied.offset);
        }
        Ok(())
    }

    pub fn has_released(&self, offset: Offset) -> bool {
        let state = self.core.state.lock();
        offset <= state.released.max(state.base.offset)
    }

    /// Releases the entries before `until`, and removes the sealed segments that end by there. It
    /// removes fewer while a follower is still being sent them.
    pub async fn evict(&self, until: Position) -> io::Result<()> {
        let base = self.raise_base(|at| at.index <= until.index).await?;
        let last = raft::log_id_before(base);
        // openraft forgets a purge that a leader has put off, if it steps down. It has no more use
        // for the entries all the same.
        let wait = self.raft.wait(Some(PATIENCE));
        let let_go = wait.metrics(
            |it| it.purged >= last || it.replication.is_none() && it.snapshot >= last,
            "purge",
        );
        if let (Ok(_), Some(last)) = (let_go.await, last) {
            self.core.state.lock().purge(last.index)?;
        }
        self.core.checkpoint().await?;
        let _turn = self.core.checkpointing.lock().await;
        let segments = self.log().evict(until.index)?;
        esker_host::spawn_blocking(|| drop(segments));
        Ok(())
    }

    async fn raise_base(&self, holds: impl Fn(&Position) -> bool) -> io::Result<Position> {
        let base = {
            let state = &mut *self.core.state.lock();
            let base =
                state.log.last_position(|at| at.index <= state.applied.index && holds(at))?;
            if base.index > state.base.index {
                state.base = base;
            }
            state.base
        };
        self.raft.trigger().snapshot().await.ok();
        Ok(base)
    }

    pub(crate) fn call_attention(&self) {
        self.core.attention.notify_one();
    }
}
