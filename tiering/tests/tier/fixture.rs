//! A model partition, its leaders and their bucket.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use esker_host::{Clock, Random};
use esker_manifest::{Edit, Entry, Retention, Root, index_node};
use esker_segment::OpenTransactions;
use esker_segment::batch::{self, Batches, Builder, Header};
use esker_tiering::{
    Bucket, Compacted, Owner, PartitionError, Reader, Settings, Store, UploadLimits, UploadSource,
    Uploader, Uploaders, View, Workspace,
};
use esker_types::{ClusterId, Offset, PartitionId, Term, TopicId};
use futures::{FutureExt, TryStreamExt};
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::faulty_store::{FaultyStore, Operation, Script};

pub const CLUSTER: ClusterId = ClusterId(Uuid::from_u128(0xc));
pub const ID: PartitionId = PartitionId { topic: TopicId(Uuid::from_u128(0xa)), index: 7 };
pub const EPOCH: i32 = 5;

pub async fn sleep_seconds(seconds: f64) {
    sleep(Duration::from_secs_f64(seconds)).await;
}

/// A wall clock that starts at 0 and follows Tokio's.
struct WallClock(Instant);

impl Clock for WallClock {
    fn now_ms(&self) -> i64 {
        self.0.elapsed().as_millis() as i64
    }
}

/// What the partition's replicas have committed.
pub struct Log {
    pub term: Term,
    pub root: Arc<Root>,
    pub start: Offset,
    pub rewritten_end: Offset,
    /// The backlog's size counts the held batches too, as that of an unreadable log does.
    pub held_from: Option<Offset>,
    pub batches: Vec<(Header, Bytes)>,
    pub settings: Settings,
    pub views: u64,
    pub workspace: Option<Arc<Workspace>>,
    pub compacted: Compacted,
    pub start_after_purge: Offset,
}

impl Log {
    pub fn end(&self) -> Offset {
        self.batches.last().map_or(Offset(0), |(header, _)| header.next_offset())
    }

    pub fn from(&self, offset: Offset) -> &[(Header, Bytes)] {
        &self.batches[self.batches.partition_point(|(header, _)| header.next_offset() <= offset)..]
    }

    fn view(&mut self) -> View {
        self.views += 1;
        let backlog = self.from(self.root.end_offset());
        View {
            root: self.root.clone(),
            log_start: self.start,
            committed_end: self.end(),
            held_from: self.held_from,
            rewritten_end: self.rewritten_end,
            backlog_bytes: backlog.iter().map(|(_, bytes)| bytes.len() as u64).sum(),
            settings: self.settings,
            undo: Default::default(),
        }
    }
}

struct Leader {
    term: Term,
    log: Arc<Mutex<Log>>,
    script: Arc<Script>,
    /// A deposed leader hears nothing more, and goes on believing this.
    last_view: Mutex<View>,
}

impl Leader {
    async fn propose(
        &self,
        change: impl FnOnce(&mut Log) + Send + 'static,
    ) -> Result<(), PartitionError> {
        let (log, term) = (self.log.clone(), self.term);
        let effect =
            async move { Ok(Some(&mut *log.lock()).filter(|it| it.term == term).map(change)) };
        Ok(self.script.run(Operation::Commit, effect).await?.ok_or("deposed")?)
    }
}

#[async_trait]
impl UploadSource for Leader {
    fn view(&self) -> View {
        let mut log = self.log.lock();
        if log.term == self.term {
            *self.last_view.lock() = log.view();
        }
        self.last_view.lock().clone()
    }

    async fn read(&self, from: Offset, mut room: usize) -> Result<Vec<Bytes>, PartitionError> {
        let (log, mut runs) = (self.log.lock(), Vec::new());
        if from < log.root.end_offset() && log.batches.iter().all(|(it, _)| from < it.base_offset) {
            return Err("it has left the disk".into());
        }
        for (_, bytes) in log.from(from) {
            if bytes.len() > room && !runs.is_empty() {
                break;
            }
            room = room.saturating_sub(bytes.len());
            runs.push(bytes.clone());
        }
        Ok(runs)
    }

    async fn commit(&self, edit: Edit, _: OpenTransactions) -> Result<(), PartitionError> {
        self.propose(move |log| drop(Arc::make_mut(&mut log.root).apply(&edit))).await
    }

    async fn confirm(&self) -> Result<(), PartitionError> {
        self.propose(|_| {}).await
    }

    fn state(&self, end: Offset) -> Bytes {
        format!("state at {end}").into()
    }

