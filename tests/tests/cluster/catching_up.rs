//! A replica that lacks history copies only the snapshot and the tail that is not yet uploaded,
//! even though its peers still have the whole log.

use esker_segment::batch::Compression;
use esker_tests::Esker;
use fastrand::Rng;

use crate::cluster::{Cluster, others};
use crate::log::{EARLIEST_LOCAL, Entry, FOREVER, LONG_AGO_MS, Log};
use crate::replicas::read_node;

const BATCH_BYTES: usize = 256 << 10;
const HISTORY_BYTES: usize = 16 * BATCH_BYTES;
/// Room for the tail, the catalog and the pings.
const CATCH_UP_BYTES_MAX: u64 = HISTORY_BYTES as u64 / 4;

/// Writes history, uploads it, and then writes a tail that is not uploaded.
async fn make_history(cluster: &Cluster, log: &mut Log) {
    let mut rng = Rng::with_seed(log.end() as u64);
    for _ in 0..HISTORY_BYTES / BATCH_BYTES {
        log.append(Compression::None, vec![Entry::random(&mut rng, LONG_AGO_MS, BATCH_BYTES)])
            .await;
    }
    cluster.run(&["tier", "flush", &log.topic]).await;
    log.fill(&mut rng, LONG_AGO_MS, 16).await;
}

async fn assert_caught_up_without_history(
    cluster: &Cluster,
    log: &Log,
    id: i32,
    before_bytes: u64,
) {
    let records = read_node(&cluster.nodes[&id], &log.topic, 0, log.end()).await;
    let served = records.iter().map(|(offset, record)| (*offset, record.value.as_deref().unwrap()));
    let written = (0..).zip(log.entries.iter().map(|entry| &entry.value[..]));
    assert!(served.eq(written), "node {id} serves other records than were written");

    let copied_bytes = cluster.peer_proxy.delivered_bytes(id) - before_bytes;
    cluster.log_step(format_args!("node {id} has caught up with {copied_bytes} bytes"));
    assert!(copied_bytes < CATCH_UP_BYTES_MAX, "node {id} was sent {copied_bytes} bytes");
}

#[tokio::test]
async fn an_absent_a_replaced_and_a_new_replica_copy_no_history() {
    let mut cluster = Cluster::start().await;
    let settings = [FOREVER, ("local.retention.ms", "-1"), ("segment.bytes", "1048576")];
    let mut log = Log::create(&cluster.client(1).await, "events", &settings).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    let [absent, present] = others(leader);

    cluster.kill(&[absent]);
    make_history(&cluster, &mut log).await;
    assert_eq!(log.offset(EARLIEST_LOCAL).await, 0, "the leader should have the whole log");
    let replicated_bytes = cluster.peer_proxy.delivered_bytes(present);
    assert!(replicated_bytes > HISTORY_BYTES as u64, "the peer_proxy saw {replicated_bytes} bytes");

    let before_bytes = cluster.peer_proxy.delivered_bytes(absent);
    cluster.restart(&[absent]).await;
    assert_caught_up_without_history(&cluster, &log, absent, before_bytes).await;

    cluster.kill(&[absent]);
    cluster.node(absent).wipe();
    let before_bytes = cluster.peer_proxy.delivered_bytes(absent);
    cluster.restart(&[absent]).await;
    assert_caught_up_without_history(&cluster, &log, absent, before_bytes).await;

    cluster.join(4, Esker::new()).await;
    cluster.run(&["cluster", "drain", &absent.to_string()]).await;
    assert_caught_up_without_history(&cluster, &log, 4, 0).await;
    cluster.finish();
}
