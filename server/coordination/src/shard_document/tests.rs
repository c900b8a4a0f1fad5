use std::sync::atomic::Ordering::Relaxed;

use esker_coordinator::{Change, Committed};
use esker_replication::StateMachine;
use esker_tiering::{Owner, Store};
use esker_types::{ClusterId, Offset, PartitionId, TopicId};
use futures::FutureExt;
use tempfile::TempDir;

use super::*;

const NAME: &str = "groups-0";
/// With the most metadata, this many offsets take 1 MiB.
const OFFSETS: i32 = 256;

struct Leader {
    directory: TempDir,
    bucket: Bucket,
    state: Arc<Replicated>,
    publisher: DocumentPublisher,
}

impl Leader {
    /// It has published a large shard.
    async fn new() -> Leader {
        let directory = TempDir::new().unwrap();
        let store = Store::directory(directory.path()).unwrap();
        let bucket = Bucket::new(store, Owner::founder(ClusterId::default()));
        let (state, publisher) = (Arc::default(), DocumentPublisher::default());
        let mut leader = Leader { directory, bucket, state, publisher };
        leader.commit(OFFSETS, 1);
        assert!(leader.publish().await > 1 << 20);
        leader
    }

    fn commit(&self, partitions: i32, offset: i64) {
        let committed = Committed {
            offset: Offset(offset),
            leader_epoch: -1,
            metadata: "m".repeat(4096).into(),
            wall_ms: 0,
            retention_ms: None,
        };
        let ids = (0..partitions).map(|index| PartitionId { topic: TopicId::default(), index });
        let offsets = ids.map(|id| (id, committed.clone())).collect();
        let commit = Change::Commit { group: "g".to_owned(), catalog_version: 1, offsets };
        self.state.apply_command(&pack(&[commit])).unwrap();
    }

    /// Checks that the bucket then has the shard's state, and returns the bytes that were uploaded.
    async fn publish(&mut self) -> u64 {
        let uploaded = &self.bucket.store.counters().put.bytes;
        let (before, term) = (uploaded.load(Relaxed), self.publisher.term);
        let version = self.publisher.publish(&self.bucket, NAME, &self.state, || term).await;
        let found = decode(&self.bucket.read_state(NAME).await.unwrap().unwrap()).unwrap();
        assert_eq!(version, Ok(found.version));
        assert!(pack(&found) == self.state.encode(), "the bucket has another state");
        uploaded.load(Relaxed) - before
    }
}

#[tokio::test]
async fn a_large_shard_uploads_what_has_changed_until_that_is_half_of_it() {
    let mut leader = Leader::new().await;
    assert_eq!(leader.publish().await, 0);
    leader.commit(1, 2);
    assert!(leader.publish().await < 5000);
    leader.commit(OFFSETS / 3, 3);
    assert!(leader.publish().await < 400 << 10);
    leader.commit(OFFSETS / 3, 4);
    assert!(leader.publish().await > 1 << 20);
    leader.commit(1, 5);
    assert!(leader.publish().await < 5000);
}

#[tokio::test]
async fn no_command_is_lost_when_publishing_is_cancelled_or_a_snapshot_is_restored() {
    let mut leader = Leader::new().await;
    leader.commit(2, 2);
    // A call that is cancelled leaves its draft.
    leader.publisher.begin_draft(&leader.state);
    leader.commit(1, 3);
    assert!(leader.publish().await < 30_000);

    let earlier = leader.state.encode();
    leader.commit(3, 4);
    leader.state.restore(&earlier).unwrap();
    leader.commit(1, 5);
    leader.publish().await;

    leader.publisher.enter_term(Term(2), &leader.state);
    leader.commit(2, 6);
    let cancelled = leader.publisher.publish(&leader.bucket, NAME, &leader.state, || Term(2));
    assert!(cancelled.now_or_never().is_none());
    leader.commit(1, 7);
    assert!(leader.publish().await < 1200 << 10);
}

#[tokio::test]
async fn a_deposed_leader_publishes_nothing_and_a_lost_part_is_replaced() {
    let mut leader = Leader::new().await;
    leader.commit(1, 2);
    let deposed = leader.publisher.publish(&leader.bucket, NAME, &leader.state, || Term(2)).await;
    assert_eq!(deposed, Err(Error::Stopped));
    assert_eq!(leader.bucket.highest_state(NAME).await, Ok(Some((1, 1))));
    leader.publish().await;

    let folder = leader.directory.path().join(format!("{}/state/{NAME}", ClusterId::default()));
    let mut paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let part = paths.find(|path| path.extension().is_some_and(|it| it == "part"));
    std::fs::remove_file(part.unwrap()).unwrap();
    assert!(leader.publish().await > 1 << 20);
    assert_eq!(leader.bucket.store.counters().rewritten.load(Relaxed), 1);
}
