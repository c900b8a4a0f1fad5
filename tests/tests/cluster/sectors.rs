//! A disk can't read some of its sectors.

use esker_client::{Client, Connection};
use esker_segment::batch::Compression;
use esker_tests::{Esker, Minio, WAIT_LIMIT, eventually, largest_file};
use fastrand::Rng;
use kafka_protocol::ResponseError::KafkaStorageError;

use crate::cluster::{Cluster, INITIAL_NODES};
use crate::log::{Entry, FOREVER, LONG_AGO_MS, Log, fetch_request};
use crate::shim::{Shim, make_unreadable};
use crate::wait::{expect, until};

/// The records stay in the segments, and the bucket has no copy.
const SETTINGS: [(&str, &str); 2] = [FOREVER, ("remote.storage.enable", "false")];

/// Appends 4 batches of 200 KB. At startup, a node reads only their headers, if a checkpoint covers
/// them.
async fn fill(log: &mut Log) {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..4 {
        log.append(Compression::None, vec![Entry::random(rng, LONG_AGO_MS, 200_000)]).await;
    }
}

#[tokio::test]
async fn a_replica_with_unreadable_sectors_is_repaired_from_its_peers() {
    let (minio, shim) = (Minio::start().await, Shim::build().await);
    let initial_nodes = INITIAL_NODES.map(|_| shim.preload(Esker::new().on(&minio)));
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    let mut log = Log::create(&cluster.client(1).await, "events", &SETTINGS).await;
    let victim = cluster.settled_leaders(&log.topic).await[0];
    fill(&mut log).await;
    let data = cluster.node(victim).data_directory();
    let directory = largest_file(&data, "segment").parent().unwrap().to_owned();
    let name = directory.file_name().unwrap().to_str().unwrap();

    let cases = [
        // Startup reads these sectors, since they hold a batch's header.
        ("segment", 90..110),
        // Only a read of the records touches this sector.
        ("segment", 20..21),
        ("state", 0..1),
        ("journal-0", 0..1),
    ];
    for (kind, sectors) in cases {
        assert!(cluster.node(victim).terminate().await.success());
        let parent = if kind == "journal-0" { &data } else { &directory };
        make_unreadable(&largest_file(parent, kind), sectors.clone());
        cluster.log_step(format_args!("sectors {sectors:?} of the {kind} file are unreadable"));
        cluster.restart(&[victim]).await;
        let process = cluster.node(victim).process();
        eventually("the replica is repaired", async || {
            process.assert_running();
            let is_repair = |line: &str| line.contains("is repaired") && line.contains(name);
            process.stderr().lines().any(is_repair)
        })
        .await;
        // The repaired node leads again, so the read below comes from its own files.
        cluster.settled_leaders(&log.topic).await;
        log.assert_holds_from(0).await;
    }
    cluster.finish();
}

#[tokio::test]
async fn a_lone_node_refuses_to_serve_an_unreadable_record_and_serves_the_rest() {
    let shim = Shim::build().await;
    let mut esker = shim.preload(Esker::new()).start().await;
    let client = Client::connect(&esker.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT);
    let mut log = Log::create(&client, "events", &SETTINGS).await;
    fill(&mut log).await;
    assert!(esker.terminate().await.success());
    let data = esker.data_directory();
    let segment = largest_file(&data, "segment");
    make_unreadable(&segment, 20..21);
    make_unreadable(&largest_file(&data.join("logs/catalog"), "state"), 0..1);
    make_unreadable(&data.join("journal-0"), 0..1);
    esker.restart().await;

    let request = fetch_request(&log.topic, 0, 0);
    until("a fetch of the record is refused", async || {
        esker.process().assert_running();
        let connection =
            Connection::open(&esker.bootstrap()).await.map_err(|error| error.to_string())?;
        let response = connection.call(&request).await.map_err(|error| error.to_string())?;
        let answer = &response.responses[0].partitions[0];
        assert!(answer.records.as_ref().is_none_or(|records| records.is_empty()));
        expect(answer.error_code, |code| *code == KafkaStorageError.code())
    })
    .await;
    let named = format!("{} is damaged at byte", segment.display());
    assert!(esker.log().contains(&named) && esker.log().contains("the disk can't read it"));

    log.client.truncate(&log.topic, 0, 1).await.unwrap();
    log.assert_holds_from(1).await;
    esker.assert_no_crash();
}
