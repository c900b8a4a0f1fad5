//! `esker topic recover` restarts a partition that has lost the majority of its replicas.

use esker_client::{NewTopic, Offsets, text};
use esker_segment::batch::{Batches, Compression};
use esker_tests::{Esker, Process, assert_has, tools};
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};

use crate::cluster::{Cluster, others};
use crate::log::{Entry, Log, turn_tails_off};
use crate::replicas::read_bucket;
use crate::wait::{expect, until};

const TOPIC: &str = "events";

async fn write(log: &mut Log, count: i64) {
    let timestamp_ms = jiff::Timestamp::now().as_millisecond();
    let entry = |offset: i64| Entry { timestamp_ms, value: offset.to_string().into_bytes() };
    let entries = (log.end()..log.end() + count).map(entry).collect();
    log.append(Compression::None, entries).await;
}

/// The leader epoch of the last batch.
async fn last_epoch(log: &Log) -> i32 {
    let fetched = log.fetch(log.end() - 1).await.unwrap();
    Batches(&fetched).next().expect("the last batch is served at once").unwrap().0.leader_epoch
}

async fn position(log: &Log, group: &str) -> i64 {
    log.client.committed(group).await.unwrap()[TOPIC][&0]
}

/// Creates topics of one partition, whose replicas are on `nodes`.
async fn create_on(cluster: &Cluster, names: [&str; 2], nodes: &[i32]) {
    let ids = nodes.iter().map(|&id| id.into()).collect();
    let topic = CreatableTopic::default()
        .with_num_partitions(-1)
        .with_replication_factor(-1)
        .with_assignments(vec![CreatableReplicaAssignment::default().with_broker_ids(ids)]);
    let topics = Vec::from(names.map(|name| topic.clone().with_name(text(name))));
    let request = CreateTopicsRequest::default().with_timeout_ms(20_000).with_topics(topics);
    let created = cluster.connection(3).await.call(&request).await.unwrap();
    assert!(created.topics.iter().all(|topic| topic.error_code == 0), "{created:?}");
}

fn spawn(cluster: &Cluster, arguments: &[&str]) -> Process {
    let mut command = tools::esker();
    Process::spawn(command.args(arguments).args(["--bootstrap", &cluster.addresses.join(",")]))
}

/// Runs a command until it fails and prints `part`, and returns all that it printed then.
async fn await_failure(cluster: &Cluster, arguments: &[&str], part: &str) -> String {
    until(&format!("{arguments:?} fails, saying {part:?}"), async || {
        let mut process = spawn(cluster, arguments);
        let has_failed = !process.wait().await.success();
        let printed = format!("{}{}", process.stdout(), process.stderr());
        expect(printed, |printed| has_failed && printed.contains(part))
    })
    .await
}

/// Takes an operator's steps, and checks that the partition goes on with every record of `log`.
/// `plan` is what the operator must be told first.
async fn assert_restarts(cluster: &Cluster, log: &mut Log, old_epoch: i32, plan: &[&str]) {
    cluster.await_partitions(TOPIC, "has no leader", |it| it.leader.is_none()).await;
    let end = log.end();
    for (group, offset) in [("ahead", end + 4), ("level", end), ("behind", 4)] {
        log.client.commit(group, TOPIC, &Offsets::from([(0, offset)])).await.unwrap();
    }
    await_failure(cluster, &["doctor"], "esker topic recover").await;
    let recover = ["topic", "recover", TOPIC];
    let printed = await_failure(cluster, &recover, "nothing was changed: give --yes").await;
    for part in plan {
        assert_has(&printed, part);
    }
    assert_has(&printed, &format!("Any records from offset {} on would be lost.", log.end()));
    assert_has(&printed, &format!("\n  Group \"ahead\" would be moved back to offset {end}.\n"));
    assert_has(&printed, "Stop the consumers of these groups first");
    assert!(!printed.contains("\"level\""), "{printed}");

    // The operator was shown one record more than is left by now.
    let mut shown = log.client.plan_restarts(TOPIC, vec![0]).await.unwrap();
    shown[0].end += 1;
    let refusal = log.client.restart_partitions(TOPIC, &shown).await.unwrap_err();
    assert_has(&refusal.to_string(), &format!("would now lose the records from offset {end} on"));
    assert_eq!(log.client.topic(TOPIC).await.unwrap().partitions[0].leader, None);
    assert_eq!(position(log, "ahead").await, end + 4);

    assert_has(&cluster.run(&["topic", "recover", TOPIC, "--yes"]).await, "Restarted 1 partition");
    for (group, offset) in [("ahead", end), ("level", end), ("behind", 4)] {
        assert_eq!(position(log, group).await, offset, "{group}");
    }
    cluster.settled_leaders(TOPIC).await;
    log.assert_holds_from(0).await;
    write(log, 8).await;
    let new_epoch = last_epoch(log).await;
    assert!(new_epoch > old_epoch, "the leader epoch went from {old_epoch} to {new_epoch}");
    cluster.run(&["tier", "flush", TOPIC]).await;
    cluster.run(&["tier", "verify", TOPIC]).await;
    assert_eq!(read_bucket(&cluster.minio, TOPIC).await.len(), log.entries.len());
}

