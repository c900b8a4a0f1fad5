use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use esker_host::disk::MemoryDisk;
use esker_host::{Random, SystemClock};
use esker_log::Journal;
use esker_segment::{Entry, Payload};
use esker_types::Term;
use parking_lot::Mutex;

use super::*;
use crate::marker::Marker;
use crate::{Encoder, FlushLimits, ReplicaId, WritePolicy};

/// Its state is its commands, end to end.
#[derive(Default)]
struct Machine {
    bytes: Mutex<Vec<u8>>,
    encodings: AtomicUsize,
}

impl StateMachine for Machine {
    fn apply_command(&self, command: &[u8]) -> io::Result<Bytes> {
        self.bytes.lock().extend_from_slice(command);
        Ok(Bytes::new())
    }

    fn encode(&self) -> Vec<u8> {
        panic!("a large state was encoded under the replica's lock")
    }

    fn restore(&self, state: &[u8]) -> io::Result<()> {
        *self.bytes.lock() = state.to_vec();
        Ok(())
    }

    fn large_state(self: Arc<Self>) -> Option<Arc<dyn LargeState>> {
        Some(self)
    }
}

impl LargeState for Machine {
    fn encoder(&self) -> Encoder {
        self.encodings.fetch_add(1, Relaxed);
        let copy = self.bytes.lock().clone();
        Box::new(move || copy)
    }

    fn decode(self: Arc<Self>, state: &[u8]) -> io::Result<Installer> {
        let state = state.to_vec();
        Ok(Box::new(move || *self.bytes.lock() = state))
    }
}

struct Fixture {
    disk: Arc<MemoryDisk>,
    journal: Arc<Journal>,
    machine: Arc<Machine>,
    core: Core,
}

fn open(journal: &Arc<Journal>, machine: &Arc<Machine>) -> io::Result<Core> {
    let flush_limits = FlushLimits::NONE;
    let policy = WritePolicy { segment_bytes: u64::MAX, write_caching: false, flush_limits };
    let log = Log::open(journal.clone(), Path::new("log"))?;
    Core::new(ReplicaId::default(), log, None, machine.clone(), policy)
}

impl Fixture {
    /// Its state is in a snapshot file, and one small command follows.
    async fn new() -> Fixture {
        let disk = Arc::new(MemoryDisk::default());
        let root = Path::new("/data");
        let journal =
            Journal::open(disk.clone(), Arc::new(SystemClock), Random::seeded(1), root).unwrap();
        let syncing = journal.clone();
        tokio::spawn(async move {
            loop {
                syncing.run_pending();
                tokio::task::yield_now().await;
            }
        });
        let machine = Arc::new(Machine::default());
        let core = open(&journal, &machine).unwrap();
        let fixture = Fixture { disk, journal, machine, core };
        fixture.commit(vec![7; INLINE_BYTES_MAX + 1]).await;
        fixture.commit(vec![8]).await;
        fixture
    }

    /// Applies a command, and writes a checkpoint.
    async fn commit(&self, command: Vec<u8>) {
        {
            let state = &mut *self.core.state.lock();
            let payload = Payload::Marker(Marker::Command(command.into()).encode());
            state.log.append(&[Entry { term: Term(0), payload }], u64::MAX).unwrap();
            let end_index = state.log.end().index;
            assert!(self.core.apply_some(state, end_index).unwrap());
        }
        self.core.checkpoint().await.unwrap();
    }

    fn purge_all(&self) {
        let state = &mut *self.core.state.lock();
        state.base = state.applied;
        state.purge(state.applied.index - 1).unwrap();
    }

    fn snapshot_files(&self) -> Vec<PathBuf> {
        let paths = self.disk.files().into_iter().map(|(path, _)| path);
        paths.filter(|path| path.extension().is_some_and(|it| it == "snapshot")).collect()
    }

    /// The state that a start finds, without a leader.
    fn restart(&self) -> io::Result<Vec<u8>> {
        self.core.state.lock().log.close();
        let machine = Arc::new(Machine::default());
        open(&self.journal, &machine)?;
        let bytes = machine.bytes.lock().clone();
        Ok(bytes)
    }

    fn assert_restarts_whole(&self) {
        let found = self.restart().unwrap();
        assert!(found == *self.machine.bytes.lock(), "a start finds another state");
    }
}

#[tokio::test]
async fn checkpoints_of_small_changes_encode_nothing_and_lose_nothing() {
    let fixture = Fixture::new().await;
    let stored_bytes = || fixture.core.state.lock().log.checkpoint().state.len();
    for number in 0..20 {
        fixture.commit(vec![number]).await;
        assert!(stored_bytes() < 200, "a checkpoint has {} bytes", stored_bytes());
    }
    assert_eq!(fixture.machine.encodings.load(Relaxed), 1);
    fixture.assert_restarts_whole();
}

