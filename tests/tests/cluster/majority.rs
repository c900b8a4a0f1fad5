//! What a node may answer, and what it must refuse, when it can't reach enough of the other nodes.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use bytes::Bytes;
use esker_api_types::operator::Operation;
use esker_api_types::queue::QueueCommand;
use esker_client::{
    Client, Connection, Error, NewTopic, OffsetQuery, Offsets, Partition, Reply, check, text,
};
use esker_segment::batch::Builder;
use esker_tests::{Esker, Minio, eventually, largest_file};
use fastrand::Rng;
use futures::FutureExt;
use kafka_protocol::ResponseError::{MessageTooLarge, NotEnoughReplicas, NotLeaderOrFollower};
use kafka_protocol::messages::CreateTopicsRequest;
use kafka_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use tokio::time::{Instant, sleep, timeout};

use crate::cluster::{Cluster, INITIAL_NODES, others};
use crate::log::{
    Entry, FOREVER, LATEST, LONG_AGO_MS, Log, batch, create_topic, fetch_request,
    list_offsets_request, new_producer_id,
};
use crate::wait::{expect, until};

/// Less than the 20 seconds that the requests allow, so that a node can't pass by waiting for the
/// request's timeout.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(15);
/// Long enough for several elections, if any could be won.
const OBSERVATION_TIME: Duration = Duration::from_secs(4);
/// A leader hands over to the preferred leader after 5 seconds.
const HANDOVER_TIME: Duration = Duration::from_secs(6);
/// From this version on, a follower may answer a fetch.
const FETCH_FROM_FOLLOWERS: i16 = 11;

async fn filled_log(cluster: &Cluster, settings: &[(&str, &str)]) -> (Log, i32) {
    let mut log = Log::create(&cluster.client(1).await, "events", settings).await;
    let leader = cluster.settled_leaders(&log.topic).await[0];
    append_via(cluster, &mut log, leader).await;
    (log, leader)
}

/// Appends through a node that is sure to answer.
async fn append_via(cluster: &Cluster, log: &mut Log, contact: i32) {
    log.client = cluster.client(contact).await;
    log.offset(LATEST).await;
    log.fill(&mut Rng::with_seed(log.end() as u64), LONG_AGO_MS, 16).await;
}

fn one_record() -> (Entry, Bytes) {
    let entry = Entry { timestamp_ms: LONG_AGO_MS, value: b"one more".to_vec() };
    (entry.clone(), batch(Builder::new(), &[entry]))
}

async fn write(node: &Connection, log: &Log, acks: i16) -> Result<i64, Error> {
    node.produce(&log.topic, 0, acks, one_record().1).await?.await
}

async fn request_end_offset(node: &Connection, log: &Log) -> Result<Reply<i64>, Error> {
    let reply = node.send(&list_offsets_request(&log.topic, 0, LATEST)).await?;
    Ok(Box::pin(reply.map(|response| {
        let answer = response?.topics.remove(0).partitions.remove(0);
        check(answer.error_code, None).map(|()| answer.offset)
    })))
}

/// The reply is the high watermark.
async fn fetch_at_end(node: &Connection, log: &Log, version: i16) -> Reply<i64> {
    let reply = node.send_at(version, &fetch_request(&log.topic, 0, log.end())).await.unwrap();
    Box::pin(reply.map(|response| {
        let answer = response?.responses.remove(0).partitions.remove(0);
        check(answer.error_code, None).map(|()| answer.high_watermark)
    }))
}

async fn assert_refused<T>(what: &str, request: impl Future<Output = Result<T, Error>>) {
    match timeout(ANSWER_TIME_MAX, request).await {
        Err(_) | Ok(Err(Error::TimedOut { .. })) => panic!("{what} got no prompt answer"),
        Ok(Err(error)) => {
            assert!(error.is_retriable(), "{what} got {error:?}, which is not retriable")
        }
        Ok(Ok(_)) => panic!("{what} succeeded without a majority"),
    }
}

