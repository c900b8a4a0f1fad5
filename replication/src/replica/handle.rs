//! The [`Replica`] that callers hold: leadership, membership, syncing and releasing old entries.
//!
//! A future is compiled by each crate that polls it, so those that reach far into Raft are boxed.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use esker_host::IoMutex;
use esker_log::Log;
use esker_segment::Position;
use esker_types::{Offset, RaftGroup, Term};
use futures::future::BoxFuture;
use openraft::async_runtime::WatchReceiver;
use openraft::raft::linearizable_read::LinearizerOption;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::watch;

use super::caching::UnsyncedRecords;
use super::campaign::Refusals;
use super::core::{Core, synced};
use super::full_disks::FullFollowers;
use super::instance::InstanceState;
use super::settings::{TargetMembership, WritePolicy};
use crate::marker::{EntryId, Marker, RaftMembers};
use crate::raft::{self, Proposal};
use crate::{ProposalError, ReplicaId, Transport};

/// How long a leader waits for a majority to confirm it, and for Raft to let go of old entries.
const WAIT_MAX: Duration = Duration::from_secs(2);

/// The members as the driver last saw them, and what the layer above has asked of the driver.
#[derive(Default)]
pub(super) struct MembershipView {
    pub members: RaftMembers,
    /// No change of `members` is under way.
    pub members_are_settled: bool,
    pub target: TargetMembership,
    /// Hand over to the preferred leader without the usual wait.
    pub skips_preferred_leader_delay: bool,
    pub full_followers: FullFollowers,
    pub refusals: Refusals,
}

/// This node's member of one Raft group.
pub struct Replica {
    pub(super) group: RaftGroup,
    pub(super) transport: Arc<Transport>,
    pub(super) instance: IoMutex<InstanceState>,
    pub(super) core: Arc<Core>,
    pub(super) membership: Mutex<MembershipView>,
    pub(super) leading: watch::Sender<Option<Term>>,
    /// The proposals that have not been submitted yet. It is `Some` for as long as a task is
    /// submitting them. See [`super::proposals`].
    pub(super) proposals: Mutex<Option<Vec<(Term, Proposal)>>>,
    /// Held while Raft is told of direct appends. See [`super::direct`].
    pub(super) announcing: tokio::sync::Mutex<()>,
    /// The driver has exited, which it does when Raft stops.
    pub(super) driver_has_exited: AtomicBool,
    /// Since it was opened, the replica has led, or a leader has told it what is committed.
    pub(super) knows_commit_index: AtomicBool,
}

