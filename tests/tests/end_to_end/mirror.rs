//! `esker mirror`, from a real Apache Kafka.

use std::time::Duration;

use esker_api_types::operator::Copy;
use esker_client::{Client, Consumer, OffsetQuery, Positions, Producer, Record};
use esker_tests::{
    Deployment, Esker, Kafka, KafkaOptions, PATIENCE, Process, Shape, eventually, tools,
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

/// Keys repeat, and each record is a batch.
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

async fn printed(bootstrap: &str, topic: &str) -> Vec<String> {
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

fn mirror(node: &Esker, source: &str, flags: &[&str]) -> Process {
    let arguments = ["mirror", "--from", source, "--bootstrap", &node.bootstrap()];
    Process::spawn(node.command(&arguments).args(flags))
}

async fn assert_refuses(mut process: Process, reason: &str) {
    assert_eq!(process.wait().await.code(), Some(1));
    assert!(process.stderr().contains(reason), "{reason:?} is not in {}", process.stderr());
}

#[tokio::test]
async fn a_live_cluster_moves_in_with_its_offsets() {
    let properties = ["log.cleaner.backoff.ms=100", "log.retention.hours=1000"].map(String::from);
    let kafka = Kafka::start(KafkaOptions { properties: properties.into(), ..Default::default() });
    let (kafka, mut deployment) = tokio::join!(kafka, Deployment::start(Shape::Node));
    let source = kafka.bootstrap();
    let (there, here) = (Client::connect(&source).await.unwrap(), deployment.client().await);
    let there = there.with_retry_timeout(PATIENCE);
    let Deployment::Esker { nodes, .. } = &mut deployment else { unreachable!() };
    let node = &mut nodes[0];

    for (topic, partitions) in [("events", 2), ("payments", 2), ("purged", 1)] {
        create_topic(&there, topic, partitions, &[]).await;
    }
    create_topic(&there, "table", 1, &COMPACTED).await;
    write(&there, "events", 100).await.unwrap();
    write(&there, "purged", 5).await.unwrap();
    there.truncate("events", 0, 3).await.unwrap();
    there.truncate("purged", 0, 5).await.unwrap();
    eventually("the table has gaps", async || {
        write(&there, "table", 20).await.unwrap();
        let end = there.offset("table", 0, OffsetQuery::End).await.unwrap();
        printed(&source, "table").await.len() < end as usize
    })
    .await;
    transact(&source, "0:a 1:b commit 0:undone abort 1:open").await;

    // It goes on where it was, whichever side is interrupted.
    let mut first = mirror(node, &source, &[]);
    write(&there, "events", 100).await.unwrap();
    eventually("it has begun", async || first.stderr().contains("Mirroring 4 topics")).await;
    assert_eq!(here.settings("table").await.unwrap()["flush.ms"].value.as_deref(), Some("1000"));
    first.kill();
    let mut second = mirror(node, &source, &[]);
    there.grow_topic("events", 3).await.unwrap();
    tokio::join!(async { write(&there, "events", 300).await.unwrap() }, async {
        node.kill();
        node.restart().await;
    });
    write(&there, "table", 20).await.unwrap();
    let position = Positions::from([(("events".to_owned(), 1), (9, "a note".to_owned()))]);
    there.commit_positions("readers", &position).await.unwrap();
    eventually("the group is copied", async || {
        here.positions("readers").await.unwrap() == position
    })
    .await;
    second.assert_running();
    second.kill();

    assert_refuses(mirror(node, &source, &["--cut-over"]), "let their transactions end").await;
    let refused = write(&here.clone().with_retry_timeout(Duration::ZERO), "events", 1).await;
    assert_eq!(refused.unwrap_err().code(), Some(ResponseError::PolicyViolation));
    transact(&source, "1:c commit").await;
    eventually("no transaction is open", async || {
        let ends = async |query| there.offsets("payments", &[0, 1], query).await.unwrap();
        ends(OffsetQuery::Latest).await == ends(OffsetQuery::End).await
    })
    .await;
    let mut cut_over = mirror(node, &source, &["--cut-over"]);
    assert!(cut_over.wait().await.success());
    assert!(
        cut_over.stdout().starts_with("Cut over 4 topics and 1 group"),
        "{}",
        cut_over.stdout()
    );

    for topic in ["events", "payments", "purged"] {
        assert_eq!(printed(&node.bootstrap(), topic).await, printed(&source, topic).await);
        for query in [OffsetQuery::Earliest, OffsetQuery::End] {
            assert_eq!(here.offset(topic, 0, query).await, there.offset(topic, 0, query).await);
        }
    }
    assert_eq!(printed(&node.bootstrap(), "payments").await.len(), 3);
    let retention = here.settings("events").await.unwrap().remove("retention.ms").unwrap();
    assert_eq!(retention.value.unwrap(), "3600000000");
    // Now that it is its own, Esker compacts the table as far as it can go.
    eventually("each key is there once", async || {
        printed(&node.bootstrap(), "table").await.len() == 7
    })
    .await;
    let table = printed(&source, "table").await;
    assert!(printed(&node.bootstrap(), "table").await.iter().all(|row| table.contains(row)));
    assert_eq!(
        Program::Java.read("consume", &node.bootstrap(), &["table", "new", "7"]).await.len(),
        7
    );

    // The source's producer ids are given out again here.
    transact(&node.bootstrap(), "0:d 1:e commit").await;
    write(&here, "events", 10).await.unwrap();
    let mut again = mirror(node, &source, &["--cut-over"]);
    assert!(again.wait().await.success());
    assert!(again.stderr().contains("Topic events is cut over already."), "{}", again.stderr());

    let reversed = ["mirror", "--from", &node.bootstrap(), "--bootstrap", &source];
    let mut reversed = Process::spawn(&mut node.command(&reversed));
    assert_eq!(reversed.wait().await.code(), Some(1));
    let said = reversed.stderr();
    assert!(said.contains("The target is not Esker") && !said.contains("delete"), "{said}");
    deployment.finish_unharmed();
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
    assert_refuses(mirror(&node, &source.bootstrap(), &[]), "is not a mirror").await;
    node.run(&["topic", "alter", "events", "--set", "mirror.enable=true"]).await;
    assert_refuses(mirror(&node, &source.bootstrap(), &["--cut-over"]), "differ at offset 0").await;
    assert_refuses(mirror(&node, &node.bootstrap(), &[]), "the same cluster").await;
    assert_refuses(mirror(&node, &source.bootstrap(), &["--topic", "typo"]), "no topic").await;
    node.assert_quiet();
}

#[tokio::test]
async fn it_goes_on_when_the_source_drops_records_and_topics() {
    let (source, mut node) = tokio::join!(Esker::new().start(), Esker::new().start());
    let (from, to) = (source.bootstrap(), node.bootstrap());
    let (there, here) =
        (Client::connect(&from).await.unwrap(), Client::connect(&to).await.unwrap());
    for (topic, partitions) in [("payments", 1), ("wide", 200), ("doomed", 1)] {
        create_topic(&there, topic, partitions, &[]).await;
    }
    write(&there, "wide", 20).await.unwrap();
    for (index, end) in
        there.offsets("wide", &Vec::from_iter(0..200), OffsetQuery::End).await.unwrap()
    {
        there.truncate("wide", index, (end - 1).max(0)).await.unwrap();
    }
    // A copy that ends inside a transaction, as that of a mirror that was stopped may.
    transact(&from, "0:undone abort").await;
    let mut reader = Consumer::new(&there, "payments", [(0, 0)].into()).with_fetch_bytes(1);
    let first = loop {
        if let Some(fetched) = reader.poll().await.unwrap().pop() {
            break fetched.bytes;
        }
    };
    create_topic(&here, "payments", 1, &[("mirror.enable", "true")]).await;
    let copy = Copy { topic: "payments".into(), partition: 0, from: 0, until: 1, log_start: None };
    assert_eq!(here.copy(copy, first).await, Ok(1));
    there.truncate("payments", 0, 2).await.unwrap();
    transact(&from, "0:kept commit").await;

    let mut running = mirror(&node, &from, &[]);
    eventually("it has begun", async || running.stderr().contains("Mirroring 3 topics")).await;
    assert!(running.stderr().contains("Offsets 1 to 2 of payments-0 left the source uncopied."));
    there.delete_topic("doomed").await.unwrap();
    eventually("it has noticed", async || running.stderr().contains("no longer has topic doomed"))
        .await;
    running.assert_running();
    running.kill();

    tokio::select! {
        stopped = write(&there, "wide", u32::MAX) => panic!("{stopped:?}"),
        () = assert_refuses(mirror(&node, &from, &["--cut-over"]), "stop its producers") => {}
    }
    assert!(mirror(&node, &from, &["--cut-over"]).wait().await.success());
    assert_eq!(node.run(&["consume", "payments"]).await, "kept\n");
    assert_eq!(printed(&to, "wide").await, printed(&from, "wide").await);
    write(&there, "wide", 1).await.unwrap();
    assert_refuses(mirror(&node, &from, &["--cut-over"]), "the source has more since").await;
    node.assert_quiet();
}