#[tokio::test]
async fn writes_need_min_insync_replicas_and_always_a_majority() {
    let mut cluster = Cluster::start().await;
    let (mut log, leader) = filled_log(&cluster, &[FOREVER, ("min.insync.replicas", "3")]).await;
    let ([first, second], node) = (others(leader), cluster.connection(leader).await);

    cluster.kill(&[first]);
    until("the leader drops its follower from the in-sync replicas", async || {
        let mut topic = log.client.topic(&log.topic).await.unwrap();
        expect(topic.partitions.remove(0), |partition| partition.in_sync.len() == 2)
    })
    .await;
    assert_eq!(
        write(&node, &log, -1).await.map_err(|error| error.code()),
        Err(Some(NotEnoughReplicas))
    );
    // The offset also shows that the refused record was not stored.
    assert_eq!(write(&node, &log, 1).await, Ok(log.end()), "acks=1 ignores min.insync.replicas");
    log.entries.push(one_record().0);

    log.set("min.insync.replicas", "1").await;
    append_via(&cluster, &mut log, leader).await;

    let no_retries = cluster.client(leader).await.with_retry_timeout(Duration::ZERO);
    cluster.kill(&[second]);
    assert_refused("a write", write(&node, &log, -1)).await;
    assert_refused("a commit", no_retries.commit("readers", &log.topic, &Offsets::from([(0, 1)])))
        .await;
    assert_refused("a new topic", no_retries.create_topic("doubtful", &NewTopic::default())).await;

    cluster.spawn(&[first]);
    cluster.await_ready(&[first]).await;
    // The refused write may have been in the leader's log by then.
    let offset = log.produce(one_record().1).await.unwrap();
    assert!((log.end()..=log.end() + 1).contains(&offset), "{offset} after {}", log.end());
    log.entries.resize(offset as usize + 1, one_record().0);
    log.client.commit("readers", &log.topic, &Offsets::from([(0, 2)])).await.unwrap();
    create_topic(&log.client, "certain", 1, &[]).await;

    cluster.restart(&[second]).await;
    log.set("min.insync.replicas", "3").await;
    append_via(&cluster, &mut log, leader).await;
    log.assert_holds_from(0).await;
    cluster.finish();
}

#[tokio::test]
async fn a_restarted_node_does_not_serve_by_settings_that_have_changed_since() {
    let mut cluster = Cluster::start().await;
    let (client, topic) = (cluster.client(1).await, "events");
    let one_replica = NewTopic { replicas: Some(1), partitions: Some(1), settings: Vec::new() };
    client.create_topic(topic, &one_replica).await.unwrap();
    let holder = cluster.settled_leaders(topic).await[0];
    let write_to = async |node: Connection| node.produce(topic, 0, -1, one_record().1).await?.await;
    assert_eq!(write_to(cluster.connection(holder).await).await, Ok(0));

    assert!(cluster.node(holder).terminate().await.success());
    cluster.run(&["topic", "alter", topic, "--set", "max.message.bytes=10"]).await;
    cluster.kill(&others(holder));
    cluster.spawn(&[holder]);
    let address = cluster.nodes[&holder].bootstrap();
    eventually("the node accepts clients", async || Client::connect(&address).await.is_ok()).await;
    assert_refused("a write", write_to(cluster.connection(holder).await)).await;

    cluster.restart(&others(holder)).await;
    let refused = write_to(cluster.connection(holder).await).await;
    assert_eq!(refused.map_err(|error| error.code()), Err(Some(MessageTooLarge)));
    cluster.finish();
}

#[tokio::test]
async fn a_partition_is_not_handed_over_to_a_node_that_cannot_serve_it() {
    // With these racks the catalog keeps three voters, so it can lose its majority while a partition
    // keeps one.
    let minio = Minio::start().await;
    let initial_nodes = ["a", "b", "c"].map(|rack| Esker::new().on(&minio).flag("--rack", rack));
    let mut cluster = Cluster::of(minio, initial_nodes);
    cluster.restart(&INITIAL_NODES).await;
    cluster.join(4, Esker::new().flag("--rack", "c")).await;
    cluster.join(5, Esker::new().flag("--rack", "c")).await;
    let placed =
        CreatableReplicaAssignment::default().with_broker_ids([4, 5, 3].map(Into::into).into());
    let topic = CreatableTopic::default()
        .with_name(text("events"))
        .with_num_partitions(-1)
        .with_replication_factor(-1)
        .with_assignments(vec![placed]);
    let request = CreateTopicsRequest::default().with_timeout_ms(20_000).with_topics(vec![topic]);
    let created = cluster.connection(4).await.call(&request).await.unwrap();
    assert_eq!(created.topics[0].error_code, 0);
    assert_eq!(cluster.settled_leaders("events").await, [4]);

    // Nodes 1 to 3 are the catalog's voters, so node 4 will never learn that its catalog is current.
    assert!(cluster.node(4).terminate().await.success());
    cluster.kill(&[1, 2]);
    cluster.spawn(&[4]);
    let client = cluster.client(5).await;
    let partition = async || client.topic("events").await.unwrap().partitions.remove(0);
    until("node 4 is in sync", async || expect(partition().await, |it| it.in_sync.contains(&4)))
        .await;
    sleep(HANDOVER_TIME).await;
    let leader = partition().await.leader.unwrap();
    let node = cluster.connection(leader).await;
    assert_eq!(node.produce("events", 0, -1, one_record().1).await.unwrap().await, Ok(0));

    cluster.restart(&[1, 2]).await;
    assert_eq!(cluster.settled_leaders("events").await, [4]);
    cluster.finish();
}