    fn workspace(&self) -> Option<Arc<Workspace>> {
        self.log.lock().workspace.clone()
    }

    fn start_after_purge(&self) -> Offset {
        self.log.lock().start_after_purge
    }

    fn compacted(&self) -> Compacted {
        self.log.lock().compacted.clone()
    }

    async fn commit_compacted(&self, compacted: Compacted) -> Result<(), PartitionError> {
        self.propose(move |log| log.compacted = compacted).await
    }
}

pub struct Fixture {
    pub faulty: FaultyStore,
    pub bucket: Bucket,
    pub reader: Reader,
    pub log: Arc<Mutex<Log>>,
    pub uploader: Uploader,
    pub task: JoinHandle<()>,
    uploaders: Uploaders,
}

impl Fixture {
    pub fn new(fragment_size_bytes: u64) -> Fixture {
        Fixture::with_fan_out(fragment_size_bytes, 3)
    }

    pub fn with_fan_out(fragment_size_bytes: u64, fan_out: usize) -> Fixture {
        let faulty = FaultyStore::default();
        let store = Store::wrap(Arc::new(faulty.clone()), "memory");
        let fixture = Fixture::on(faulty, store, fragment_size_bytes, fan_out);
        let (memory, log) = (fixture.faulty.memory.clone(), fixture.log.clone());
        *fixture.faulty.script.check.lock() = Some(Box::new(move || {
            let objects = Objects(memory.clone());
            let committed = log.lock().root.clone();
            objects.named_by(&committed);
            if let Some(published) = objects.published().filter(|root| *root != committed) {
                objects.named_by(&published);
            }
        }));
        fixture
    }

    pub fn on(
        faulty: FaultyStore,
        store: Store,
        fragment_size_bytes: u64,
        fan_out: usize,
    ) -> Fixture {
        let bucket = Bucket::new(store, Owner::founder(CLUSTER));
        let reader = Reader::new(bucket.clone(), 64 << 20, Handle::current());
        let clock = Arc::new(WallClock(Instant::now()));
        let uploaders =
            Uploaders::new(reader.clone(), clock, Random::seeded(1), 4).with_fan_out(fan_out);
        let settings = Settings {
            uploads_enabled: true,
            compaction: None,
            fragment_size_bytes,
            fragment_age: Duration::from_secs(300),
            retention: Retention::default(),
        };
        let (root, start) = (Arc::default(), Offset(0));
        let log = Log {
            term: Term(1),
            root,
            start,
            batches: Vec::new(),
            settings,
            rewritten_end: Offset(0),
            held_from: None,
            views: 0,
            workspace: None,
            compacted: Compacted::default(),
            start_after_purge: Offset(0),
        };
        let log = Arc::new(Mutex::new(log));
        let (uploader, task) = start_uploader(&uploaders, &log, &faulty);
        Fixture { faulty, bucket, reader, log, uploader, task, uploaders }
    }

    /// Starts an uploader in the log's term, and returns the one before it, still running.
    pub fn start_uploader(&mut self) -> (Uploader, JoinHandle<()>) {
        let (uploader, task) = start_uploader(&self.uploaders, &self.log, &self.faulty);
        (std::mem::replace(&mut self.uploader, uploader), std::mem::replace(&mut self.task, task))
    }

    /// Replaces the uploader with one whose node has these limits.
    pub fn set_limits(&mut self, limits: UploadLimits) {
        self.task.abort();
        let (reader, clock) = (self.reader.clone(), Arc::new(WallClock(Instant::now())));
        self.uploaders = Uploaders::with_limits(reader, clock, Random::seeded(1), limits);
        self.start_uploader();
    }

    /// Appends a batch with one record for each timestamp, after a gap of offsets.
    pub fn append_after(&self, gap: i64, timestamps_ms: &[i64], value_bytes: usize) {
        let mut builder = Builder::new();
        let value = vec![b'x'; value_bytes];
        timestamps_ms.iter().for_each(|&at| builder.push(at, None, Some(&value), &[]));
        self.append_batch(gap, builder);
    }

    pub fn append_batch(&self, gap: i64, builder: Builder) {
        let mut bytes = builder.finish().to_vec();
        let mut log = self.log.lock();
        let front = batch::stamp(log.end() + gap, bytes.len(), EPOCH);
        bytes[..front.len()].copy_from_slice(&front);
        log.batches.push((Header::parse(&bytes).unwrap(), bytes.into()));
        self.uploader.appended(log.view().backlog_bytes);
    }

