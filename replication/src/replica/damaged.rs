//! Making a log that is too damaged to open usable again. [`super::repair`] explains why it is
//! safe.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_log::{CatchUpTarget, Checkpoint, DamagedLog, Journal};
use esker_segment::{Damage, Position};
use esker_types::envelope::unpack;
use esker_types::{Offset, RaftGroup, Term};

use super::core::synced;
use super::large_state::{SavedMachine, needs_file};
use super::open::first_checkpoint;
use super::repair::{query_peers, recovery_target};
use crate::Transport;
use crate::marker::{RaftMembers, SnapshotState};

/// A replica whose log is too damaged to open. It must not be running.
pub struct DamagedReplica {
    transport: Arc<Transport>,
    group: RaftGroup,
    damaged: DamagedLog,
}

impl DamagedReplica {
    pub fn open(
        transport: &Arc<Transport>,
        journal: &Arc<Journal>,
        group: RaftGroup,
    ) -> io::Result<DamagedReplica> {
        let damaged = DamagedLog::open(journal.clone(), &group.directory())?;
        Ok(DamagedReplica { transport: transport.clone(), group, damaged })
    }

    /// The offset that the log is known to have reached, unless it may have gone further.
    pub fn end(&self) -> Option<Offset> {
        self.damaged.end().filter(|_| !self.damaged.may_end_later()).map(|end| end.offset)
    }

    /// For a Raft group that has no other member. See [`DamagedLog::rely_on_watermark`].
    pub fn rely_on_watermark(&self) -> io::Result<bool> {
        self.damaged.rely_on_watermark()
    }

    pub fn term(&self) -> Term {
        self.damaged.term()
    }

    /// The term of the last entry that the checkpoint reflects.
    pub fn checkpoint_term(&self) -> Term {
        self.damaged.checkpoint().applied.term
    }

    /// For a log that has been removed, because its Raft group was restarted in `term` without it. The
    /// replica will not vote on the strength of the entries from before the restart.
    pub async fn await_restarted_log(self, term: Term) -> io::Result<()> {
        self.rewrite(term, Checkpoint::default(), Some(CatchUpTarget { term, index: 0 })).await
    }

    /// The machine's state, if the Raft group has no other member and nothing came after its
    /// checkpoint. It is whole only with [`DamagedReplica::checkpoint_chunks`].
    pub async fn last_state(&self) -> Option<(Offset, Bytes)> {
        let Checkpoint { applied, state, .. } = self.damaged.checkpoint();
        let SnapshotState { memberships, machine, .. } = unpack(state).ok()?;
        let is_alone = memberships.last()?.1.all() == [self.transport.me()].into();
        let is_last = self.damaged.end() == Some(*applied) && !self.damaged.may_end_later();
        if !is_alone || !is_last {
            return None;
        }
        let machine = match SavedMachine::of(self.damaged.checkpoint()).ok()? {
            Some(saved) if saved.applied != *applied => return None,
            Some(saved) => self.read_snapshot_file(saved).await.ok()?,
            None => machine,
        };
        Some((applied.offset, machine))
    }

    /// The last checkpoint, or a blank one if its snapshot file is damaged.
    async fn usable_checkpoint(&self) -> io::Result<Checkpoint> {
        let checkpoint = self.damaged.checkpoint().clone();
        let Some(saved) = SavedMachine::of(&checkpoint)? else { return Ok(checkpoint) };
        match self.read_snapshot_file(saved).await {
            Ok(_) => Ok(checkpoint),
            Err(error) if Damage::within(&error).is_some() => Ok(Checkpoint::default()),
            Err(error) => Err(error),
        }
    }

    async fn read_snapshot_file(&self, saved: SavedMachine) -> io::Result<Bytes> {
        let reader = self.damaged.snapshot_reader(saved.file);
        esker_host::spawn_blocking(move || reader.read()).await?
    }

    pub fn checkpoint_chunks(&self) -> &[Bytes] {
        &self.damaged.checkpoint().chunks
    }

    /// Makes the log open with its intact entries and a catch-up target. A leader sends the rest.
    pub async fn rejoin(self) -> io::Result<()> {
        let infos = query_peers(&self.transport, self.group).await;
        let (term, catch_up_target) =
            recovery_target(self.transport.me(), &infos).map_err(io::Error::other)?;
        // As after a snapshot, the machine is ahead of the log until the entries have come again.
        let old = self.usable_checkpoint().await?;
        let term = term.max(self.term());
        self.rewrite(term, Checkpoint { applied: old.base, ..old }, Some(catch_up_target)).await
    }

    /// Restarts the log with no entries, for a Raft group that has no other member. `term` must be
    /// above every term that the log has had.
    pub async fn restart_empty(self, term: Term, offset: Offset, machine: Bytes) -> io::Result<()> {
        let index = self.damaged.end().unwrap_or_default().index + 1;
        let members =
            RaftMembers { voters: vec![[self.transport.me()].into()], ..RaftMembers::default() };
        let is_large = !matches!(self.group, RaftGroup::Partition(_)) && needs_file(&machine);
        let writer = is_large.then(|| self.damaged.create_snapshot_file()).transpose()?;
        let base = Position { index, term, offset };
        let checkpoint = first_checkpoint(members, base, machine, writer).await?;
        self.rewrite(term, checkpoint, None).await
    }

    async fn rewrite(
        mut self,
        term: Term,
        checkpoint: Checkpoint,
        catch_up_target: Option<CatchUpTarget>,
    ) -> io::Result<()> {
        self.damaged.rewrite(term, checkpoint, catch_up_target)?;
        synced(|done| self.damaged.sync(done)).await?;
        self.damaged.clear()
    }
}
