//! What a partition's entries add up to: its bounds, manifest, epochs, producers and transactions.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use esker_cluster::TOLERANCE_MS;
use esker_host::Clock;
use esker_host::rig::planted;
use esker_log::{Epochs, Producer, Producers, Sequence, Transactions};
use esker_manifest::AppendTimes;
use esker_replication::StateMachine;
use esker_segment::batch::Header;
use esker_segment::{OpenTransaction, OpenTransactions, Position};
use esker_tiering::{Compacted, Uploader};
use esker_types::envelope::{pack, unpack};
use esker_types::{Offset, PartitionId, Term};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::activity::Activity;
use crate::bounds::Bounds;
use crate::checkpoint_chunks::CheckpointChunks;
use crate::command::PartitionCommand;
use crate::message_ids::{MessageIds, has_message_id};
use crate::removals::Removals;
use crate::snapshot::PartitionSnapshot;
use crate::unreleased_commits::UnreleasedCommits;
use crate::watcher::{Watcher, Watchers};

/// Marks a mirrored batch, so that it may enter the log only at `base`, whatever its producer's
/// sequence. Until the log assigns its offset, the offset field holds the bitwise complement of
/// `base`, which is negative. A client's batch must have 0 there, so the sign tells the two apart.
pub fn with_required_offset(batch: &[u8], base: Offset) -> Bytes {
    [&(!base.0).to_be_bytes()[..], batch.get(8..).unwrap_or_default()].concat().into()
}

/// The offset that [`with_required_offset`] has written into `batch`, if any.
fn required_offset(batch: &[u8]) -> Option<Offset> {
    let offset_field = i64::from_be_bytes(*batch.first_chunk()?);
    (offset_field < 0).then_some(Offset(!offset_field))
}

/// Kafka's `producer.id.expiration.ms`.
const PRODUCER_IDLE_MS_MAX: i64 = 24 * 3600 * 1000;

pub struct PartitionState {
    clock: Arc<dyn Clock>,
    producers_max: usize,
    pub(crate) activity: Activity,
    /// A purge has been applied, and the journal may still have copies of its records.
    pub(crate) was_purged: AtomicBool,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    state: PartitionSnapshot,
    chunks: CheckpointChunks,
    high_watermark: Offset,
    /// On a leader: the producers with batches that are in the log and not yet applied, each with
    /// the offset of its last. They hold for one epoch.
    ahead: BTreeMap<i64, (Producer, Offset)>,
    ahead_epoch: i32,
    applied_bytes: u64,
    /// The uploader's backlog is at most `applied_bytes` less this. It is negative if the backlog
    /// includes batches that this process has not applied.
    backlog_baseline_bytes: i64,
    uploader: Option<Uploader>,
    watchers: Watchers,
}

impl PartitionState {
    pub fn new(clock: Arc<dyn Clock>, producers_max: usize) -> PartitionState {
        PartitionState {
            clock,
            producers_max,
            activity: Activity::default(),
            was_purged: AtomicBool::new(false),
            inner: Mutex::default(),
        }
    }

    pub(crate) fn note_activity(&self) {
        self.activity.note();
    }

    pub fn bounds(&self) -> Bounds {
        let Inner { state, high_watermark, applied_bytes, .. } = &*self.inner.lock();
        let (log_start, root) = (state.log_start, state.root.clone());
        let oldest_open = state.transactions.oldest().map(|first| first.max(log_start));
        let last_stable = oldest_open.map_or(*high_watermark, |first| first.min(*high_watermark));
        Bounds {
            recoverable_start: state.recoverable_start(),
            log_start,
            purged_end: state.purged_end.unwrap_or_default(),
            compacted_end: state.compacted_end(),
            compacted_log: state.compacted_log.clone(),
            last_commit_marker: state.last_commit_marker,
            last_stable,
            high_watermark: *high_watermark,
            root,
            applied_bytes: *applied_bytes,
        }
    }