    pub fn append(&self, timestamps_ms: &[i64], value_bytes: usize) {
        self.append_after(0, timestamps_ms, value_bytes);
    }

    pub fn alter(&self, change: impl FnOnce(&mut Log)) {
        change(&mut self.log.lock());
        self.uploader.changed();
    }

    pub async fn flush(&self) {
        self.uploader.flush(Offset(i64::MAX)).await.unwrap();
    }

    pub fn root(&self) -> Arc<Root> {
        self.log.lock().root.clone()
    }

    pub fn objects(&self) -> Objects {
        Objects(self.faulty.memory.clone())
    }

    /// Reads the published root to its end, and compares that with the log.
    pub async fn assert_replays(&self, reader: &Reader) {
        let root = self.bucket.read_root(ID).await.unwrap().unwrap().published.root;
        let (mut offset, mut replayed) = (root.start_offset(), Vec::new());
        while offset < root.end_offset() {
            let runs = reader.read(ID, root.clone(), offset, 1 << 20, true).await.unwrap();
            assert!(!runs.is_empty());
            for run in runs {
                offset = Batches(&run).last().unwrap().unwrap().0.next_offset();
                replayed.extend_from_slice(&run);
            }
        }
        let log = self.log.lock();
        let expected: Vec<_> = log.from(log.start).iter().map(|(_, bytes)| &bytes[..]).collect();
        assert!(replayed == expected.concat(), "the bucket and the log differ");
    }

    pub fn assert_no_orphans(&self) {
        let (root, objects) = (self.root(), self.objects());
        let mut expected = objects.named_by(&root);
        expected.insert(format!("{}/roots/0000000001-{:020}", folder(), root.version()));
        assert_eq!(objects.keys(), expected);
        assert_eq!(self.faulty.script.checks_unfinished.load(SeqCst), 0);
    }
}

fn start_uploader(
    uploaders: &Uploaders,
    log: &Arc<Mutex<Log>>,
    faulty: &FaultyStore,
) -> (Uploader, JoinHandle<()>) {
    let term = log.lock().term;
    let last_view = Mutex::new(log.lock().view());
    let leader = Leader { term, log: log.clone(), script: faulty.script.clone(), last_view };
    let (uploader, run) = uploaders.start(ID, term, Arc::new(leader));
    (uploader, tokio::spawn(run))
}

pub fn folder() -> String {
    format!("{CLUSTER}/topics/{}/{}", ID.topic, ID.index)
}

/// An entry's key, as the documentation spells it.
pub fn key(entry: &Entry) -> String {
    let name = entry.name;
    let kind = if name.level == 0 { "fragment".into() } else { format!("group{}", name.level) };
    let (base, id) = (name.base_offset.0, name.id);
    format!("{}/data/{base:020}-{}-{}-{id:016x}.{kind}", folder(), name.generation, name.term)
}

/// The store's content, seen past its faults and without a pause.
pub struct Objects(Arc<dyn ObjectStore>);

impl Objects {
    pub fn keys(&self) -> BTreeSet<String> {
        at_once(self.0.list(None).map_ok(|it| it.location.to_string()).try_collect()).unwrap()
    }

    pub fn get(&self, key: &str) -> Bytes {
        at_once(async { self.0.get(&key.into()).await?.bytes().await }).unwrap()
    }

    pub fn put(&self, key: &str, bytes: Vec<u8>) {
        at_once(self.0.put(&key.into(), bytes.into())).unwrap();
    }

    pub fn delete(&self, key: &str) {
        at_once(self.0.delete(&key.into())).unwrap();
    }

    pub fn published(&self) -> Option<Arc<Root>> {
        let bucket = Bucket::new(Store::wrap(self.0.clone(), "memory"), Owner::founder(CLUSTER));
        at_once(bucket.read_root(ID)).unwrap().map(|highest| highest.published.root)
    }

    /// Panics if any of them is missing.
    pub fn named_by(&self, root: &Root) -> BTreeSet<String> {
        let (mut walk, mut named) = (root.walk(Offset(0)), BTreeSet::new());
        while let Some(entry) = walk.next() {
            let key = key(&entry);
            if entry.is_index_node() {
                walk.descend(index_node::decode(&entry, &self.get(&key)).unwrap());
            }
            named.insert(key);
        }
        assert_eq!(named.difference(&self.keys()).next(), None);
        named
    }
}

fn at_once<T>(future: impl Future<Output = T>) -> T {
    tokio::task::unconstrained(future).now_or_never().unwrap()
}