#[tokio::test]
async fn a_sole_replica_whose_node_was_wiped_restarts_from_the_bucket() {
    let mut cluster = Cluster::start().await;
    let one_replica = NewTopic { replicas: Some(1), partitions: Some(1), settings: Vec::new() };
    cluster.client(1).await.create_topic(TOPIC, &one_replica).await.unwrap();
    let holder = cluster.settled_leaders(TOPIC).await[0];
    let client = cluster.client(others(holder)[0]).await;
    let mut log = Log { client, topic: TOPIC.to_owned(), entries: Vec::new() };
    write(&mut log, 16).await;
    cluster.run(&["tier", "flush"]).await;
    write(&mut log, 16).await;
    until("a tail object has the last records", async || {
        expect(read_bucket(&cluster.minio, TOPIC).await.len(), |count| *count == 32)
    })
    .await;
    let old_epoch = last_epoch(&log).await;

    cluster.kill(&[holder]);
    cluster.node(holder).wipe();
    cluster.spawn(&[holder]);
    cluster.await_ready(&[holder]).await;
    assert_restarts(&cluster, &mut log, old_epoch, &["from the object store"]).await;
    cluster.await_health().await;
    cluster.finish();
}

#[tokio::test]
async fn a_wiped_node_loses_unpublished_records_of_a_followed_topic_and_a_deleted_one() {
    let mut cluster = Cluster::start().await;
    let client = cluster.client(1).await;
    turn_tails_off(&client).await;
    create_on(&cluster, ["gone", TOPIC], &[3]).await;
    cluster.settled_leaders("gone").await;
    cluster.settled_leaders(TOPIC).await;
    client.delete_topic("gone").await.unwrap();
    let mut log = Log { client, topic: TOPIC.to_owned(), entries: Vec::new() };
    write(&mut log, 16).await;
    cluster.run(&["tier", "flush", TOPIC]).await;
    write(&mut log, 16).await;
    cluster.run(&["queue", "create", "q", "--topic", TOPIC, "--from", "latest"]).await;
    let mut consumer = spawn(&cluster, &["consume", TOPIC, "--group", "live", "--follow"]);
    until("the consumer has committed the last record", async || {
        let committed = log.client.committed("live").await.unwrap();
        expect(committed.get(TOPIC).map(|it| it[&0]), |offset| *offset == Some(32))
    })
    .await;

    cluster.kill(&[3]);
    cluster.node(3).wipe();
    cluster.spawn(&[3]);
    cluster.await_ready(&[3]).await;
    cluster.await_partitions(TOPIC, "has no leader", |it| it.leader.is_none()).await;
    let step = "run `esker topic recover TOPIC`, since every node is up;";
    let report = await_failure(&cluster, &["doctor"], step).await;
    assert!(!report.contains("start their nodes"), "{report}");
    let queue_line = "\n  Queue \"q\" would be moved back to offset 16.\n";
    await_failure(&cluster, &["topic", "recover", TOPIC], queue_line).await;

    assert_has(&cluster.run(&["topic", "recover", TOPIC, "--yes"]).await, "Restarted 1 partition");
    assert!(!consumer.wait().await.success());
    assert_has(&consumer.stderr(), "partition 0 ends before offset 32");
    assert_eq!(position(&log, "live").await, 16, "the consumer committed its old position");

    let mut recover = spawn(&cluster, &["topic", "recover", "gone", "--yes"]);
    assert!(recover.wait().await.success(), "{}", recover.stderr());
    assert_has(&recover.stderr(), "All records would be lost.");
    assert_has(&recover.stdout(), "Recovered gone");
    cluster.await_health().await;
    cluster.finish();
}

#[tokio::test]
async fn the_last_of_three_replicas_goes_on_with_more_than_the_bucket_has() {
    let mut cluster = Cluster::start().await;
    cluster.join(4, Esker::new()).await;
    cluster.join(5, Esker::new()).await;
    let client = cluster.client(3).await;
    turn_tails_off(&client).await;
    // The catalog outlasts nodes 4 and 5. Node 3 leads, so it has every acknowledged record.
    create_on(&cluster, ["gone", TOPIC], &[3, 4, 5]).await;
    cluster.settled_leaders("gone").await;
    client.delete_topic("gone").await.unwrap();
    assert_eq!(cluster.settled_leaders(TOPIC).await, [3]);
    let mut log = Log { client, topic: TOPIC.to_owned(), entries: Vec::new() };
    write(&mut log, 16).await;
    cluster.run(&["tier", "flush"]).await;
    write(&mut log, 16).await;
    let old_epoch = last_epoch(&log).await;

    cluster.kill(&[4, 5]);
    cluster.nodes.retain(|id, _| *id <= 3);
    assert_eq!(read_bucket(&cluster.minio, TOPIC).await.len(), 16);
    let warning = "deleted topic \"gone\" has a partition without a leader";
    await_failure(&cluster, &["doctor"], warning).await;
    let plan = ["from its replica on node 3", "If node(s) 4, 5 can be started again"];
    assert_restarts(&cluster, &mut log, old_epoch, &plan).await;
    cluster
        .await_partitions(TOPIC, "has three replicas on the nodes that are left", |it| {
            it.in_sync.len() == 3 && it.replicas.iter().all(|id| *id <= 3)
        })
        .await;
    cluster.finish();
}