    pub fn epochs<T>(&self, read: impl FnOnce(&Epochs) -> T) -> T {
        read(&self.inner.lock().state.epochs)
    }

    pub fn producers<T>(&self, read: impl FnOnce(&Producers) -> T) -> T {
        read(&self.inner.lock().state.producers)
    }

    pub fn transactions<T>(&self, read: impl FnOnce(&Transactions) -> T) -> T {
        read(&self.inner.lock().state.transactions)
    }

    pub fn open_transaction(&self, producer_id: i64) -> Option<OpenTransaction> {
        self.transactions(|all| all.open().0.get(&producer_id).copied())
    }

    pub fn compacted(&self) -> Compacted {
        self.inner.lock().state.compacted.clone()
    }

    pub fn open_in_bucket(&self) -> OpenTransactions {
        self.inner.lock().state.open_in_bucket.clone()
    }

    pub fn snapshot(&self) -> PartitionSnapshot {
        self.inner.lock().state.clone()
    }

    /// Forgets the aborts of records that have expired, or that only the bucket has.
    pub fn forget_aborts_before(&self, offset: Offset) {
        self.inner.lock().state.transactions.forget_before(offset);
    }

    pub fn published(&self, end: Offset) -> Bytes {
        self.inner.lock().state.published(end)
    }

    pub(crate) fn removals<T>(&self, read: impl FnOnce(&Removals) -> T) -> T {
        read(&self.inner.lock().state.removals)
    }

    pub(crate) fn unreleased_commits<T>(&self, act: impl FnOnce(&mut UnreleasedCommits) -> T) -> T {
        act(&mut self.inner.lock().state.unreleased_commits)
    }

    /// Whether the leader of `term` knows the producer. Batches that were only admitted in an
    /// earlier term don't count, because they may have been truncated since.
    pub fn knows_producer(&self, term: Term, id: i64) -> bool {
        let inner = self.inner.lock();
        let is_ahead = inner.ahead_epoch == term.0 as i32 && inner.ahead.contains_key(&id);
        is_ahead || inner.state.producers.get(id).is_some()
    }

    /// Gives `act` the HTTP message ids that have not expired.
    pub(crate) fn message_ids<T>(&self, act: impl FnOnce(&mut MessageIds) -> T) -> T {
        let ids = &mut self.inner.lock().state.messages;
        ids.expire(&*self.clock, Instant::now());
        act(ids)
    }

    pub fn expire_producers(&self) {
        self.inner.lock().state.messages.expire(&*self.clock, Instant::now());
        let Some(now_ms) = self.clock.checked_ms() else { return };
        let (expiry_ms, state) = (self.clock.expiry_ms(), &mut self.inner.lock().state);
        state.producers.limit_times(now_ms);
        state.producers.expire(expiry_ms.saturating_sub(PRODUCER_IDLE_MS_MAX));
    }

    /// Notes that all committed records have been appended by now.
    pub fn mark_append_time(&self) {
        let Inner { state, high_watermark, .. } = &mut *self.inner.lock();
        if let Some(now_ms) = self.clock.checked_ms() {
            let latest_ms = now_ms.saturating_add(TOLERANCE_MS);
            let start = state.recoverable_start();
            let end = state.unstamped_end.unwrap_or_default().max(*high_watermark);
            state.append_times.mark(start, end, latest_ms);
        }
    }

    pub fn append_times<T>(&self, read: impl FnOnce(&AppendTimes) -> T) -> T {
        read(&self.inner.lock().state.append_times)
    }

    /// Has `watcher` notified of new records, for as long as it lives.
    pub fn watch(&self, id: PartitionId, watcher: &Arc<Watcher>) {
        self.inner.lock().watchers.add(id, watcher);
    }

    pub fn wake(&self) {
        self.inner.lock().watchers.wake();
    }

    pub fn uploader(&self) -> Option<Uploader> {
        self.inner.lock().uploader.clone()
    }

    pub fn set_uploader(&self, uploader: Option<Uploader>) {
        self.inner.lock().uploader = uploader;
        self.note_activity();
    }

