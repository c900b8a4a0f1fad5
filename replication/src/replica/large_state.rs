//! Incremental checkpoints, for a machine with a [`LargeState`].
//!
//! Such a state goes into a snapshot file, which is encoded and written while commits go on. Later
//! checkpoints name the same file and only move `applied`, so the log's entries are the increments.
//! The file is replaced when Raft has purged entries that it does not reflect, and a caller releases
//! those only once they take half as much room as the file. So the work follows what changed.
//!
//! In Raft indexes, `checkpoint.base <= file.applied`: the log keeps every entry after the file.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::rig::scaled;
use esker_host::spawn_blocking;
use esker_log::{Checkpoint, Log, SnapshotFile, SnapshotWriter};
use esker_segment::{Damage, Position};
use esker_types::envelope::{pack, unpack};
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::core::{Core, ReplicaState, synced};
use super::handle::Replica;
use crate::marker::{EntryId, RaftMembers, SnapshotState};
use crate::{Installer, LargeState, StateMachine};

/// A state up to this size stays in the checkpoint itself.
const INLINE_BYTES_MAX: usize = 256 << 10;
const REPLAY_BYTES: usize = 4 << 20;

/// A snapshot file, and how far the log was applied when it was written.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SavedMachine {
    pub file: SnapshotFile,
    pub applied: Position,
}

/// A checkpoint's state. It can be read as a [`SnapshotState`] with an empty machine.
#[derive(Serialize)]
struct StateInFile {
    memberships: Vec<(EntryId, RaftMembers)>,
    through: Option<EntryId>,
    machine: Bytes,
    saved: SavedMachine,
}

impl SavedMachine {
    /// `None` if the checkpoint holds its machine itself.
    pub fn of(checkpoint: &Checkpoint) -> io::Result<Option<SavedMachine>> {
        #[derive(Deserialize)]
        struct Field {
            saved: Option<SavedMachine>,
        }
        if checkpoint.state.is_empty() {
            return Ok(None);
        }
        Ok(unpack::<Field>(&checkpoint.state).map_err(io::Error::other)?.saved)
    }

    /// The room that the next file may need. The state may have grown by as much as the log has.
    fn replacement_bytes(self) -> u64 {
        self.file.size_bytes / 2 * 3
    }
}

pub fn needs_file(machine: &[u8]) -> bool {
    machine.len() > scaled(INLINE_BYTES_MAX, 512)
}

/// The state for a checkpoint at `applied`. With a `writer`, the machine goes into that file.
pub async fn pack_state(
    image: SnapshotState,
    applied: Position,
    writer: Option<SnapshotWriter>,
) -> io::Result<Bytes> {
    let Some(writer) = writer else { return Ok(pack(&image).into()) };
    let SnapshotState { memberships, through, machine } = image;
    let file = spawn_blocking(move || writer.write(&machine)).await??;
    tracing::debug!(size_bytes = file.size_bytes, "a snapshot file is written");
    let saved = SavedMachine { file, applied };
    Ok(pack(&StateInFile { memberships, through, machine: Bytes::new(), saved }).into())
}

/// Where the entries begin that have to be applied to the checkpoint's machine.
pub fn replay_start(checkpoint: &Checkpoint) -> io::Result<Position> {
    let saved = SavedMachine::of(checkpoint)?.map(|saved| saved.applied);
    // The repair of a damaged log moves the checkpoint's position back, and leaves its state.
    Ok(saved.filter(|at| at.index < checkpoint.applied.index).unwrap_or(checkpoint.applied))
}

/// Gives `machine` the state in a checkpoint of `log`, and returns what is stored beside that.
pub fn restore_machine(
    log: &Log,
    checkpoint: &Checkpoint,
    machine: &dyn StateMachine,
) -> io::Result<SnapshotState> {
    if checkpoint.state.is_empty() {
        return Ok(SnapshotState::default());
    }
    let image: SnapshotState = unpack(&checkpoint.state).map_err(io::Error::other)?;
    match SavedMachine::of(checkpoint)? {
        Some(saved) => machine.restore(&log.snapshot_reader(saved.file).read()?)?,
        None => machine.restore(&image.machine)?,
    }
    machine.restore_chunks(&checkpoint.chunks)?;
    Ok(image)
}

