//! Documents that are published as a full copy and deltas.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use esker_tiering::{Bucket, ChainWriter, ChainedState, Document, Error, Owner, Severity, Store};
use esker_types::envelope::Format;
use futures::{FutureExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::faulty_store::{Fault, FaultyStore};
use crate::fixture::CLUSTER;

const DOCUMENT: Document<'static> = Document::Public("catalog");
const FIRST_BYTES: u64 = 20_000;
const BYTES_PER_VERSION: u64 = 100;

/// Each version adds some bytes to the last, so a reader joins the objects of a chain end to end.
#[derive(Clone)]
struct Growing(u64);

impl ChainedState for Growing {
    fn full_copy(&self) -> Vec<u8> {
        let mut content = vec![0; FIRST_BYTES as usize];
        content.extend(self.delta_from(&Growing(0)).unwrap());
        content
    }

    fn delta_from(&self, base: &Growing) -> Option<Vec<u8>> {
        let added = (base.0..self.0).map(|version| [version as u8; BYTES_PER_VERSION as usize]);
        Some(Vec::from_iter(added).concat())
    }
}

fn bucket_on(objects: Arc<dyn ObjectStore>) -> Bucket {
    Bucket::new(Store::wrap(objects, "memory"), Owner::founder(CLUSTER))
}

fn new_bucket() -> (FaultyStore, Bucket) {
    let faulty = FaultyStore::default();
    let bucket = bucket_on(Arc::new(faulty.clone()));
    (faulty, bucket)
}

async fn publish(
    writer: &mut ChainWriter<Growing>,
    bucket: &Bucket,
    version: u64,
) -> Result<(), Error> {
    writer.publish(bucket, version, &Growing(version)).await
}

/// Checks that the highest version is whole, and returns the versions of its objects.
async fn read_whole(bucket: &Bucket) -> Vec<u64> {
    let chain = bucket.read_document_chain(DOCUMENT, &[]).await.unwrap().unwrap();
    let (versions, contents): (Vec<u64>, Vec<Vec<u8>>) =
        chain.objects.into_iter().map(|(version, bytes)| (version, bytes.to_vec())).unzip();
    let expected = Growing(versions[versions.len() - 1]).full_copy();
    assert!(contents.concat() == expected, "the chain {versions:?} has the wrong content");
    versions
}

async fn keys(faulty: &FaultyStore) -> Vec<Path> {
    faulty.memory.list(None).map_ok(|object| object.location).try_collect().await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_version_costs_its_writer_and_its_reader_about_what_it_changes() {
    let ((faulty, bucket), mut writer) = (new_bucket(), ChainWriter::new(DOCUMENT));
    let (mut full_copies, mut chain) = (Vec::new(), Vec::new());
    for version in 1..=500 {
        publish(&mut writer, &bucket, version).await.unwrap();
        let known = Vec::from_iter(chain.iter().map(|it| (bucket.owner.generation, *it)));
        let news = bucket.read_document_chain(DOCUMENT, &known).await.unwrap().unwrap();
        assert_eq!(news.objects.len(), 1);

        chain = read_whole(&bucket).await;
        assert!(chain.len() <= 10, "{chain:?}");
        assert_eq!(keys(&faulty).await.len(), chain.len());
        full_copies.extend((chain.len() == 1).then_some(version));
    }
    assert!((2..=5).contains(&full_copies.len()), "{full_copies:?}");
    // Full copies alone would come to over 22 MB.
    let uploaded = bucket.store.counters().put.bytes.load(Relaxed);
    assert!(uploaded < 15 * 500 * BYTES_PER_VERSION, "{uploaded}");
}

#[tokio::test(start_paused = true)]
async fn a_lost_base_is_an_error_until_the_writer_has_replaced_it() {
    let ((faulty, bucket), mut writer) = (new_bucket(), ChainWriter::new(DOCUMENT));
    bucket.store.claim(bucket.owner).await.unwrap();
    let lose_base = async || {
        let mut stored = keys(&faulty).await.into_iter();
        let base = stored.find(|key| key.to_string().contains("/state/")).unwrap();
        faulty.memory.delete(&base).await.unwrap();
        base.to_string()
    };
    for version in [1, 2] {
        publish(&mut writer, &bucket, version).await.unwrap();
    }
    assert_eq!(writer.is_intact(&bucket).await, Ok(true));

    let key = lose_base().await;
    let read = bucket.read_document_chain(DOCUMENT, &[]).await;
    assert_eq!(read, Err(Error::Missing { key: key.clone() }));
    let findings = bucket.store.examine(1).await;
    let finding = findings.iter().find(|it| it.check == "catalog").unwrap();
    assert_eq!((finding.verdict, &finding.detail), (Severity::Fault, &format!("{key} is missing")));
    assert_eq!(writer.is_intact(&bucket).await, Ok(false));
    publish(&mut writer, &bucket, 2).await.unwrap();
    assert_eq!(read_whole(&bucket).await, [2]);

    // A new version notices the loss by itself.
    lose_base().await;
    publish(&mut writer, &bucket, 3).await.unwrap();
    assert_eq!(read_whole(&bucket).await, [3]);
    assert_eq!(bucket.store.counters().rewritten.load(Relaxed), 2);
}

/// Its full copy is just beyond the limit of one object.
#[derive(Clone)]
struct Large;

const LARGE_BYTES: usize = 256 << 20;

impl ChainedState for Large {
    fn full_copy(&self) -> Vec<u8> {
        vec![0; LARGE_BYTES]
    }

    fn delta_from(&self, _: &Large) -> Option<Vec<u8>> {
        // This is more than the list of the parts takes.
        Some(vec![1; 10_000])
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_copy_beyond_the_limit_of_an_object_is_stored_in_parts() {
    let ((faulty, bucket), mut writer) = (new_bucket(), ChainWriter::new(DOCUMENT));
    let read_sizes = async || {
        let chain = bucket.read_document_chain(DOCUMENT, &[]).await?.unwrap();
        let sizes = chain.objects.iter().map(|(version, bytes)| (*version, bytes.len()));
        Ok::<_, Error>(Vec::from_iter(sizes))
    };
    for version in [1, 2] {
        writer.publish(&bucket, version, &Large).await.unwrap();
    }
    assert_eq!(read_sizes().await, Ok(vec![(1, LARGE_BYTES), (2, 10_000)]));
    assert_eq!(writer.is_intact(&bucket).await, Ok(true));

    let part = keys(&faulty).await.into_iter().find(|key| key.extension() == Some("part")).unwrap();
    faulty.memory.delete(&part).await.unwrap();
    assert_eq!(read_sizes().await, Err(Error::Missing { key: part.to_string() }));
    assert_eq!(writer.is_intact(&bucket).await, Ok(false));
    writer.publish(&bucket, 2, &Large).await.unwrap();
    assert_eq!(read_sizes().await, Ok(vec![(2, LARGE_BYTES)]));
    assert_eq!(keys(&faulty).await.len(), 33, "32 parts and their list");
    assert_eq!(bucket.store.counters().rewritten.load(Relaxed), 1);

    publish(&mut ChainWriter::new(DOCUMENT), &bucket, 3).await.unwrap();
    let [key] = <[Path; 1]>::try_from(keys(&faulty).await).unwrap();

    // The first release wrote a catalog of any size as one object.
    let mut object = Vec::new();
    Format { magic: *b"ESKD", version: 1 }.wrap(&[&Large.full_copy()[..]], &mut object);
    faulty.memory.put(&key, object.into()).await.unwrap();
    assert_eq!(read_sizes().await, Ok(vec![(3, LARGE_BYTES)]));
}

/// The new leader's first version is the old leader's last, and each goes on failing and retrying.
#[tokio::test(start_paused = true)]
async fn the_highest_version_is_whole_at_every_moment_while_two_leaders_write() {
    for seed in 0..20 {
        let ((faulty, bucket), mut random) = (new_bucket(), fastrand::Rng::with_seed(seed));
        let (mut old, mut new) = (ChainWriter::new(DOCUMENT), ChainWriter::new(DOCUMENT));
        for version in 1..=10 {
            publish(&mut old, &bucket, version).await.unwrap();
        }
        let direct = bucket_on(faulty.memory.clone());
        *faulty.script.check.lock() = Some(Box::new(move || {
            let reading = tokio::task::coop::unconstrained(read_whole(&direct));
            reading.now_or_never().expect("it is memory");
        }));
        faulty.script.set(move |_| match random.u8(..10) {
            0 => Fault::Refuse,
            1 => Fault::LoseReply,
            _ => Fault::Delay(random.u64(..100)),
        });
        let write = async |writer: &mut ChainWriter<Growing>, first: u64, last: u64| {
            for version in first..last {
                publish(writer, &bucket, version).await.ok();
            }
            while publish(writer, &bucket, last).await.is_err() {}
        };
        let handed_over = 11 + seed % 5;
        tokio::join!(write(&mut old, 11, handed_over), write(&mut new, handed_over, 25));

        faulty.script.set(|_| Fault::None);
        new.remove_late_objects(&bucket).await.unwrap();
        let chain = read_whole(&bucket).await;
        assert_eq!((chain.last(), chain.len()), (Some(&25), keys(&faulty).await.len()));
        assert_eq!(faulty.script.checks_unfinished.load(Relaxed), 0, "seed {seed}");
    }
}
