//! The manifest of a 1 PiB partition, with one real fragment and the index nodes above it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use bytesize::{KIB, MIB, PIB};
use esker_host::{Random, SystemClock};
use esker_manifest::{Change, Edit, Entry, FAN_OUT, ObjectName, Retention, Root, index_node};
use esker_segment::batch::Builder;
use esker_tests::WAIT_LIMIT;
use esker_tiering::{
    Bucket, Owner, PartitionError, Reader, Settings, Store, UploadSource, Uploaders, View,
};
use esker_types::{ClusterId, Offset, PartitionId, Term, TopicId};
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use uuid::Uuid;

pub const PARTITION: PartitionId = PartitionId { topic: TopicId(Uuid::from_u128(1)), index: 0 };
const CLUSTER: ClusterId = ClusterId(Uuid::from_u128(2));
const FRAGMENT_BYTES: u64 = 64 * MIB;
const FRAGMENTS: i64 = (PIB / FRAGMENT_BYTES) as i64;
const FRAGMENT_RECORDS: i64 = (FRAGMENT_BYTES / KIB) as i64;
const BATCH_RECORDS: i64 = 256;

pub struct Petabyte {
    pub bucket: Bucket,
    pub root: Arc<Root>,
    /// A record in the real fragment, which lies at the tree's full depth.
    pub wanted: Offset,
}

/// One record a millisecond.
pub fn timestamp_ms(offset: Offset) -> i64 {
    offset.0
}

impl Petabyte {
    pub async fn write(objects: Arc<dyn ObjectStore>) -> Petabyte {
        let bucket = Bucket::new(Store::wrap(objects.clone(), "MinIO"), Owner::founder(CLUSTER));
        let real = upload(&bucket, Offset(FRAGMENTS * 2 / 5 * FRAGMENT_RECORDS)).await;
        let (mut entries, mut groups) = (Vec::new(), Vec::new());
        let mut end = Offset(0);
        for level in levels() {
            let entry = entry(level, end, &real, &mut groups);
            entries.push(entry);
            end = entry.next_offset;
        }
        for (name, bytes) in groups {
            let ObjectName { level, base_offset: Offset(base), generation, term, id } = name;
            let folder = format!("{CLUSTER}/topics/{}/{}/data", PARTITION.topic, PARTITION.index);
            let key = format!("{folder}/{base:020}-{generation}-{term}-{id:016x}.group{level}");
            objects.put(&key.into(), bytes.into()).await.expect("a group is stored");
        }
        // Two edits reach the root that sixteen million appends and their folds would.
        let mut root = Root::default();
        let everything = Entry { next_offset: end, ..Entry::default() };
        for change in [Change::Append(everything), Change::Replace(entries)] {
            root.apply(&root.edit(change)).expect("the entries tile the log");
        }
        assert!(root.size_bytes() >= PIB && root.foldable(FAN_OUT).is_none(), "the root's shape");
        Petabyte { bucket, root: root.into(), wanted: real.base_offset() + FRAGMENT_RECORDS / 3 }
    }
}

/// The level of each entry of the root, once folding has left its margins.
fn levels() -> impl Iterator<Item = u8> {
    let margin = FAN_OUT / 8;
    let fold = |count: usize| ((count - margin) / FAN_OUT, (count - margin) % FAN_OUT + margin);
    let (groups, fragments) = fold(FRAGMENTS as usize - margin);
    let (upper_groups, groups) = fold(groups);
    let runs = [(0, margin), (2, upper_groups), (1, groups), (0, fragments)];
    runs.into_iter().flat_map(|(level, count)| std::iter::repeat_n(level, count))
}