impl ReplicaState {
    /// Applies the entries between the snapshot file and the checkpoint.
    pub fn replay_to_checkpoint(&mut self, machine: &dyn StateMachine) -> io::Result<()> {
        let end_index = self.log.checkpoint().applied.index;
        while self.applied.index < end_index {
            let entries = self.log.replay(self.applied.index..end_index, REPLAY_BYTES)?;
            if entries.is_empty() {
                return Err(io::Error::other("the log ends before its checkpoint"));
            }
            for entry in &entries {
                self.apply(entry, machine)?;
            }
        }
        Ok(())
    }

    /// The checkpoint must be durable. A file that stays only takes room, until the next checkpoint
    /// tries again.
    pub fn remove_unused_snapshot_files(&self) {
        let kept = SavedMachine::of(self.log.checkpoint()).map(|saved| saved.map(|it| it.file));
        if let Err(error) = kept.and_then(|kept| self.log.remove_other_snapshot_files(kept)) {
            tracing::debug!(%error, "can't remove an old snapshot file");
        }
    }

    /// Copies the machine now, and encodes the copy on another thread.
    pub fn start_encoding(&self, machine: &dyn LargeState) -> JoinHandle<SnapshotState> {
        let (memberships, through) = (self.memberships.clone(), self.through);
        let encode = machine.encoder();
        spawn_blocking(move || SnapshotState { memberships, through, machine: encode().into() })
    }

    /// A checkpoint that names the present snapshot file, unless a new file is due.
    fn incremental_checkpoint(&mut self) -> io::Result<Option<Checkpoint>> {
        let last = self.log.checkpoint();
        let Some(saved) = SavedMachine::of(last)? else { return Ok(None) };
        // A snapshot was saved, and could not be installed.
        if last.applied.index > self.applied.index {
            return Ok(None);
        }
        let has_warned = std::mem::take(&mut self.lacks_snapshot_room);
        let mut base = self.purged;
        if base.index > saved.applied.index {
            let needed_bytes = saved.replacement_bytes();
            if self.log.has_free_space(needed_bytes) {
                return Ok(None);
            }
            if !has_warned {
                tracing::warn!(needed_bytes, "the disk has no room for a snapshot, so a log grows");
            }
            self.lacks_snapshot_room = true;
            base = last.base;
        }
        Ok(Some(Checkpoint {
            base,
            applied: self.applied,
            state: last.state.clone(),
            chunks: Vec::new(),
        }))
    }
}

/// The callers of these methods hold [`Core::checkpointing`].
impl Core {
    pub async fn checkpoint_large(&self, machine: Arc<dyn LargeState>) -> io::Result<()> {
        let is_ahead = self.state.lock().is_ahead_of_checkpoint();
        if !is_ahead {
            // The last checkpoint may have been written, but never synced.
            let saved = synced(|done| self.state.lock().log.sync_state(done));
            return saved.await;
        }
        let incremental = self.state.lock().incremental_checkpoint()?;
        let checkpoint = match incremental {
            Some(checkpoint) => checkpoint,
            None => self.full_checkpoint(&*machine).await?,
        };
        self.save_large(checkpoint).await
    }

    /// Saves a leader's snapshot as the checkpoint. For a large state, it also decodes the machine.
    pub async fn save_snapshot(
        &self,
        base: Position,
        image: &SnapshotState,
    ) -> io::Result<Option<Installer>> {
        let Some(machine) = self.machine.clone().large_state() else {
            let state = pack(image).into();
            self.save(Checkpoint { base, applied: base, state, chunks: Vec::new() }).await?;
            return Ok(None);
        };
        let encoded = image.machine.clone();
        let installer = spawn_blocking(move || machine.decode(&encoded)).await??;
        let state = self.pack_large(image.clone(), base).await?;
        self.save_large(Checkpoint { base, applied: base, state, chunks: Vec::new() }).await?;
        Ok(Some(installer))
    }