#[tokio::test]
async fn a_purge_beyond_the_snapshot_file_replaces_it() {
    let fixture = Fixture::new().await;
    let old = fixture.snapshot_files();
    fixture.purge_all();
    fixture.commit(vec![9]).await;
    let new = fixture.snapshot_files();
    assert!(old.len() == 1 && new.len() == 1 && old != new, "{old:?} became {new:?}");
    assert_eq!(fixture.core.state.lock().log.checkpoint().base.index, 2);
    fixture.assert_restarts_whole();
}

#[tokio::test]
async fn segments_from_before_the_snapshot_file_count_towards_an_eviction() {
    let fixture = Fixture::new().await;
    fixture.core.state.lock().log.roll().unwrap();
    fixture.purge_all();
    fixture.commit(vec![9]).await;

    let log = &mut fixture.core.state.lock().log;
    assert!(is_eviction_due(log));
    assert_eq!(log.evict(u64::MAX).unwrap().len(), 1);
    log.roll().unwrap();
    assert!(!is_eviction_due(log), "one small command is not worth a new file");
}

#[tokio::test]
async fn without_room_for_a_new_snapshot_file_the_entries_stay() {
    let fixture = Fixture::new().await;
    fixture.disk.leave_room(Some(INLINE_BYTES_MAX as u64));
    fixture.purge_all();
    fixture.commit(vec![9]).await;
    assert_eq!(fixture.core.state.lock().log.checkpoint().base.index, 0);
    fixture.assert_restarts_whole();
}

#[tokio::test]
async fn a_lack_of_room_is_remembered_until_a_snapshot_file_is_written() {
    let fixture = Fixture::new().await;
    let lacks_room = || fixture.core.state.lock().lacks_snapshot_room;
    fixture.disk.leave_room(Some(INLINE_BYTES_MAX as u64));
    fixture.purge_all();
    for number in 0..2 {
        fixture.commit(vec![number]).await;
        assert!(lacks_room(), "the next checkpoint would warn again");
    }
    fixture.disk.leave_room(None);
    fixture.commit(vec![9]).await;
    assert!(!lacks_room(), "the next lack of room would not be logged");
}

#[tokio::test]
async fn only_a_lone_replica_stops_with_a_checkpoint_that_needs_no_entry() {
    for (voters, needs_entries) in [(vec![0u64], false), (vec![0, 1], true)] {
        let fixture = Fixture::new().await;
        {
            let state = &mut *fixture.core.state.lock();
            state.me = ReplicaId::from(0u64);
            let voters = vec![voters.into_iter().map(ReplicaId::from).collect()];
            let members = RaftMembers { voters, ..RaftMembers::default() };
            state.memberships.push((EntryId(Term(0), 0), members));
        }
        fixture.core.last_checkpoint().await.unwrap();
        let checkpoint = fixture.core.state.lock().log.checkpoint().clone();
        assert_eq!(replay_start(&checkpoint).unwrap() != checkpoint.applied, needs_entries);
        fixture.assert_restarts_whole();
    }
}

#[tokio::test]
async fn a_repair_writes_no_snapshot_file_that_could_fill_the_disk() {
    let fixture = Fixture::new().await;
    let saved = SavedMachine::of(fixture.core.state.lock().log.checkpoint()).unwrap().unwrap();
    fixture.disk.leave_room(Some(INLINE_BYTES_MAX as u64));
    let replaced = fixture.core.replace_snapshot_file(&*fixture.machine, saved).await;
    assert_eq!(replaced.unwrap_err().kind(), io::ErrorKind::StorageFull);
    assert_eq!(fixture.machine.encodings.load(Relaxed), 1);
    fixture.assert_restarts_whole();
}

#[tokio::test]
async fn a_start_removes_the_snapshot_file_that_a_crash_has_left() {
    let fixture = Fixture::new().await;
    let named = fixture.snapshot_files();
    let writer = fixture.core.state.lock().log.create_snapshot_file().unwrap();
    writer.write(b"no checkpoint names this").unwrap();
    fixture.assert_restarts_whole();
    assert_eq!(fixture.snapshot_files(), named);
}

#[tokio::test]
async fn a_damaged_snapshot_file_keeps_the_log_from_opening() {
    let fixture = Fixture::new().await;
    fixture.disk.flip_bit(&fixture.snapshot_files()[0], 8000);
    let error = fixture.restart().unwrap_err();
    assert!(Damage::within(&error).is_some(), "{error}");
}
