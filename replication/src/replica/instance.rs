//! A replica's openraft instance, which an idle partition gives up.
//!
//! An instance takes most of a replica's memory. A replica without one is **dormant**. It keeps its
//! log open, its machine, its driver and its claim to lead, and [wakes](super::waking) when Raft is
//! next needed. To Raft, that is a member whose messages were slow: it forgets no vote and no entry.
//!
//! A replica goes dormant only when nobody holds the instance, and Raft and the log agree on
//! everything. The old instance takes a moment to stop, and the log store refuses its writes meanwhile.
//!
//! The lock on [`InstanceState`] is taken before the one on [`ReplicaState`].

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_host::on_behalf_of;
use esker_segment::Position;
use esker_types::RaftGroup;
use futures::FutureExt;
use openraft::RaftMetrics;
use openraft::async_runtime::WatchReceiver;
use openraft::errors::Fatal;
use openraft::metrics::RaftServerMetrics;
use openraft::type_config::alias::WatchReceiverOf;
use tokio::sync::watch;
use tokio::time::Instant;

use super::applier::{Applier, Raft};
use super::core::{Core, ReplicaState};
use super::handle::Replica;
use super::store::LogStore;
use super::waking::{Dormant, Waking, WakingNetwork, holds_all};
use crate::marker::RaftMembers;
use crate::raft::{self, Types, Vote};
use crate::transport::{RaftNetwork, thread_number};
use crate::{ReplicaId, Transport};

/// openraft waits this long for the answer to a heartbeat.
const ANSWER_WAIT: Duration = Duration::from_secs(2);

pub struct Instance {
    pub raft: Raft,
    /// `None` in the instance that the replica was opened with.
    waking: Option<Arc<Waking>>,
}

enum Phase {
    Running(Arc<Instance>),
    Dormant(Box<Dormant>),
    /// The replica was stopped while it was dormant, or could not wake.
    Stopped,
}

pub struct InstanceState {
    phase: Phase,
    uses: u64,
    used_at: Instant,
    /// A heartbeat or a pre-vote may be answered until then.
    answers_due_at: Instant,
}

impl Instance {
    pub async fn start(
        transport: &Arc<Transport>,
        group: RaftGroup,
        core: &Arc<Core>,
        waking: Option<Arc<Waking>>,
    ) -> Result<Instance, Fatal<Types>> {
        let leads = waking.as_ref().is_some_and(|it| it.dormant.metrics.state.is_leader());
        let config = if leads { raft::WAKING_LEADER_CONFIG.clone() } else { raft::CONFIG.clone() };
        let (store, applier) = (LogStore::new(core.clone(), waking.clone()), Applier(core.clone()));
        let network = RaftNetwork { transport: transport.clone(), group };
        let network = WakingNetwork { network, waking: waking.clone() };
        let raft = Raft::new(transport.me(), config, network, store, applier);
        let raft = on_behalf_of(transport.threads.get(thread_number(group)), raft).await?;
        Ok(Instance { raft, waking })
    }

    fn waking(&self) -> Option<&Waking> {
        self.waking.as_deref().filter(|waking| !waking.is_over())
    }
}

impl InstanceState {
    pub fn new(instance: Instance) -> InstanceState {
        let (phase, now) = (Phase::Running(Arc::new(instance)), Instant::now());
        InstanceState { phase, uses: 0, used_at: now, answers_due_at: now }
    }
}

impl ReplicaState {
    /// Whether an instance with this vote and this last state can be made again from the log.
    fn agrees_with(&self, vote: Vote, Dormant { metrics, log_ids }: &Dormant) -> bool {
        let last = raft::log_id_before(self.log.end());
        let stored_members = raft::membership_at(&self.memberships, self.applied);
        let members = RaftMembers::from(metrics.membership_config.membership());
        let has_begun_term = self.applied.term.0 == vote.leader_id.term;
        let is_established = has_begun_term
            && members.is_voter(self.me)
            && members.has_quorum(|id| holds_all(metrics, id));
        // Each proposal on its way to the log, and each peer's request, holds a pause.
        let is_unused = Arc::strong_count(&self.direct.pause) == 1
            && self.direct.ahead_of_raft == 0
            && !self.direct.is_stopped;
        is_unused
            && metrics.running_state.is_ok()
            && !metrics.state.is_candidate()
            && (is_established || !metrics.state.is_leader())
            && (self.vote, metrics.vote) == (Some(vote), vote)
            && last.is_some()
            && self.applied == self.log.end()
            && (log_ids.last().copied(), metrics.last_applied) == (last, last)
            && members.voters.len() == 1
            && members == RaftMembers::from(stored_members.membership())
    }
}

