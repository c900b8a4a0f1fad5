//! Owners, cluster state, and a directory as the store.

use std::fs;
use std::time::Duration;

use esker_host::Random;
use esker_tiering::{Bucket, Error, Owner, OwnerStatus, Store, StoreOptions};
use esker_types::{ClusterId, NodeId, Offset};
use object_store::ObjectStoreExt;
use tokio::time::{Instant, sleep, timeout};

use crate::faulty_store::{Fault, FaultyStore};
use crate::fixture::{CLUSTER, Fixture, ID, folder};

#[tokio::test(start_paused = true)]
async fn a_prefix_has_one_owner_and_a_restored_cluster_replaces_it() {
    let fixture = Fixture::new(1);
    let (old, store) = (&fixture.bucket, &fixture.bucket.store);
    assert_eq!(store.owner().await, Ok(None));
    let mut faults = [Fault::LoseReply].into_iter();
    fixture.faulty.script.set(move |_| faults.next().unwrap_or(Fault::None));
    assert!(matches!(store.claim(old.owner).await, Err(Error::Unavailable(_))));
    assert_eq!(store.claim(old.owner).await, Ok(()));
    let other_cluster = Owner::founder(ClusterId::default());
    assert!(matches!(store.claim(other_cluster).await, Err(Error::Fenced(_))));

    assert_eq!(old.read_state("catalog").await, Ok(None));
    old.publish_state("catalog", 8, b"eight").await.unwrap();
    old.publish_state("catalog", 9, b"nine").await.unwrap();
    old.publish_state("../groups/1", 1, b"offsets").await.unwrap();
    assert_eq!(fixture.objects().keys().len(), 3);

    let restored = Bucket::new(store.clone(), old.owner.restored(1));
    store.claim(restored.owner).await.unwrap();
    assert!(matches!(store.claim(old.owner.restored(2)).await, Err(Error::Fenced(_))));
    assert!(matches!(store.claim(old.owner).await, Err(Error::Fenced(_))));
    assert_eq!(store.owner().await, Ok(Some(restored.owner)));
    assert_eq!(restored.read_state("catalog").await.unwrap().unwrap().content, "nine");
    restored.publish_state("catalog", 1, b"restored").await.unwrap();
    assert!(matches!(old.publish_state("catalog", 10, b"late").await, Err(Error::Fenced(_))));
    assert_eq!(restored.read_state("catalog").await.unwrap().unwrap().content, "restored");
    assert_eq!(restored.read_state("../groups/1").await.unwrap().unwrap().content, "offsets");
}

pub fn empty_bucket() -> (FaultyStore, Bucket) {
    let faulty = FaultyStore::default();
    let store = Store::wrap(std::sync::Arc::new(faulty.clone()), "memory");
    (faulty, Bucket::new(store, Owner::founder(CLUSTER)))
}

