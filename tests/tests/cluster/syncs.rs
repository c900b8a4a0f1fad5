//! The sync of one file is slow, or fails.

use std::time::Duration;

use esker_client::Client;
use esker_segment::batch::Builder;
use esker_tests::{Esker, Minio, WAIT_LIMIT, eventually};
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{Entry, FOREVER, LATEST, LONG_AGO_MS, Log, batch};
use crate::shim::Shim;

#[tokio::test]
async fn an_election_acknowledges_no_append_that_is_still_being_synced() {
    let (minio, rng) = (Minio::start().await, &mut Rng::with_seed(1));
    let shims = [Shim::build().await, Shim::build().await, Shim::build().await];
    let initial_nodes = shims.each_ref().map(|shim| shim.preload(Esker::new().on(&minio)));
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    let mut log = Log::create(&cluster.client(1).await, "events", &[FOREVER]).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    log.fill(rng, LONG_AGO_MS, 8).await;

    // This batch is too large for the journal, so each replica syncs it in its segment.
    let followers = others(leader).map(|id| &shims[id as usize - 1]);
    followers.iter().for_each(|shim| shim.hold_segment_syncs());
    let (connection, record) =
        (cluster.connection(leader).await, Entry::random(rng, LONG_AGO_MS, 500_000));
    let sent = batch(Builder::new(), std::slice::from_ref(&record));
    let answer = connection.produce(&log.topic, 0, -1, sent).await.unwrap();
    let are_held = async || followers.iter().all(|shim| shim.is_holding_a_sync());
    eventually("both followers are syncing the batch", are_held).await;

    // The followers time out on the paused leader, and persist a vote.
    cluster.node(leader).process().pause();
    sleep(Duration::from_secs(3)).await;
    cluster.node(leader).process().resume();
    let answer = timeout(Duration::from_secs(2), answer).await;
    assert!(
        !matches!(answer, Ok(Ok(_))),
        "the batch was acknowledged with one copy synced: {answer:?}"
    );

    // Every replica has the batch, so the next leader commits it.
    followers.iter().for_each(|shim| shim.release_segment_syncs());
    log.entries.push(record);
    log.await_offset(LATEST, log.end()).await;
    log.assert_holds_from(0).await;
    cluster.finish();
}

#[tokio::test]
async fn a_replica_keeps_its_records_after_a_failed_sync_without_another_copy() {
    let (shim, rng) = (Shim::build().await, &mut Rng::with_seed(1));
    let mut esker = shim.preload(Esker::new()).start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let settings = [FOREVER, ("remote.storage.enable", "false")];
    let mut log = Log::create(&client, "events", &settings).await;
    log.fill(rng, LONG_AGO_MS, 8).await;

    shim.fail_next_segment_sync();
    let record = Entry::random(rng, LONG_AGO_MS, 500_000);
    let sent = batch(Builder::new(), std::slice::from_ref(&record));
    let leader = client.leader(&log.topic, 0).await.unwrap();
    leader.produce(&log.topic, 0, -1, sent).await.unwrap().await.unwrap_err();

    // The batch was written, so it is committed once the log is open again.
    log.entries.push(record);
    log.fill(rng, LONG_AGO_MS, 8).await;
    log.assert_holds_from(0).await;
    esker.assert_no_crash();
}
