//! The machine, as openraft's state machine.

use std::io;
use std::sync::Arc;

use esker_segment::Position;
use futures::{Stream, TryStreamExt};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};

use super::core::{Core, ReplicaState, synced};
use crate::Outcome;
use crate::marker::SnapshotState;
use crate::raft::{self, LogId, Snapshot, SnapshotMeta, StoredMembership, Types};

/// After a restart, other tasks get a turn each time this much has been read back.
const REPLAY_BYTES: usize = 4 << 20;

pub type Raft = openraft::Raft<Types, Applier>;

#[derive(Clone)]
pub struct Applier(pub Arc<Core>);

impl Core {
    /// Applies entries below `end_index`, and says whether that was all of them.
    pub fn apply_some(&self, state: &mut ReplicaState, end_index: u64) -> io::Result<bool> {
        let machine = &*self.machine;
        let (term_before, mut answers) = (state.applied.term, Vec::new());
        let on_disk = state.applied.index..state.unapplied_start().min(end_index);
        if !on_disk.is_empty() {
            for entry in state.log.replay(on_disk, REPLAY_BYTES)? {
                state.apply(&entry, machine)?;
            }
        }
        while state.applied.index == state.unapplied_start() && state.applied.index < end_index {
            let next = state.unapplied.pop_front();
            let next =
                next.ok_or_else(|| io::Error::other("a committed entry is not in the log"))?;
            let outcome = state.apply(&next.entry, machine)?;
            answers.extend(next.waiter.map(|waiter| (waiter, outcome)));
        }
        state.assert_invariants();
        machine.advance(state.applied);
        for (waiter, outcome) in answers {
            let outcome = waiter.declined.map_or(outcome, Outcome::Declined);
            waiter.answer(outcome);
        }
        match state.applied.term == term_before {
            true => self.notify_of_entry(),
            false => self.wake.notify_one(),
        }
        Ok(state.applied.index >= end_index)
    }
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = (Position, SnapshotState);
    type SnapshotBuilder = Applier;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let state = self.0.state.lock();
        Ok((
            raft::log_id_before(state.applied),
            raft::membership_at(&state.memberships, state.applied),
        ))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (mut end_index, mut responders) = (0, Vec::new());
        while let Some((entry, responder)) = entries.try_next().await? {
            end_index = entry.log_id.index + 1;
            responders.extend(responder);
        }
        let apply_some = || self.0.apply_some(&mut self.0.state.lock(), end_index);
        while !apply_some()? {
            tokio::task::yield_now().await;
        }
        responders.into_iter().for_each(|responder| responder.send(()));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Applier {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        _: &SnapshotMeta,
        (base, image): (Position, SnapshotState),
    ) -> io::Result<()> {
        tracing::debug!(index = base.index, "installing a snapshot");
        let _guard = self.0.checkpointing.lock().await;
        // When this returns, openraft acknowledges every earlier append. Recovery also takes the
        // entries before a checkpoint as synced, and the log keeps them if it holds `base`.
        let entries = synced(|done| self.0.state.lock().log.sync(done));
        entries.await?;
        self.0.flushes.drained().await?;
        let installer = Box::pin(self.0.save_snapshot(base, &image)).await?;
        let state = &mut *self.0.state.lock();
        state.unapplied.clear();
        state.log.align_with_checkpoint()?;
        match installer {
            Some(install) => install(),
            None => self.0.machine.restore(&image.machine)?,
        }
        self.0.machine.advance(base);
        state.purged = base;
        state.base = base;
        state.applied = base;
        state.memberships = image.memberships;
        state.through = image.through;
        state.assert_invariants();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let state = self.0.state.lock();
        Ok((state.base.index > 0).then(|| snapshot_without_machine(&state)))
    }
}

/// openraft reads only a snapshot's metadata. The transport asks for the machine when a follower is
/// ready to be sent it.
fn snapshot_without_machine(state: &ReplicaState) -> Snapshot {
    let image =
        SnapshotState { memberships: state.memberships.clone(), ..SnapshotState::default() };
    raft::snapshot(state.base, image)
}

impl RaftSnapshotBuilder<Types> for Applier {
    type SnapshotData = (Position, SnapshotState);

    /// openraft uses this snapshot to decide what to purge.
    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let state = self.0.state.lock();
        Ok(snapshot_without_machine(&state))
    }
}
