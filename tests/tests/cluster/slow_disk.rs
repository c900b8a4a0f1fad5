//! A partition that waits for the disk holds up no other partition's requests, and gets another
//! leader if the wait is long.

use std::time::Duration;

use esker_client::Client;
use esker_segment::batch::{Builder, Compression};
use esker_tests::{Esker, Minio, WAIT_LIMIT, eventually};
use fastrand::Rng;
use tokio::time::timeout;

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, batch};
use crate::shim::Shim;

#[tokio::test]
async fn a_thread_serves_other_partitions_while_one_waits_for_a_new_segment() {
    let shim = Shim::build().await;
    let mut node = shim.preload(Esker::new()).flag("--threads", "1").start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let settings = [FOREVER, ("segment.bytes", "1048576"), ("remote.storage.enable", "false")];
    let mut stalled = Log::create(&client, "stalled", &settings).await;
    let mut other = Log::create(&client, "other", &settings).await;
    let mut rng = Rng::with_seed(1);
    let mut record = |size_bytes| vec![Entry::random(&mut rng, LONG_AGO_MS, size_bytes)];
    stalled.append(Compression::None, record(700_000)).await;
    other.append(Compression::None, record(100)).await;

    shim.hold_rolls();
    let mut rolling = Box::pin(stalled.produce(batch(Builder::new(), &record(700_000))));
    tokio::select! {
        offset = &mut rolling => panic!("the segment has not rolled: {offset:?}"),
        () = eventually("the roll has begun", async || shim.is_holding_a_roll()) => {}
    }
    // This fetch waits for the lock that the stalled append holds.
    let reader =
        Log { client: client.with_own_connections(), topic: "stalled".into(), entries: vec![] };
    let mut reading = Box::pin(reader.fetch(0));
    assert!(timeout(Duration::from_millis(500), &mut reading).await.is_err());

    let served = async {
        other.append(Compression::None, record(100)).await;
        other.assert_holds_from(0).await;
    };
    timeout(WAIT_LIMIT, served).await.expect("the other partition is held up");
    shim.release_rolls();
    assert_eq!(rolling.await, Ok(1));
    assert!(reading.await.unwrap().len() > 700_000);
    node.assert_no_crash();
}

#[tokio::test]
async fn a_leader_whose_disk_hangs_is_replaced() {
    let (minio, rng) = (Minio::start().await, &mut Rng::with_seed(1));
    let shims = [Shim::build().await, Shim::build().await, Shim::build().await];
    let initial_nodes = shims.each_ref().map(|shim| shim.preload(Esker::new().on(&minio)));
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    let settings = [FOREVER, ("segment.bytes", "1048576")];
    let mut log = Log::create(&cluster.client(1).await, "events", &settings).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    log.append(Compression::None, vec![Entry::random(rng, LONG_AGO_MS, 700_000)]).await;

    let shim = &shims[leader as usize - 1];
    shim.hold_rolls();
    let rolling = batch(Builder::new(), &[Entry::random(rng, LONG_AGO_MS, 700_000)]);
    let connection = cluster.connection(leader).await;
    let _unanswered = connection.produce(&log.topic, 0, -1, rolling).await.unwrap();
    eventually("the roll has begun", async || shim.is_holding_a_roll()).await;

    let followers =
        [cluster.connection(others(leader)[0]).await, cluster.connection(others(leader)[1]).await];
    let small = batch(Builder::new(), &[Entry::random(rng, LONG_AGO_MS, 100)]);
    eventually("a follower has taken over", async || {
        let mut is_stored = false;
        for follower in &followers {
            is_stored |=
                follower.produce("events", 0, -1, small.clone()).await.unwrap().await.is_ok();
        }
        is_stored
    })
    .await;
    shim.release_rolls();
}