#[tokio::test]
async fn a_deposed_leader_never_reports_an_old_end_after_a_pause() {
    let mut cluster = Cluster::start().await;
    let (mut log, old) = filled_log(&cluster, &[FOREVER]).await;
    // In the second round, the old leader can't even learn that it has been deposed.
    for is_cut_off in [false, true] {
        assert_eq!(cluster.settled_leaders(&log.topic).await, [old]);
        let [connection, old_reader, new_reader] = [
            cluster.connection(old).await,
            cluster.connection(old).await,
            cluster.connection(old).await,
        ];
        cluster.log_step(format_args!("node {old} is paused"));
        cluster.node(old).process().pause();
        if is_cut_off {
            cluster.isolate(old);
        }
        let contact = cluster.client(others(old)[0]).await;
        until("another node leads", async || {
            let mut topic = contact.topic(&log.topic).await.unwrap();
            expect(topic.partitions.remove(0), |partition| {
                partition.leader.is_some_and(|leader| leader != old)
            })
        })
        .await;
        append_via(&cluster, &mut log, others(old)[0]).await;

        // These requests wait in the paused node's sockets, so it sees them first when it resumes.
        let replies = [
            ("ListOffsets", request_end_offset(&connection, &log).await.unwrap(), log.end()),
            ("Fetch", fetch_at_end(&old_reader, &log, FETCH_FROM_FOLLOWERS - 1).await, log.end()),
            // A follower's watermark may lag, but it must not call a committed offset out of range.
            ("a follower's Fetch", fetch_at_end(&new_reader, &log, FETCH_FROM_FOLLOWERS).await, 0),
        ];
        // Lets the connections' tasks write the requests.
        sleep(Duration::from_millis(20)).await;
        cluster.node(old).process().resume();
        for (what, reply, end_min) in replies {
            match reply.await {
                Ok(end) => assert!(end >= end_min, "{what} says {end}, and the end is {end_min}"),
                Err(error @ Error::TimedOut { .. }) => panic!("{what}: {error}"),
                Err(error) => {
                    assert!(error.is_retriable(), "{what} got {error:?}, which is not retriable")
                }
            }
        }
        if is_cut_off {
            assert_refused("a write to the deposed leader", write(&connection, &log, -1)).await;
        }
        cluster.peer_proxy.heal();
        cluster.await_health().await;
    }
    log.assert_holds_from(0).await;
    cluster.finish();
}

#[tokio::test]
async fn a_second_batch_is_refused_if_the_first_was_lost_in_a_leader_change() {
    let cluster = Cluster::start().await;
    let (mut log, old) = filled_log(&cluster, &[FOREVER]).await;
    let (node, id) = (cluster.connection(old).await, new_producer_id(&log.client).await);
    let send = async |sequence| {
        let batch = batch(Builder::new().producer(id, 0, sequence), &[one_record().0]);
        node.produce("events", 0, -1, batch).await?.await
    };
    cluster.isolate(old);
    assert_refused("the first batch", send(0)).await;
    append_via(&cluster, &mut log, others(old)[0]).await;
    cluster.peer_proxy.heal();
    cluster.await_health().await;
    assert_eq!(cluster.settled_leaders(&log.topic).await, [old]);

    assert_eq!(send(1).await.unwrap_err().code(), Some(NotLeaderOrFollower));
    assert_eq!([send(0).await, send(1).await], [Ok(log.end()), Ok(log.end() + 1)]);

    // This producer's first batch has gone to another node, or the partition has forgotten it.
    let other = new_producer_id(&log.client).await;
    for expected in [Err(Some(NotLeaderOrFollower)), Ok(log.end() + 2)] {
        let batch = batch(Builder::new().producer(other, 0, 1), &[one_record().0]);
        let connection = cluster.connection(old).await;
        let answer = connection.produce("events", 0, -1, batch).await.unwrap().await;
        assert_eq!(answer.map_err(|error| error.code()), expected);
    }
    cluster.finish();
}

#[tokio::test]
async fn a_coordinator_that_is_cut_off_never_says_that_there_is_no_such_queue() {
    let cluster = Cluster::start().await;
    cluster.await_health().await;
    let old = cluster.coordinator("q").await;
    let pause = Operation::Queue {
        queue: "q".into(),
        order: QueueCommand::Pause {},
        idempotency_key: None,
    };
    let error = cluster.client(old).await.order("q", QueueCommand::Pause {}).await.unwrap_err();
    assert_eq!(error.to_string(), "There is no queue q.");

    // The isolated node still believes that it is the coordinator, but the others could have
    // created the queue by now.
    let connection = cluster.connection(old).await;
    cluster.isolate(old);
    let error = connection.operate(&pause).await.unwrap_err();
    assert!(matches!(error, Error::Refused { retry: true, .. }), "{error:?}");
    cluster.finish();
}