/// The entry of `level` that starts at `base`. Each index node above `real` is added to `groups`.
fn entry(level: u8, base: Offset, real: &Entry, groups: &mut Vec<(ObjectName, Vec<u8>)>) -> Entry {
    let fragments = (FAN_OUT as i64).pow(level.into());
    let records = fragments * FRAGMENT_RECORDS;
    let (name, next_offset) =
        (ObjectName { level, base_offset: base, ..real.name }, base + records);
    if !(base..next_offset).contains(&real.base_offset()) {
        let largest_timestamp_ms = timestamp_ms(next_offset + -1);
        let size_bytes = fragments as u64 * FRAGMENT_BYTES;
        return Entry { name, next_offset, size_bytes, largest_timestamp_ms, ..*real };
    }
    if level == 0 {
        return *real;
    }
    let bases = (0..FAN_OUT as i64).map(|child| base + child * (records / FAN_OUT as i64));
    let children: Vec<_> = bases.map(|base| entry(level - 1, base, real, groups)).collect();
    groups.push((name, index_node::encode(&children)));
    index_node::summarize(name, &children).expect("the children tile their group")
}

/// Has the server's own uploader store one whole fragment.
async fn upload(bucket: &Bucket, base: Offset) -> Entry {
    let mut root = Root::default();
    root.apply(&root.edit(Change::Trim(base))).unwrap();
    let bases = (0..FRAGMENT_RECORDS / BATCH_RECORDS).map(|batch| base + batch * BATCH_RECORDS);
    let log = Arc::new(Log { base, batches: bases.map(batch).collect(), root: root.into() });
    let reader = Reader::new(bucket.clone(), MIB, Handle::current());
    let uploaders = Uploaders::new(reader, Arc::new(SystemClock), Random::system(), 1);
    let (uploader, uploading) = uploaders.start(PARTITION, Term(1), log.clone());
    tokio::select! {
        flushed = uploader.flush(base + FRAGMENT_RECORDS) => flushed.expect("the upload succeeds"),
        _ = tokio::time::timeout(WAIT_LIMIT, uploading) => {
            panic!("the upload never ended: {:?}", uploader.status())
        }
    }
    let root = log.root.lock();
    let [fragment] = *root.entries() else { panic!("the upload made {root:?}") };
    fragment
}

fn batch(base: Offset) -> Bytes {
    let mut batch = Builder::new();
    for record in 0..BATCH_RECORDS {
        batch.push(timestamp_ms(base + record), None, Some(&[0; KIB as usize]), &[]);
    }
    let mut batch = BytesMut::from(batch.finish());
    batch[..8].copy_from_slice(&base.0.to_be_bytes());
    batch.freeze()
}

/// A committed log of one fragment's batches.
struct Log {
    base: Offset,
    batches: Vec<Bytes>,
    root: Mutex<Root>,
}

impl Log {
    fn batches_from(&self, offset: Offset) -> &[Bytes] {
        &self.batches[((offset - self.base) / BATCH_RECORDS) as usize..]
    }
}

#[async_trait]
impl UploadSource for Log {
    fn view(&self) -> View {
        let root = Arc::new(self.root.lock().clone());
        let backlog = self.batches_from(root.end_offset()).iter();
        View {
            root,
            log_start: self.base,
            committed_end: self.base + FRAGMENT_RECORDS,
            held_from: None,
            rewritten_end: Offset(0),
            undo: Default::default(),
            backlog_bytes: backlog.map(|batch| batch.len() as u64).sum(),
            settings: Settings {
                uploads_enabled: true,
                compaction: None,
                // Room for the records' framing too.
                fragment_size_bytes: 2 * FRAGMENT_BYTES,
                fragment_age: Duration::from_secs(300),
                retention: Retention::default(),
            },
        }
    }

    async fn read(&self, from: Offset, bytes_max: usize) -> Result<Vec<Bytes>, PartitionError> {
        let count = (bytes_max / self.batches[0].len()).max(1);
        Ok(self.batches_from(from).iter().take(count).cloned().collect())
    }

    async fn commit(
        &self,
        edit: Edit,
        _: esker_segment::OpenTransactions,
    ) -> Result<(), PartitionError> {
        Ok(self.root.lock().apply(&edit)?)
    }

    fn state(&self, _: Offset) -> Bytes {
        Bytes::new()
    }
}