    /// Notes the exact backlog as of `bounds`, which later batches are then counted onto.
    pub fn set_backlog(&self, bounds: &Bounds, backlog_bytes: u64) {
        self.inner.lock().backlog_baseline_bytes =
            bounds.applied_bytes as i64 - backlog_bytes as i64;
    }

    /// Takes the state that another cluster has published.
    pub fn replace_with_published(&self, state: PartitionSnapshot) {
        let mut inner = self.inner.lock();
        inner.high_watermark = state.root.end_offset();
        inner.state = state;
        inner.chunks = CheckpointChunks::default();
        inner.watchers.wake();
    }
}

impl StateMachine for PartitionState {
    fn admit(&self, header: &Header, batch: &[u8]) -> Sequence {
        if let Some(required) = required_offset(batch) {
            return if required == header.base_offset {
                Sequence::Next
            } else {
                Sequence::OutOfOrder
            };
        }
        if !header.has_producer() || planted("retry-stored-twice") {
            return Sequence::Next;
        }
        if has_message_id(header) {
            return self.message_ids(|ids| ids.admit(header));
        }
        let (inner, id) = (&mut *self.inner.lock(), header.producer_id);
        if inner.ahead_epoch != header.leader_epoch {
            inner.ahead_epoch = header.leader_epoch;
            inner.ahead.clear();
        }
        let known =
            inner.ahead.get(&id).map(|(producer, _)| producer).or(inner.state.producers.get(id));
        let sequence = known.map_or(Sequence::Next, |producer| producer.check(header));
        if sequence == Sequence::Next {
            let mut producer = known.cloned();
            producer.iter_mut().for_each(|producer| producer.record(header, 0));
            let producer = producer.unwrap_or_else(|| Producer::new(header, 0));
            inner.ahead.insert(id, (producer, header.base_offset));
        }
        sequence
    }

    fn apply_batch(&self, header: &Header, batch: &[u8]) {
        let inner = &mut *self.inner.lock();
        inner.applied_bytes += header.size_bytes as u64;
        // A time that is not known yet is filled in by `expire_producers`.
        let now_ms = header.has_producer().then(|| self.clock.checked_ms()).flatten();
        inner.state.apply_batch(header, batch, now_ms.unwrap_or(i64::MAX), self.producers_max);
        if has_message_id(header) {
            inner.state.messages.expire(&*self.clock, Instant::now());
        }
        let ahead = inner.ahead.get(&header.producer_id);
        if ahead.is_some_and(|(_, last)| *last <= header.base_offset) {
            inner.ahead.remove(&header.producer_id);
        }
    }

    fn apply_command(&self, command: &[u8]) -> io::Result<Bytes> {
        let command = unpack(command).map_err(io::Error::other)?;
        let ends_undo =
            matches!(command, PartitionCommand::UpdateRemovals(_) | PartitionCommand::Purge);
        let inner = &mut *self.inner.lock();
        // It is set under the lock, so whoever sees it then reads the state after the purge.
        self.was_purged.fetch_or(matches!(command, PartitionCommand::Purge), Relaxed);
        let old_start = inner.state.log_start;
        inner.state.apply(command);
        if inner.state.log_start != old_start || ends_undo {
            inner.uploader.iter().for_each(Uploader::changed);
            inner.watchers.wake();
        }
        Ok(Bytes::new())
    }

    fn advance(&self, applied: Position) {
        let inner = &mut *self.inner.lock();
        inner.state.epochs.observe(applied.term.0 as i32, applied.offset);
        if inner.high_watermark != applied.offset {
            inner.high_watermark = applied.offset;
            inner.watchers.wake();
            let backlog_bytes = (inner.applied_bytes as i64 - inner.backlog_baseline_bytes) as u64;
            inner.uploader.iter().for_each(|uploader| uploader.appended(backlog_bytes));
        }
        self.note_activity();
    }