impl Replica {
    /// Wakes the replica if need be. It stays awake while the result is held. Returns `None` if it has
    /// stopped, but may also return an instance that has.
    ///
    /// A follower's call never waits, so its leader's appends reach Raft in order.
    pub(super) async fn awake(&self) -> Option<Arc<Instance>> {
        let instance = self.use_instance()?;
        if let Some(waking) = instance.waking().filter(|it| it.dormant.metrics.state.is_leader())
            && !waking.wait().await
        {
            return None;
        }
        Some(instance)
    }

    fn use_instance(&self) -> Option<Arc<Instance>> {
        let current = &mut *self.instance.lock();
        current.uses += 1;
        current.used_at = Instant::now();
        if let Phase::Running(instance) = &current.phase {
            return Some(instance.clone());
        }
        let Phase::Dormant(dormant) = std::mem::replace(&mut current.phase, Phase::Stopped) else {
            return None;
        };
        self.transport.dormant_replicas.fetch_sub(1, Relaxed);
        let Some(instance) = self.start_waking(*dormant) else {
            tracing::error!(log = %self.group, "a replica has stopped, because it can't wake");
            self.core.state.lock().direct.is_stopped = true;
            self.wake_driver();
            return None;
        };
        current.phase = Phase::Running(instance.clone());
        Some(instance)
    }

    fn start_waking(&self, dormant: Dormant) -> Option<Arc<Instance>> {
        let role = if dormant.metrics.state.is_leader() { "leader" } else { "follower" };
        tracing::debug!(log = %self.group, "a {role} wakes");
        self.transport.wakes.fetch_add(1, Relaxed);
        let (end_waking, is_over) = watch::channel(false);
        let waking = Arc::new(Waking { dormant, is_over });
        // All that Raft asks of the log store is in memory, so there is nothing to wait for.
        let starting =
            Instance::start(&self.transport, self.group, &self.core, Some(waking.clone()));
        let instance = tokio::task::unconstrained(Box::pin(starting)).now_or_never()?.ok()?;

        let (wait, core) = (instance.raft.wait(None), self.core.clone());
        self.transport.threads.get(thread_number(self.group)).spawn(async move {
            let has_ended = move |it: &RaftMetrics<Types>| {
                it.running_state.is_err() || waking.is_restored_in(it)
            };
            if wait.metrics(has_ended, "wake").await.is_ok_and(|it| it.running_state.is_ok()) {
                end_waking.send_replace(true);
            }
            core.wake.notify_one();
        });
        Some(Arc::new(instance))
    }

    /// Reads what Raft last reported, and does not wake the replica. `None` means that it has stopped.
    pub(super) fn read_metrics<T>(&self, read: impl FnOnce(&RaftMetrics<Types>) -> T) -> Option<T> {
        let current = self.instance.lock();
        let instance = match &current.phase {
            Phase::Running(instance) => instance,
            Phase::Dormant(dormant) => return Some(read(&dormant.metrics)),
            Phase::Stopped => return None,
        };
        // In this order, the new metrics are complete if waking is over.
        let (waking, receiver) = (instance.waking(), instance.raft.metrics());
        let metrics = receiver.borrow_watched();
        match waking {
            Some(waking) if metrics.running_state.is_ok() => Some(read(&waking.dormant.metrics)),
            _ => Some(read(&metrics)),
        }
    }

