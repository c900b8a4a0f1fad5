//! `esker mirror`, from a real Apache Kafka.

use std::time::Duration;

use esker_api_types::operator::Copy;
use esker_client::{Client, Consumer, OffsetQuery, Positions, Producer, Record};
use esker_tests::{
    Deployment, Esker, Kafka, KafkaOptions, Process, Shape, WAIT_LIMIT, eventually, tools,
};
use kafka_protocol::ResponseError;

use crate::log::create_topic;
use crate::program::Program;

const COMPACTED: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "100"),
    ("min.cleanable.dirty.ratio", "0"),
    ("flush.ms", "1000"),
];

/// Writes `count` records with repeating keys, each in its own batch.
async fn write(client: &Client, topic: &str, count: u32) -> esker_client::Result<()> {
    let mut producer = Producer::new(client, topic).await?;
    for number in 0..count {
        let record = Record {
            timestamp_ms: jiff::Timestamp::now().as_millisecond(),
            key: Some((number % 7).to_string().into()),
            value: Some(number.to_string().into()),
            headers: vec![("from".into(), Some("kafka".into()))],
        };
        producer.send(None, &record).await?;
        producer.flush().await?;
    }
    Ok(())
}

async fn consume_sorted(bootstrap: &str, topic: &str) -> Vec<String> {
    let arguments = ["consume", topic, "--json", "--bootstrap", bootstrap];
    let printed = Process::run(tools::esker().args(arguments), "").await;
    let mut lines: Vec<_> = printed.lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

async fn transact(bootstrap: &str, steps: &str) {
    let mut command = Program::FranzGo.command("transact", bootstrap, &["payments", "payer"]);
    Process::run(command.args(steps.split(' ')), "").await;
}

fn spawn_mirror(node: &Esker, source: &str, flags: &[&str]) -> Process {
    let arguments = ["mirror", "--from", source, "--bootstrap", &node.bootstrap()];
    Process::spawn(node.command(&arguments).args(flags))
}

async fn assert_refuses(mut process: Process, reason: &str) {
    assert_eq!(process.wait().await.code(), Some(1));
    assert!(process.stderr().contains(reason), "{reason:?} is not in {}", process.stderr());
}

#[tokio::test]
async fn a_live_cluster_is_migrated_with_its_offsets() {
    let properties = ["log.cleaner.backoff.ms=100", "log.retention.hours=1000"].map(String::from);
    let kafka = Kafka::start(KafkaOptions { properties: properties.into(), ..Default::default() });
    let (kafka, mut deployment) = tokio::join!(kafka, Deployment::start(Shape::Node));
    let source = kafka.bootstrap();
    let (source_client, target_client) =
        (Client::connect(&source).await.unwrap(), deployment.client().await);
    let source_client = source_client.with_retry_timeout(WAIT_LIMIT);
    let Deployment::Esker { nodes, .. } = &mut deployment else { unreachable!() };
    let node = &mut nodes[0];

    for (topic, partitions) in [("events", 2), ("payments", 2), ("purged", 1)] {
        create_topic(&source_client, topic, partitions, &[]).await;
    }
    create_topic(&source_client, "table", 1, &COMPACTED).await;
    write(&source_client, "events", 100).await.unwrap();
    write(&source_client, "purged", 5).await.unwrap();
    source_client.truncate("events", 0, 3).await.unwrap();
    source_client.truncate("purged", 0, 5).await.unwrap();
    eventually("the table has gaps", async || {
        write(&source_client, "table", 20).await.unwrap();
        let end = source_client.offset("table", 0, OffsetQuery::End).await.unwrap();
        consume_sorted(&source, "table").await.len() < end as usize
    })
    .await;
    transact(&source, "0:a 1:b commit 0:undone abort 1:open").await;

    // Mirroring resumes where it stopped, whether the mirror or the target node is interrupted.
    let mut first = spawn_mirror(node, &source, &[]);
    write(&source_client, "events", 100).await.unwrap();
    eventually("the mirror has started", async || first.stderr().contains("Mirroring 4 topics"))
        .await;
    assert_eq!(
        target_client.settings("table").await.unwrap()["flush.ms"].value.as_deref(),
        Some("1000")
    );
    first.kill();
    let mut second = spawn_mirror(node, &source, &[]);
    source_client.grow_topic("events", 3).await.unwrap();
    tokio::join!(async { write(&source_client, "events", 300).await.unwrap() }, async {
        node.kill();
        node.restart().await;
    });
    write(&source_client, "table", 20).await.unwrap();
    let position = Positions::from([(("events".to_owned(), 1), (9, "a note".to_owned()))]);
    source_client.commit_positions("readers", &position).await.unwrap();
    eventually("the group is copied", async || {
        target_client.positions("readers").await.unwrap() == position
    })
    .await;
    second.assert_running();
    second.kill();

    assert_refuses(spawn_mirror(node, &source, &["--cut-over"]), "let their transactions end")
        .await;
    let refused =
        write(&target_client.clone().with_retry_timeout(Duration::ZERO), "events", 1).await;
    assert_eq!(refused.unwrap_err().code(), Some(ResponseError::PolicyViolation));
    transact(&source, "1:c commit").await;
    eventually("no transaction is open", async || {
        let ends = async |query| source_client.offsets("payments", &[0, 1], query).await.unwrap();
        ends(OffsetQuery::Latest).await == ends(OffsetQuery::End).await
    })
    .await;
    let mut cut_over = spawn_mirror(node, &source, &["--cut-over"]);
    assert!(cut_over.wait().await.success());
    assert!(
        cut_over.stdout().starts_with("Cut over 4 topics and 1 group"),
        "{}",
        cut_over.stdout()
    );

    for topic in ["events", "payments", "purged"] {
        assert_eq!(
            consume_sorted(&node.bootstrap(), topic).await,
            consume_sorted(&source, topic).await
        );
        for query in [OffsetQuery::Earliest, OffsetQuery::End] {
            assert_eq!(
                target_client.offset(topic, 0, query).await,
                source_client.offset(topic, 0, query).await
            );
        }
    }
    assert_eq!(consume_sorted(&node.bootstrap(), "payments").await.len(), 3);
    let retention = target_client.settings("events").await.unwrap().remove("retention.ms").unwrap();
    assert_eq!(retention.value.unwrap(), "3600000000");
    // After the cut-over the topic is no longer a mirror, so Esker compacts it fully.
    eventually("compaction leaves one record for each key", async || {
        consume_sorted(&node.bootstrap(), "table").await.len() == 7
    })
    .await;
    let table = consume_sorted(&source, "table").await;
    assert!(consume_sorted(&node.bootstrap(), "table").await.iter().all(|row| table.contains(row)));
    assert_eq!(
        Program::Java.read("consume", &node.bootstrap(), &["table", "new", "7"]).await.len(),
        7
    );

    // Esker now hands out producer ids that the source has already used.
    transact(&node.bootstrap(), "0:d 1:e commit").await;
    write(&target_client, "events", 10).await.unwrap();
    let mut again = spawn_mirror(node, &source, &["--cut-over"]);
    assert!(again.wait().await.success());
    assert!(again.stderr().contains("Topic events is cut over already."), "{}", again.stderr());

    let reversed = ["mirror", "--from", &node.bootstrap(), "--bootstrap", &source];
    let mut reversed = Process::spawn(&mut node.command(&reversed));
    assert_eq!(reversed.wait().await.code(), Some(1));
    let stderr = reversed.stderr();
    assert!(stderr.contains("The target is not Esker") && !stderr.contains("delete"), "{stderr}");
    deployment.finish_without_crash();
}

#[tokio::test]
async fn a_cut_over_finds_a_copy_that_differs() {
    let (source, mut node) = tokio::join!(Esker::new().start(), Esker::new().start());
    for side in [&source, &node] {
        let client = Client::connect(&side.bootstrap()).await.unwrap();
        create_topic(&client, "events", 1, &[]).await;
        let produce = ["produce", "events", "--bootstrap", &side.bootstrap()];
        Process::run(&mut side.command(&produce), &side.bootstrap()).await;
    }
    assert_refuses(spawn_mirror(&node, &source.bootstrap(), &[]), "is not a mirror").await;
    node.run(&["topic", "alter", "events", "--set", "mirror.enable=true"]).await;
    assert_refuses(spawn_mirror(&node, &source.bootstrap(), &["--cut-over"]), "differ at offset 0")
        .await;
    assert_refuses(spawn_mirror(&node, &node.bootstrap(), &[]), "the same cluster").await;
    assert_refuses(spawn_mirror(&node, &source.bootstrap(), &["--topic", "typo"]), "no topic")
        .await;
    node.assert_quiet();
}

#[tokio::test]
async fn mirroring_continues_when_the_source_deletes_records_and_topics() {
    let (source, mut node) = tokio::join!(Esker::new().start(), Esker::new().start());
    let (from, to) = (source.bootstrap(), node.bootstrap());
    let (source_client, target_client) =
        (Client::connect(&from).await.unwrap(), Client::connect(&to).await.unwrap());
    for (topic, partitions) in [("payments", 1), ("wide", 200), ("doomed", 1)] {
        create_topic(&source_client, topic, partitions, &[]).await;
    }
    write(&source_client, "wide", 20).await.unwrap();
    for (index, end) in
        source_client.offsets("wide", &Vec::from_iter(0..200), OffsetQuery::End).await.unwrap()
    {
        source_client.truncate("wide", index, (end - 1).max(0)).await.unwrap();
    }
    // Make a copy that ends inside a transaction, as a stopped mirror may leave behind.
    transact(&from, "0:undone abort").await;
    let mut reader = Consumer::new(&source_client, "payments", [(0, 0)].into()).with_fetch_bytes(1);
    let first = loop {
        if let Some(fetched) = reader.poll().await.unwrap().pop() {
            break fetched.bytes;
        }
    };
    create_topic(&target_client, "payments", 1, &[("mirror.enable", "true")]).await;
    let copy = Copy { topic: "payments".into(), partition: 0, from: 0, until: 1, log_start: None };
    assert_eq!(target_client.copy(copy, first).await, Ok(1));
    source_client.truncate("payments", 0, 2).await.unwrap();
    transact(&from, "0:kept commit").await;

    let mut running = spawn_mirror(&node, &from, &[]);
    eventually("the mirror has started", async || running.stderr().contains("Mirroring 3 topics"))
        .await;
    assert!(running.stderr().contains("Offsets 1 to 2 of payments-0 left the source uncopied."));
    source_client.delete_topic("doomed").await.unwrap();
    eventually("the mirror reports the deleted topic", async || {
        running.stderr().contains("no longer has topic doomed")
    })
    .await;
    running.assert_running();
    running.kill();

    tokio::select! {
        stopped = write(&source_client, "wide", u32::MAX) => panic!("{stopped:?}"),
        () = assert_refuses(spawn_mirror(&node, &from, &["--cut-over"]), "stop its producers") => {}
    }
    assert!(spawn_mirror(&node, &from, &["--cut-over"]).wait().await.success());
    assert_eq!(node.run(&["consume", "payments"]).await, "kept\n");
    assert_eq!(consume_sorted(&to, "wide").await, consume_sorted(&from, "wide").await);
    write(&source_client, "wide", 1).await.unwrap();
    assert_refuses(spawn_mirror(&node, &from, &["--cut-over"]), "the source has more since").await;
    node.assert_quiet();
}