#[tokio::test]
async fn a_wiped_node_does_not_help_elect_a_stale_node() {
    let mut cluster = Cluster::start().await;
    let (mut log, up_to_date) = filled_log(&cluster, &[FOREVER]).await;
    let [stale, wiped] = others(up_to_date);
    cluster.kill(&[stale]);
    append_via(&cluster, &mut log, up_to_date).await;

    // Now only `up_to_date` has the last records, and the other two would make a majority.
    cluster.kill(&[up_to_date, wiped]);
    cluster.node(wiped).wipe();
    cluster.spawn(&[stale, wiped]);
    let began = Instant::now();
    while began.elapsed() < OBSERVATION_TIME {
        for id in [stale, wiped] {
            let address = cluster.node(id).bootstrap();
            let request =
                async { request_end_offset(&Connection::open(&address).await?, &log).await?.await };
            if let Ok(Ok(end)) = timeout(OBSERVATION_TIME / 4, request).await {
                panic!(
                    "node {id} leads with an end of {end}, where {} was acknowledged",
                    log.end()
                );
            }
        }
        sleep(OBSERVATION_TIME / 40).await;
    }

    cluster.spawn(&[up_to_date]);
    cluster.await_ready(&INITIAL_NODES).await;
    cluster.await_health().await;
    log.assert_holds_from(0).await;
    cluster.finish();
}

#[tokio::test]
async fn a_replica_discards_cached_records_that_the_majority_has_lost() {
    let mut cluster = Cluster::start().await;
    // Once records are uploaded, a snapshot can replace the old leader's log before it notices.
    let settings = [FOREVER, ("write.caching", "true"), ("remote.storage.enable", "false")];
    let (mut log, old) = filled_log(&cluster, &settings).await;
    let (kept, followers) = (log.entries.len(), others(old));
    let segments = followers.map(|id| {
        let segment = largest_file(&cluster.node(id).data_directory(), "segment");
        (fs::read(&segment).unwrap(), segment)
    });
    log.fill(&mut Rng::with_seed(1), LONG_AGO_MS, 16).await;

    // A power cut takes the last records from both followers, which then continue without the old
    // leader.
    cluster.node(old).process().pause();
    cluster.kill(&followers);
    segments.iter().for_each(|(bytes, segment)| fs::write(segment, bytes).unwrap());
    cluster.spawn(&followers);
    cluster.await_ready(&followers).await;
    log.entries.truncate(kept);
    append_via(&cluster, &mut log, followers[0]).await;
    append_via(&cluster, &mut log, followers[0]).await;

    cluster.node(old).process().resume();
    let node = &cluster.nodes[&old];
    eventually("the old leader notices", async || node.log().contains("contradicts")).await;
    assert_eq!(cluster.settled_leaders(&log.topic).await, [old]);
    log.assert_holds_from(0).await;
    cluster.finish();
}

#[tokio::test]
async fn topics_settings_commits_and_producer_ids_survive_the_loss_of_each_node() {
    let mut cluster = Cluster::start().await;
    let mut producer_ids = BTreeSet::new();
    let topic = |id: i32| format!("without-{id}");
    for id in INITIAL_NODES {
        cluster.kill(&[id]);
        let log = Log::create(&cluster.client(others(id)[0]).await, &topic(id), &[]).await;
        log.set("retention.bytes", &id.to_string()).await;
        log.client.commit("readers", &log.topic, &Offsets::from([(0, id.into())])).await.unwrap();
        for other in others(id) {
            let producer_id = new_producer_id(&cluster.client(other).await).await;
            assert!(producer_ids.insert(producer_id), "producer id {producer_id} was issued twice");
        }
        cluster.restart(&[id]).await;
    }

    for contact in INITIAL_NODES {
        let client = cluster.client(contact).await;
        for id in INITIAL_NODES {
            until(&format!("node {contact} knows the setting of {}", topic(id)), async || {
                let mut settings =
                    client.settings(&topic(id)).await.map_err(|error| error.to_string())?;
                let setting = settings.remove("retention.bytes").unwrap();
                expect(setting.value, |value| *value == Some(id.to_string()))
            })
            .await;
            assert_eq!(client.committed("readers").await.unwrap()[&topic(id)][&0], i64::from(id));
            assert_eq!(client.offset(&topic(id), 0, OffsetQuery::Latest).await, Ok(0));
        }
    }
    let is_in_sync = |partition: &Partition| partition.in_sync.len() == 3;
    for id in INITIAL_NODES {
        cluster.await_partitions(&topic(id), "has three replicas in sync", is_in_sync).await;
    }
    cluster.finish();
}