    fn request_maintenance(&self) {
        self.note_activity();
    }

    fn encode(&self) -> Vec<u8> {
        pack(&self.inner.lock().state)
    }

    fn restore(&self, state: &[u8]) -> io::Result<()> {
        let state: PartitionSnapshot = unpack(state).map_err(io::Error::other)?;
        let mut inner = self.inner.lock();
        // The purge may have been recorded just before a kill, or have come in a snapshot.
        self.was_purged.fetch_or(state.purged_end > inner.state.purged_end, Relaxed);
        inner.state = state.with_untracked_appends();
        inner.chunks = CheckpointChunks::default();
        Ok(())
    }

    fn encode_checkpoint(&self) -> (Vec<u8>, Vec<Bytes>) {
        let Inner { state, chunks, .. } = &mut *self.inner.lock();
        chunks.split(state)
    }

    fn restore_chunks(&self, chunks: &[Bytes]) -> io::Result<()> {
        let inner = &mut *self.inner.lock();
        inner.chunks = CheckpointChunks::join(&mut inner.state, chunks)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use esker_manifest::{Change, Edit, Entry};
    use esker_segment::batch::{Builder, end_marker};

    use super::*;

    struct Fixed;

    impl Clock for Fixed {
        fn now_ms(&self) -> i64 {
            99
        }
    }

    #[test]
    fn a_producer_that_was_only_admitted_is_unknown_in_a_later_term() {
        let state = PartitionState::new(Arc::new(Fixed), 1);
        let mut batch = Builder::new().producer(7, 0, 0);
        batch.push(42, None, None, &[]);
        let batch = batch.finish();
        let header = Header { leader_epoch: 1, ..Header::parse(&batch).unwrap() };
        assert_eq!(state.admit(&header, &batch), Sequence::Next);
        assert!(state.knows_producer(Term(1), 7));
        assert!(!state.knows_producer(Term(3), 7));
        state.apply_batch(&header, &batch);
        assert!(state.knows_producer(Term(3), 7));
    }

    #[test]
    fn a_purge_that_is_known_only_from_a_checkpoint_has_its_copies_erased() {
        let [state, copy] = [(); 2].map(|()| PartitionState::new(Arc::new(Fixed), 1));
        let is_erasure_due = || {
            copy.restore(&state.encode()).unwrap();
            copy.was_purged.swap(false, Relaxed)
        };
        state.apply_command(&pack(&PartitionCommand::Trim(Offset(5)))).unwrap();
        assert!(!is_erasure_due());
        state.apply_command(&pack(&PartitionCommand::Purge)).unwrap();
        assert!(is_erasure_due());
        assert!(!is_erasure_due());
    }

    #[test]
    fn a_state_that_is_ahead_of_the_log_remembers_its_batches_without_timestamps() {
        let [leader, follower] = [(); 2].map(|()| PartitionState::new(Arc::new(Fixed), 1));
        let mut batch = Builder::new();
        batch.push(-1, None, None, &[]);
        let batch = batch.finish();
        let header = Header { base_offset: Offset(8), ..Header::parse(&batch).unwrap() };
        leader.apply_batch(&header, &batch);

        follower.restore(&leader.encode()).unwrap();
        follower.advance(Position { index: 6, term: Term(1), offset: Offset(5) });
        follower.mark_append_time();
        assert_eq!(follower.append_times(|it| it.stamped_end(Offset(5))), Some(Offset(8)));
    }

    #[test]
    fn a_checkpoint_does_not_grow_with_the_aborts_and_a_snapshot_has_them_all() {
        let state = PartitionState::new(Arc::new(Fixed), 1);
        let mut data = Builder::new().producer(7, 1, 0).transactional();
        data.push(42, None, None, &[]);
        let transaction = [data.finish(), end_marker(7, 1, false, 42)];
        let mut batches = (0..).map(Offset).zip(transaction.iter().cycle());
        let mut abort = |count: usize| {
            for (base_offset, batch) in batches.by_ref().take(2 * count) {
                state.apply_batch(&Header { base_offset, ..Header::parse(batch).unwrap() }, batch);
            }
            state.encode_checkpoint()
        };
        let (early, early_chunks) = abort(256 + 10);
        let (late, late_chunks) = abort(20 * 256);
        assert!(late.len() <= early.len() + 16, "{} bytes, after {}", late.len(), early.len());
        assert_eq!((early_chunks.len(), late_chunks.len()), (1, 21));
        assert_eq!(late_chunks[0].as_ptr(), early_chunks[0].as_ptr(), "it was encoded again");

        let count = |state: &PartitionState| {
            state.transactions(|all| all.aborted(&(Offset(0)..Offset(i64::MAX))).len())
        };
        let copy = PartitionState::new(Arc::new(Fixed), 1);
        copy.restore(&late).unwrap();
        copy.restore_chunks(&late_chunks).unwrap();
        assert_eq!(count(&copy), 21 * 256 + 10);
        // A snapshot replaces the chunks that a follower had.
        state.forget_aborts_before(Offset(2 * 10));
        copy.restore(&state.encode()).unwrap();
        assert_eq!(count(&copy), 21 * 256);
        assert_ne!(copy.encode_checkpoint().1[0], late_chunks[0]);
    }

    /// Spelled out from `docs/formats.md`.
    #[test]
    fn golden_bytes_of_transactions() {
        let state = PartitionState::new(Arc::new(Fixed), 2);
        let data = |producer_id| {
            let mut batch = Builder::new().producer(producer_id, 1, 0).transactional();
            batch.push(42, None, None, &[]);
            batch.finish()
        };
        for (offset, batch) in (0..).zip([data(7), data(8), end_marker(7, 1, false, 42)]) {
            let header = Header { base_offset: Offset(offset), ..Header::parse(&batch).unwrap() };
            state.apply_batch(&header, &batch);
        }
        let open = b"\x81\x08\x82\xacfirst_offset\x01\xaeproducer_epoch\x01";
        let edit = b"\x81\xa8EditAmid\x92\x82\xacfrom_version\0\xa6change\x81\xa4Trim\x02";
        state.apply_command(&[&edit[..], open].concat()).unwrap();

        let golden = [
            &b"\xactransactions\x84\xa4open"[..],
            open,
            b"\xa6oldest\x01\xa7aborted\x91\x92",
            b"\x83\xabproducer_id\x07\xacfirst_offset\0\xadmarker_offset\x02\x01\xaaknown_from\0",
            b"\xaeopen_in_bucket",
            open,
        ];
        assert!(state.encode().ends_with(&golden.concat()));
        assert!(state.published(Offset(2)).ends_with(&[&b"\xa4open"[..], open].concat()));
    }

    /// Spelled out from `docs/formats.md`.
    #[test]
    fn golden_bytes_of_a_compacted_log() {
        let log = [
            &b"\x85\xa3end\x09\xa6blocks\x91\x85\xa5index\x0c\xabbase_offset\0"[..],
            b"\xabnext_offset\x09\xaasize_bytes\x50\xb4largest_timestamp_ms\x2a",
            b"\xa9end_index\x0d\xa8progress\x83\xa3end\x09\xa7horizon\0\xa7burials\x90",
            b"\xb0waits_for_bucket\xc2",
        ]
        .concat();
        let command = |bucket_end| [&b"\x81\xacCompactedLog\x92"[..], &[bucket_end], &log].concat();
        let state = PartitionState::new(Arc::new(Fixed), 1);
        state.apply_command(&command(1)).unwrap();
        assert_eq!(state.bounds().compacted_end, Offset(0));
        state.apply_command(&command(0)).unwrap();
        assert!(state.encode().ends_with(&[&b"\xadcompacted_log"[..], &log].concat()));
        assert_eq!(state.bounds().needed_index(), 12);
    }

    /// Spelled out from `docs/formats.md`.
    #[test]
    fn golden_bytes_of_undo_and_of_a_commit_marker() {
        let state = PartitionState::new(Arc::new(Fixed), 1);
        let starts = || (state.bounds().recoverable_start, state.bounds().log_start);
        state.apply_command(b"\x81\xafTrimRecoverably\x92\x05\x2a").unwrap();
        assert_eq!(starts(), (Offset(0), Offset(5)));
        state.apply_command(b"\xa5Purge").unwrap();
        assert_eq!(starts(), (Offset(5), Offset(5)));

        let commit = esker_types::CommitId { shard: 1, number: 2 };
        let marker = esker_segment::batch::commit_marker(7, 0, Default::default(), commit, 42);
        let header = Header { base_offset: Offset(6), ..Header::parse(&marker).unwrap() };
        state.apply_batch(&header, &marker);
        let unreleased =
            [&b"\xb2unreleased_commits\x81\xc4\x10"[..], &[0; 16], b"\x91\x94\x01\x02\x06\x06"]
                .concat();
        let golden = [&b"\xaapurged_end\x05\xb2last_commit_marker\x06"[..], &unreleased].concat();
        assert!(state.encode().ends_with(&golden));
        assert!(state.published(Offset(7)).ends_with(&unreleased));
    }

    /// Spelled out from `docs/formats.md`. The manifest's own tests pin an entry's bytes.
    #[test]
    fn golden_bytes() {
        let entry = Entry { next_offset: Offset(2), ..Entry::default() };
        let stored = [b"\xc4\x49", &Bytes::from(entry)[..]].concat();
        let edit = |change| {
            PartitionCommand::Edit(Edit { from_version: 0, change }, OpenTransactions::default())
        };
        let edited = |change: &[u8], argument: &[u8]| {
            [b"\x81\xa4Edit\x82\xacfrom_version\0\xa6change\x81", change, argument].concat()
        };
        let state = PartitionState::new(Arc::new(Fixed), 1);
        // Of the edits, only the first finds its version.
        for (command, golden) in [
            (PartitionCommand::Barrier, b"\xa7Barrier".to_vec()),
            (PartitionCommand::ForgetProducers, b"\xafForgetProducers".to_vec()),
            (PartitionCommand::Trim(Offset(1)), b"\x81\xa4Trim\x01".to_vec()),
            (edit(Change::Append(entry)), edited(b"\xa6Append", &stored)),
            (edit(Change::Fold(entry)), edited(b"\xa4Fold", &stored)),
            (edit(Change::Unfold(vec![entry])), edited(b"\xa6Unfold\x91", &stored)),
            (edit(Change::Replace(vec![entry])), edited(b"\xa7Replace\x91", &stored)),
            (edit(Change::Trim(Offset(1))), edited(b"\xa4Trim", b"\x01")),
        ] {
            assert_eq!(pack(&command), golden, "{command:?}");
            state.apply_command(&golden).unwrap();
        }
        let mut batch = Builder::new().producer(7, 1, 5);
        batch.push(42, None, None, &[]);
        let header = Header::parse(&batch.finish()).unwrap();
        state.apply_batch(&Header { base_offset: Offset(2), leader_epoch: 3, ..header }, &[]);

        let golden = [
            &b"\x84\xa9log_start\x01"[..],
            b"\xa4root\x84\xa7version\x01\xacstart_offset\0\xaaend_offset\x02\xa7entries\x91",
            &stored,
            b"\xa6epochs\x91\x92\x03\x02",
            b"\xa9producers\x81\xa5by_id\x81\x07\x83\xa5epoch\x01\xaawritten_ms\x63\xa7batches\x91",
            b"\x84\xadbase_sequence\x05\xadlast_sequence\x05\xabbase_offset\x02\xactimestamp_ms\x2a",
        ]
        .concat();
        assert_eq!(state.encode(), golden);
        let restored = PartitionState::new(Arc::new(Fixed), 1);
        restored.restore(&golden).unwrap();
        assert_eq!(restored.encode(), golden);
    }
}