#[tokio::test(start_paused = true)]
async fn heartbeats_and_documents_count_as_activity_and_an_outage_is_an_error() {
    let (faulty, bucket) = empty_bucket();
    let random = Random::seeded(1);
    let sign = tokio::select! {
        () = bucket.send_heartbeats(NodeId(7), &random) => unreachable!(),
        sign = bucket.watch_for_activity() => sign,
    };
    assert!(sign.unwrap().unwrap().contains("node 7"));

    let publish_late = async {
        sleep(Duration::from_secs(19)).await;
        bucket.publish_state("groups-0", 1, b"offsets").await.unwrap();
    };
    let (sign, ()) = tokio::join!(bucket.watch_for_activity(), publish_late);
    assert!(sign.unwrap().unwrap().contains("groups-0"));

    let began = Instant::now();
    assert_eq!(bucket.watch_for_activity().await, Ok(None));
    assert!((20..=22).contains(&began.elapsed().as_secs()));

    for fault in [Fault::Refuse, Fault::Hang] {
        let began = Instant::now();
        let is_down = move || began.elapsed() > Duration::from_secs(10);
        faulty.script.set(move |_| if is_down() { fault } else { Fault::None });
        assert!(matches!(bucket.watch_for_activity().await, Err(Error::Unavailable(_))));
        assert!(began.elapsed() <= Duration::from_secs(30));
    }
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_keeps_a_restore_in_force_without_its_owner_object() {
    let (faulty, old) = empty_bucket();
    let (store, restored) = (&old.store, Bucket::new(old.store.clone(), old.owner.restored(5)));
    assert_eq!(store.owner_status(old.owner).await, Ok(OwnerStatus::Absent));
    store.claim(restored.owner).await.unwrap();
    let random = Random::seeded(1);
    timeout(Duration::from_secs(1), restored.send_heartbeats(NodeId(1), &random))
        .await
        .unwrap_err();
    faulty.memory.delete(&"owners/0000000002".into()).await.unwrap();

    assert_eq!(store.owner().await, Ok(Some(restored.owner)));
    assert_eq!(store.owner_status(old.owner).await, Ok(OwnerStatus::TakenOver));
    assert_eq!(store.owner_status(old.owner.restored(6)).await, Ok(OwnerStatus::TakenOver));
    assert_eq!(store.owner_status(restored.owner).await, Ok(OwnerStatus::ClaimMissing));
    store.reclaim(restored.owner).await.unwrap();
    assert_eq!(store.owner_status(restored.owner).await, Ok(OwnerStatus::Holds));
    let other_cluster = Owner::founder(ClusterId::default());
    assert_eq!(store.owner_status(other_cluster).await, Ok(OwnerStatus::OtherCluster));
}

#[tokio::test]
async fn a_directory_is_left_with_no_staging_files_or_empty_folders() {
    let scratch = tempfile::tempdir().unwrap();
    let top = scratch.path().join("a bucket");
    let url = url::Url::from_file_path(&top).unwrap();
    assert!(Store::open_existing(url.as_str()).await.is_err() && !top.exists());
    let store = Store::open(url.as_str(), &StoreOptions::default()).await.unwrap();
    let fixture = Fixture::on(FaultyStore::default(), store, 1, 3);
    (0..6).for_each(|_| fixture.append(&[1], 10));
    fixture.flush().await;
    fixture.assert_replays(&fixture.reader).await;
    let staged = |term| {
        let name = format!("00000000000000000000-1-{term}-0000000000000000.fragment#1");
        top.join(folder()).join("data").join(name)
    };
    fs::write(staged(0), "torn").unwrap();
    fs::write(staged(2), "under way").unwrap();
    fixture.uploader.sweep(false).await.unwrap();
    assert_eq!((staged(0).exists(), staged(2).exists()), (false, true));

    fixture.alter(|log| log.start = Offset(5));
    fixture.flush().await;
    fixture.task.abort();
    let listed = fixture.bucket.list_topic(ID.topic).await.unwrap();
    assert!(listed.len() >= 2);
    assert!(listed.iter().all(|(key, size)| top.join(key).metadata().unwrap().len() == *size));
    assert_eq!(fixture.bucket.remove_topic(ID.topic).await, Ok(listed.len() as u64));
    assert!(!top.join(CLUSTER.to_string()).exists());
}

#[tokio::test]
async fn a_location_that_is_no_store_is_refused_with_the_fix() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let not_a_directory = format!("file://{}", file.path().display());
    for (location, fix) in [
        ("bucket/prefix", "write s3://"),
        ("gs://bucket", "write s3://"),
        ("s3:///prefix", "write s3://"),
        ("s3://bucket:9000/prefix", "write s3://"),
        ("file://relative/path", "write s3://"),
        (&not_a_directory, "name a directory"),
    ] {
        let error = Store::open(location, &StoreOptions::default()).await.err().unwrap();
        assert!(matches!(&error, Error::Misconfigured(text) if text.contains(fix)), "{error}");
    }
}

#[tokio::test]
async fn an_option_that_cannot_be_honoured_is_refused() {
    let scratch = tempfile::tempdir().unwrap();
    let directory = &*format!("file://{}", scratch.path().display());
    for (location, values, cause) in [
        ("s3://bucket", ["DEEP_ARCHIVE", "", ""], "needs a restore"),
        ("s3://bucket", ["standard-ia", "", ""], "one of STANDARD, STANDARD_IA"),
        ("s3://bucket", ["", "sse-c", ""], "one of AES256"),
        ("s3://bucket", ["", "AES256", "key"], "only for KMS"),
        ("s3://bucket", ["", "", "key"], "only for KMS"),
        (directory, ["STANDARD", "", ""], "cannot honour StorageClass"),
        (directory, ["", "AES256", ""], "cannot honour ServerSideEncryption"),
        (directory, ["", "", "key"], "cannot honour KmsKey"),
    ] {
        let [storage_class, encryption, kms_key] =
            values.map(|value| (!value.is_empty()).then(|| value.to_owned()));
        let options = StoreOptions { storage_class, encryption, kms_key };
        let error = Store::open(location, &options).await.err().unwrap();
        assert!(matches!(&error, Error::Misconfigured(text) if text.contains(cause)), "{error}");
    }
}
