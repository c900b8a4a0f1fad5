//! When a replica writes a cached checkpoint, so that a start after a kill reads little. See
//! [`esker_log::Log::resume`].
//!
//! Only a partition's sole replica writes one. With other voters, a replica syncs its log before it
//! takes part again, and that sync would read all that the start had skipped.

use std::sync::{Arc, Weak};
use std::time::Duration;

use esker_host::rig::scaled;
use esker_segment::{Entry, Payload};

use super::core::{Core, ReplicaState};

/// A start reads what the whole node wrote in about this time, however many partitions it has.
const DELAY: Duration = Duration::from_millis(250);
/// Less than this is cheaper to read at a start than to record.
const INTERVAL_BYTES_MIN: u64 = 256 << 10;
/// A large one waits for this many times its size in batches, which bounds its share of the writes.
const SIZE_FACTOR: u64 = 32;

#[derive(Default)]
pub struct CachedCheckpoints {
    /// The size of the batches that were appended since the last one.
    appended_bytes: u64,
    last_size_bytes: u64,
    is_scheduled: bool,
}

impl Core {
    /// Schedules a cached checkpoint if `entries`, which have just been appended, make one due.
    pub fn count_towards_cached_checkpoint(
        self: &Arc<Self>,
        state: &mut ReplicaState,
        entries: &[Entry],
    ) {
        let counts = &mut state.cached_checkpoints;
        for entry in entries {
            if let Payload::Batch(bytes) = &entry.payload {
                counts.appended_bytes += bytes.len() as u64;
            }
        }
        let due_bytes = scaled(INTERVAL_BYTES_MIN.max(SIZE_FACTOR * counts.last_size_bytes), 200);
        if counts.appended_bytes >= due_bytes {
            self.schedule_cached_checkpoint(state);
        }
    }

    pub fn schedule_cached_checkpoint(self: &Arc<Self>, state: &mut ReplicaState) {
        if !state.cached_checkpoints.is_scheduled && state.is_alone() {
            state.cached_checkpoints.is_scheduled = true;
            tokio::spawn(save_later(Arc::downgrade(self)));
        }
    }
}

async fn save_later(core: Weak<Core>) {
    tokio::time::sleep(DELAY).await;
    let Some(core) = core.upgrade() else { return };
    let state = &mut *core.state.lock();
    if state.direct.is_stopped {
        return;
    }
    let checkpoint = core.encode_checkpoint(state);
    let encoded_bytes = checkpoint.state.len() as u64;
    // A failure only makes the next start slower. A disk that is full or broken fails appends too,
    // and those report it.
    let written_bytes = state.log.save_cached_checkpoint(checkpoint).unwrap_or_default();
    // Some file systems can hold none, and the encoding must be as rare there.
    let last_size_bytes = written_bytes.max(encoded_bytes);
    state.cached_checkpoints =
        CachedCheckpoints { last_size_bytes, ..CachedCheckpoints::default() };
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::path::Path;

    use bytes::Bytes;
    use esker_host::disk::MemoryDisk;
    use esker_host::{Random, SystemClock};
    use esker_log::{Journal, Log};

    use super::*;
    use crate::{FlushLimits, ReplicaId, StateMachine, WritePolicy};

    const STATE_BYTES: usize = 100_000;

    struct Machine;

    impl StateMachine for Machine {
        fn apply_command(&self, _: &[u8]) -> io::Result<Bytes> {
            Ok(Bytes::new())
        }

        fn encode(&self) -> Vec<u8> {
            panic!("a checkpoint has encoded the part of the state that is in chunks")
        }

        fn restore(&self, _: &[u8]) -> io::Result<()> {
            Ok(())
        }

        fn encode_checkpoint(&self) -> (Vec<u8>, Vec<Bytes>) {
            (vec![0; STATE_BYTES], Vec::new())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_state_delays_the_next_cached_checkpoint_even_if_it_is_not_written() {
        let (disk, root) = (Arc::new(MemoryDisk::default()), Path::new("/data"));
        let journal =
            Journal::open(disk.clone(), Arc::new(SystemClock), Random::seeded(1), root).unwrap();
        let log = Log::open(journal, Path::new("log")).unwrap();
        let flush_limits = FlushLimits::NONE;
        let policy = WritePolicy { segment_bytes: u64::MAX, write_caching: true, flush_limits };
        let core = Core::new(ReplicaId::default(), log, None, Arc::new(Machine), policy).unwrap();
        let core = Arc::new(core);
        disk.leave_room(Some(0));
        save_later(Arc::downgrade(&core)).await;
        let last_size_bytes = core.state.lock().cached_checkpoints.last_size_bytes;
        assert!(last_size_bytes >= STATE_BYTES as u64, "{last_size_bytes}");
    }
}
