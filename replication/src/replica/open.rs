//! Opening a replica, and writing the start of a new log.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use esker_host::IoMutex;
use esker_log::{Checkpoint, Journal, Log, SnapshotWriter, Vote};
use esker_segment::{Damage, Entry, Payload, Position};
use esker_types::{Offset, RaftGroup, Term};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::core::{Core, synced};
use super::driver;
use super::handle::{MembershipView, Replica};
use super::instance::{Instance, InstanceState};
use super::large_state::{needs_file, pack_state};
use super::settings::{TargetMembership, WritePolicy};
use crate::marker::{EntryId, Marker, RaftMembers, SnapshotState};
use crate::transport::thread_number;
use crate::{ReplicaId, StateMachine, Transport};

/// How a log begins, if it has no entry yet.
#[derive(Clone, Debug, Default)]
pub struct InitialState {
    /// A replica that is not among them waits for a leader to take it in.
    pub voters: Vec<ReplicaId>,
    /// The term and offset to go on from, and the machine's state there.
    pub origin: Option<(Term, Offset, Bytes)>,
}

impl InitialState {
    async fn begin(self, log: &mut Log, policy: WritePolicy, is_large: bool) -> io::Result<()> {
        let members = RaftMembers {
            voters: vec![self.voters.into_iter().collect()],
            ..RaftMembers::default()
        };
        let Some((term, offset, machine)) = self.origin else {
            let payload = Payload::Marker(Marker::Members(members).encode());
            return log.append(&[Entry { term: Term(0), payload }], policy.segment_bytes);
        };
        log.save_vote(Vote::for_nobody(term))?;
        let base = Position { index: 1, term, offset };
        let writer = (is_large && needs_file(&machine)).then(|| log.create_snapshot_file());
        let writer = writer.transpose()?;
        let checkpoint = first_checkpoint(members, base, machine, writer).await?;
        log.save_checkpoint(checkpoint)?;
        synced(|done| log.sync_state(done)).await?;
        log.align_with_checkpoint()
    }
}

/// For a log that begins at `base`, and has no entry. With a `writer`, `machine` goes into that file.
pub(super) async fn first_checkpoint(
    members: RaftMembers,
    base: Position,
    machine: Bytes,
    writer: Option<SnapshotWriter>,
) -> io::Result<Checkpoint> {
    let first = EntryId(base.term, base.index - 1);
    let image =
        SnapshotState { memberships: vec![(first, members)], through: Some(first), machine };
    let state = pack_state(image, base, writer).await?;
    Ok(Checkpoint { base, applied: base, state, chunks: Vec::new() })
}

async fn sync_found_entries(core: &Core) -> io::Result<()> {
    let entries = {
        let state = &mut *core.state.lock();
        if state.may_open_unsynced()? {
            state.cached.opens_term_unsynced = true;
            return Ok(());
        }
        synced(|done| state.log.sync(done))
    };
    entries.await
}

impl Replica {
    /// Opens the Raft group's log, or makes it. After an error that is [`Damage`], see
    /// [`crate::DamagedReplica`].
    ///
    /// The future is boxed so that Raft is compiled here alone, and not again by each caller.
    pub fn open<'a>(
        transport: &'a Arc<Transport>,
        journal: &'a Arc<Journal>,
        group: RaftGroup,
        machine: Arc<dyn StateMachine>,
        policy: WritePolicy,
        target: TargetMembership,
        initial: InitialState,
    ) -> BoxFuture<'a, io::Result<Arc<Replica>>> {
        Box::pin(Self::start(transport, journal, group, machine, policy, target, initial))
    }

    async fn start(
        transport: &Arc<Transport>,
        journal: &Arc<Journal>,
        group: RaftGroup,
        machine: Arc<dyn StateMachine>,
        policy: WritePolicy,
        target: TargetMembership,
        initial: InitialState,
    ) -> io::Result<Arc<Replica>> {
        let _opening = transport.backlog.count_opening();
        // After a crash, this reads all that was written since the last checkpoint, cached or not.
        let journal = journal.clone();
        let opening = esker_host::spawn_blocking(move || Log::resume(journal, &group.directory()));
        let (mut log, resumed) = opening.await??;
        // What looks like damage in a resumed log may be a torn write. The next attempt scans the
        // log in full, and tells them apart.
        let is_resumed = resumed.is_some();
        let hide_damage =
            |error: io::Error| if is_resumed { io::Error::other(error.to_string()) } else { error };
        // A killed process leaves unsynced writes in the page cache, and Raft treats everything that
        // it finds in the log as durable.
        let was_in_use = log.vote().is_some();
        if was_in_use {
            synced(|done| log.sync_state(done)).await?;
        }
        let is_large = machine.clone().large_state().is_some();
        if log.end().index == 0
            && log.catch_up_target().is_none()
            && initial.voters.contains(&transport.me())
        {
            initial.begin(&mut log, policy, is_large).await?;
        }
        let me = transport.me();
        let load = move || Core::new(me, log, resumed, machine, policy).map(Arc::new);
        let core = if is_large { esker_host::spawn_blocking(load).await?? } else { load()? };
        if was_in_use {
            sync_found_entries(&core).await.map_err(hide_damage)?;
        }
        let instance = Instance::start(transport, group, &core, None).await.map_err(|error| {
            let damage = core.state.lock().first_damage();
            hide_damage(damage.map_or_else(|| io::Error::other(error), Damage::into))
        })?;
        if is_resumed {
            // A cached checkpoint counts only once, so the next kill needs a new one.
            core.schedule_cached_checkpoint(&mut core.state.lock());
        }
        let membership = MembershipView { target, ..MembershipView::default() };
        let replica = Arc::new(Replica {
            group,
            transport: transport.clone(),
            instance: IoMutex::new(InstanceState::new(instance)),
            core,
            membership: Mutex::new(membership),
            leading: watch::Sender::new(None),
            proposals: Mutex::default(),
            announcing: tokio::sync::Mutex::default(),
            driver_has_exited: AtomicBool::new(false),
            knows_commit_index: AtomicBool::new(false),
        });
        transport.register(group, replica.clone());
        transport.threads.get(thread_number(group)).spawn(driver::run(replica.clone()));
        Ok(replica)
    }
}