    /// Writes a full checkpoint although none is due, unless that could fill the disk.
    async fn replace_snapshot_file(
        &self,
        machine: &dyn LargeState,
        saved: SavedMachine,
    ) -> io::Result<()> {
        let has_room = self.state.lock().log.has_free_space(saved.replacement_bytes());
        if !has_room {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let checkpoint = self.full_checkpoint(machine).await?;
        self.save_large(checkpoint).await
    }

    async fn full_checkpoint(&self, machine: &dyn LargeState) -> io::Result<Checkpoint> {
        let (base, applied, encoding) = {
            let state = self.state.lock();
            (state.purged, state.applied, state.start_encoding(machine))
        };
        let image = encoding.await?;
        let state = self.pack_large(image, applied).await?;
        Ok(Checkpoint { base, applied, state, chunks: Vec::new() })
    }

    async fn pack_large(&self, image: SnapshotState, applied: Position) -> io::Result<Bytes> {
        let mut writer = None;
        if needs_file(&image.machine) {
            writer = Some(self.state.lock().log.create_snapshot_file()?);
        }
        pack_state(image, applied, writer).await
    }

    async fn save_large(&self, checkpoint: Checkpoint) -> io::Result<()> {
        // A leader can commit and apply an entry that only its followers have synced.
        let entries = synced(|done| self.state.lock().log.sync(done));
        entries.await?;
        self.save(checkpoint).await?;
        self.state.lock().remove_unused_snapshot_files();
        Ok(())
    }
}

impl Core {
    /// The checkpoint of a replica that has been stopped. A Raft group's only member has no peer to
    /// repair its log from, so it leaves a checkpoint that needs none of the entries.
    pub async fn last_checkpoint(&self) -> io::Result<()> {
        // This comes first, so that nothing is lost if the process is killed during the long write.
        self.checkpoint().await?;
        let Some(machine) = self.machine.clone().large_state() else { return Ok(()) };
        let _guard = self.checkpointing.lock().await;
        let outdated = {
            let state = self.state.lock();
            let saved = SavedMachine::of(state.log.checkpoint())?;
            saved.filter(|saved| state.is_alone() && saved.applied != state.applied)
        };
        let Some(saved) = outdated else { return Ok(()) };
        if let Err(error) = self.replace_snapshot_file(&*machine, saved).await {
            tracing::warn!(%error, "can't write a snapshot file, so the next start replays the log");
        }
        Ok(())
    }
}

/// Segments from before the snapshot file count too, since a file can be written without an eviction.
fn is_eviction_due(log: &Log) -> bool {
    let Ok(Some(saved)) = SavedMachine::of(log.checkpoint()) else { return true };
    let sealed_bytes: u64 = log.summaries().rev().skip(1).map(|segment| segment.file_bytes).sum();
    sealed_bytes >= saved.file.size_bytes / 2 || !log.suspects().is_empty()
}

impl Replica {
    /// For a log of commands: whether evicting its sealed segments is worth a full checkpoint.
    /// Damaged entries always are, since the next start would need them.
    pub fn is_eviction_due(&self) -> bool {
        is_eviction_due(&self.log())
    }

    /// Checks one block of the snapshot file, and returns its size. It returns `None` past the last
    /// block, and after it has tried to replace a damaged file with the state in memory.
    pub async fn verify_and_repair_snapshot(&self, block: u64) -> io::Result<Option<u64>> {
        let Some(machine) = self.core.machine.clone().large_state() else { return Ok(None) };
        let _guard = self.core.checkpointing.lock().await;
        let Some(saved) = SavedMachine::of(self.log().checkpoint())? else { return Ok(None) };
        let reader = self.log().snapshot_reader(saved.file);
        if block >= reader.block_count() || self.has_stopped() {
            return Ok(None);
        }
        let damage = match spawn_blocking(move || reader.check_block(block)).await? {
            Ok(size_bytes) => return Ok(Some(size_bytes)),
            Err(error) => Damage::within(&error).cloned().ok_or(error)?,
        };
        match self.core.replace_snapshot_file(&*machine, saved).await {
            Ok(()) => self.log().note_snapshot_repaired(damage),
            Err(error) => {
                tracing::warn!(log = %self.group, %error, "{damage}, and it can't be replaced")
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests;