impl Replica {
    /// Stops taking part in the Raft group. With `keep`, the log is left synced and quick to open.
    pub fn close(&self, keep: bool) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            self.transport.unregister(self.group);
            self.leading.send_replace(None);
            self.stop().await;
            self.core.state.lock().abandon_waiters();
            // A timer for `flush.ms` must not sync a log that has been closed.
            self.core.state.lock().cached = UnsyncedRecords::default();
            self.core.wake.notify_one();
            let kept = if keep { self.core.last_checkpoint().await } else { Ok(()) };
            self.log().close();
            kept
        })
    }

    /// Whether Raft has stopped. After a storage error it stays so, until the log is opened again.
    /// The caller must not hold [`Replica::log`].
    pub fn has_stopped(&self) -> bool {
        self.driver_has_exited.load(Relaxed)
            || self.read_metrics(|it| it.running_state.is_err()).unwrap_or(true)
    }

    /// Stops the replica if the leader of `term` sends entries that conflict with entries committed
    /// here. That can happen after `write_caching` has lost a commit. Raft would either keep its
    /// own entries and diverge, or panic. It does not know of the entries that only the machine
    /// reflects, whose replacements would never be applied.
    pub(crate) async fn stop_if_contradicted(
        &self,
        term: Term,
        ids: impl IntoIterator<Item = EntryId>,
    ) {
        let through = self.core.state.lock().through;
        let committed = self.read_metrics(|metrics| {
            let in_log = metrics.local_committed.max(metrics.last_applied).map(EntryId::from);
            let is_heeded = term.0 >= metrics.current_term && metrics.running_state.is_ok();
            is_heeded.then_some([in_log, through])
        });
        let Some(committed) = committed.flatten() else { return };
        if ids.into_iter().any(|id| committed.iter().flatten().any(|last| id.displaces(*last))) {
            tracing::error!(log = %self.group, "the leader contradicts entries that were committed");
            self.stop().await;
        }
    }

    /// For reading. The entries past what the machine was told are not committed.
    pub fn log(&self) -> MappedMutexGuard<'_, Log> {
        MutexGuard::map(self.core.state.lock(), |state| &mut state.log)
    }

    /// Whether the machine has taken a leader's state, and some entries that led to it are not applied
    /// here yet. The state may then name entries that the log lacks, or has other versions of.
    pub fn is_state_ahead(&self) -> bool {
        let state = self.core.state.lock();
        state.is_state_ahead_of(state.applied)
    }

    /// What [`Replica::propose_data`] has stored in entry `index` of `log`.
    pub fn data(log: &Log, index: u64) -> io::Result<Bytes> {
        Marker::data(&log.entry(index)?.payload)
            .ok_or_else(|| io::Error::other(format!("entry {index} holds no data")))
    }

    pub fn set_policy(&self, policy: WritePolicy) {
        self.core.state.lock().policy = policy;
    }

    /// The term in which this replica leads, if it has applied an entry of that term and its node
    /// has heard from a majority within the last moment.
    pub fn leading(&self) -> Option<Term> {
        let term = *self.leading.borrow();
        // The pong that makes a peer fresh again may be the one that names another leader.
        term.filter(|_| self.membership.lock().members.has_quorum(|id| self.transport.is_fresh(id)))
            .filter(|term| !self.transport.is_outranked(self.group, *term))
    }

    /// Whether another voter could take over from this one.
    pub fn has_successor(&self) -> bool {
        let (transport, membership) = (&self.transport, self.membership.lock());
        membership.members.has_quorum(|id| transport.is_live(id))
            && membership.members.all().into_iter().any(|id| {
                membership.members.is_voter(id)
                    && transport.is_live(id)
                    && !transport.is_leaving(id)
            })
    }

    /// Follows [`Replica::leading`], a little behind it.
    pub fn watch_leading(&self) -> watch::Receiver<Option<Term>> {
        self.leading.subscribe()
    }

    /// Returns once the machine reflects all that any leader had committed before the call.
    pub fn confirm(&self) -> BoxFuture<'_, Result<(), ProposalError>> {
        Box::pin(async move {
            let confirming = async {
                if self.confirm_without_raft().await {
                    return Some(());
                }
                let instance = self.awake().await?;
                let round =
                    LinearizerOption::new(Some(Duration::ZERO), true).with_wait_timeout(WAIT_MAX);
                instance.raft.ensure_linearizable(round).await.ok().map(drop)
            };
            match tokio::time::timeout(WAIT_MAX, confirming).await {
                Ok(Some(())) => Ok(()),
                _ => Err(ProposalError::NotLeader),
            }
        })
    }

    /// Waits until everything applied so far is on `copies` voters. It is for callers that need
    /// more copies than a commit does.
    pub async fn wait_for_copies(&self, copies: usize) -> Result<(), ProposalError> {
        let index = self.core.state.lock().applied.index;
        let instance = self.awake().await.ok_or(ProposalError::Unknown)?;
        let mut metrics = instance.raft.metrics();
        loop {
            let holders = {
                let metrics = metrics.borrow_watched();
                let matched = metrics.replication.as_ref().ok_or(ProposalError::Unknown)?;
                let holds = |id: &ReplicaId| {
                    matched.get(id).copied().flatten().is_some_and(|last| last.index + 1 >= index)
                };
                metrics.membership_config.voter_ids().filter(holds).count()
            };
            if holders >= copies {
                return Ok(());
            }
            metrics.changed().await.map_err(|_| ProposalError::Unknown)?;
        }
    }

    /// Returns once this replica's entries are on its own disk, whatever its policy. After a
    /// failure the replica has stopped, so that nothing acts on entries that may not be durable.
    pub async fn sync(&self) -> io::Result<()> {
        let entries = synced(|done| self.log().sync(done));
        let result = entries.await;
        if let Err(error) = &result {
            tracing::error!(log = %self.group, %error, "a replica has stopped");
            self.stop().await;
            self.leading.send_replace(None);
            // The uploader runs only while the replica leads. This yield lets it be cancelled before
            // it can publish an edit that has been applied and not synced.
            tokio::task::yield_now().await;
        }
        result
    }

    /// Returns once a restart would find all that is applied now, without a leader's help.
    pub async fn checkpoint(&self) -> io::Result<()> {
        self.core.checkpoint().await
    }

    pub fn set_target_membership(&self, target: TargetMembership) {
        let old = std::mem::replace(&mut self.membership.lock().target, target.clone());
        if old != target {
            self.core.wake.notify_one();
        }
    }

    /// The voters, unless they are changing.
    pub fn voters(&self) -> Option<BTreeSet<ReplicaId>> {
        let membership = self.membership.lock();
        membership.members.voters.first().filter(|_| membership.members_are_settled).cloned()
    }

    /// Asks a leader to hand over to the preferred one now.
    pub fn transfer_to_preferred_leader(&self) {
        self.membership.lock().skips_preferred_leader_delay = true;
        self.core.wake.notify_one();
    }

    /// Says that the records below `offset` are safe elsewhere, or expired. From then on a replica
    /// that lacks them gets a snapshot in their place. The entries from `needed_index` on are not
    /// released, whatever their offsets.
    pub async fn release(&self, offset: Offset, needed_index: u64) -> io::Result<()> {
        if !self.has_released(offset) {
            self.raise_base(|at| at.offset <= offset && at.index <= needed_index).await?;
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
    pub fn evict(&self, until: Position) -> BoxFuture<'_, io::Result<()>> {
        Box::pin(async move {
            let base = self.raise_base(|at| at.index <= until.index).await?;
            let is_purged = self.core.state.lock().purged.index >= base.index;
            if !is_purged && let Some(instance) = self.awake().await {
                let last = raft::log_id_before(base);
                // If a leader steps down, openraft forgets a purge that it had deferred. It no longer
                // needs those entries, so they can still go.
                let wait = instance.raft.wait(Some(WAIT_MAX));
                let let_go = wait.metrics(
                    |it| it.purged >= last || it.replication.is_none() && it.snapshot >= last,
                    "purge",
                );
                if let (Ok(_), Some(last)) = (let_go.await, last) {
                    self.core.state.lock().purge(last.index)?;
                }
            }
            self.core.checkpoint().await?;
            let _guard = self.core.checkpointing.lock().await;
            let segments = self.log().evict(until.index)?;
            esker_host::spawn_blocking(|| drop(segments));
            Ok(())
        })
    }

    async fn raise_base(&self, holds: impl Fn(&Position) -> bool) -> io::Result<Position> {
        let wanted = {
            let state = self.core.state.lock();
            state.log.last_position(|at| at.index <= state.applied.index && holds(at))?
        };
        if let Some(base) = self.raise_base_if_dormant(wanted) {
            return Ok(base);
        }
        let Some(instance) = self.awake().await else { return Ok(self.core.state.lock().base) };
        // A snapshot must not be ahead of what Raft has applied.
        let is_known = self.await_raft_applied(wanted).await;
        let base = {
            let state = &mut *self.core.state.lock();
            if is_known && wanted.index > state.base.index {
                state.base = wanted;
            }
            state.base
        };
        instance.raft.trigger().snapshot().await.ok();
        Ok(base)
    }

    /// Does nothing unless this replica leads.
    pub(super) async fn send_heartbeat(&self) {
        if self.read_metrics(|it| it.state.is_leader()) == Some(true)
            && let Some(instance) = self.awake().await
        {
            self.expect_answers();
            instance.raft.trigger().heartbeat().await.ok();
        }
    }

    pub(crate) fn wake_driver(&self) {
        self.core.wake.notify_one();
    }
}