    /// Follows the vote, the role and the members from now on, unless there is no instance.
    pub(super) fn watch_instance(
        &self,
    ) -> Option<WatchReceiverOf<Types, RaftServerMetrics<Types>>> {
        let current = self.instance.lock();
        let Phase::Running(instance) = &current.phase else { return None };
        let mut changes = instance.raft.server_metrics();
        let _ = changes.borrow_and_update();
        Some(changes)
    }

    pub(super) fn is_dormant(&self) -> bool {
        matches!(self.instance.lock().phase, Phase::Dormant(_))
    }

    /// When Raft will have been unused for `idle_time`, and awaits no answer.
    pub(super) fn idle_at(&self, idle_time: Duration) -> Instant {
        let current = self.instance.lock();
        current.answers_due_at.max(current.used_at + idle_time)
    }

    /// Keeps the replica awake for the answers to the messages that Raft sends now.
    pub(super) fn expect_answers(&self) {
        self.instance.lock().answers_due_at = Instant::now() + ANSWER_WAIT;
    }

    /// The live members that this replica has entries to send to, if it leads.
    pub(super) fn lagging_followers(&self, metrics: &RaftMetrics<Types>) -> Vec<ReplicaId> {
        let members = metrics.replication.iter().flat_map(|all| all.keys().copied());
        members.filter(|&id| !holds_all(metrics, id) && self.transport.is_live(id)).collect()
    }

    /// Gives up the instance, unless it has work. Only the driver may call this.
    pub(super) async fn try_to_go_dormant(&self) -> bool {
        let (instance, uses) = {
            let current = self.instance.lock();
            match &current.phase {
                Phase::Running(it) if Arc::strong_count(it) == 1 && it.waking().is_none() => {
                    (it.clone(), current.uses)
                }
                _ => return false,
            }
        };
        // Raft answers this after all that earlier callers have sent it.
        let reading = instance.raft.with_raft_state(|it| (*it.vote_ref(), it.log_ids.clone()));
        let Ok((vote, log_ids)) = reading.await else { return false };
        let mut metrics = instance.raft.metrics().borrow_watched().clone();
        metrics.heartbeat = None;
        let dormant = Box::new(Dormant { metrics, log_ids });
        {
            let current = &mut *self.instance.lock();
            let state = &mut *self.core.state.lock();
            if current.uses != uses
                || !state.agrees_with(vote, &dormant)
                || !self.core.flushes.shrink_if_durable()
            {
                return false;
            }
            state.instance_number += 1;
            state.unapplied.shrink_to_fit();
            // A new instance would not take up a purge that the old one had put off.
            state.purge_to(state.base);
            current.phase = Phase::Dormant(dormant);
            self.transport.dormant_replicas.fetch_add(1, Relaxed);
        }
        tokio::spawn(async move { instance.raft.shutdown().await.ok() });
        true
    }

    /// If the replica is dormant, releases and purges the entries before `wanted`, which no follower is
    /// being sent. Returns the new base.
    pub(super) fn raise_base_if_dormant(&self, wanted: Position) -> Option<Position> {
        let current = self.instance.lock();
        if !matches!(current.phase, Phase::Dormant(_)) {
            return None;
        }
        let state = &mut *self.core.state.lock();
        if wanted.index > state.base.index {
            state.base = wanted;
            state.purge_to(wanted);
        }
        Some(state.base)
    }

    /// Stops Raft, as a storage error does.
    pub async fn stop(&self) {
        self.core.state.lock().direct.is_stopped = true;
        let raft = {
            let current = &mut *self.instance.lock();
            match &current.phase {
                Phase::Running(instance) => instance.raft.clone(),
                Phase::Dormant(_) => {
                    current.phase = Phase::Stopped;
                    self.transport.dormant_replicas.fetch_sub(1, Relaxed);
                    return self.wake_driver();
                }
                Phase::Stopped => return,
            }
        };
        // openraft's shutdown must not be cancelled: any later call to that Raft would panic.
        tokio::spawn(async move { raft.shutdown().await.ok() }).await.ok();
    }
}

#[cfg(test)]
mod tests;
