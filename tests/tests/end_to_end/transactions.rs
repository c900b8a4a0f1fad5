//! Stock producers' transactions. Java and franz-go use the newer transaction protocol, and
//! librdkafka uses the older protocol.

use esker_client::{Consumer, OffsetQuery};
use esker_tests::{Deployment, Process, eventually};

use crate::kafka_tools::{self, assert_shows};
use crate::log::create_topic;
use crate::program::Program;

const TRANSACTIONS: &str = "org.apache.kafka.tools.TransactionsCommand";

async fn transact(deployment: &Deployment, program: Program, topic: &str, steps: &str) {
    let mut command = program.command("transact", &deployment.bootstrap(), &[topic, topic]);
    Process::run(command.args(steps.split(' ')), "").await;
}

/// Checks that `values` are read by librdkafka, which reads only committed records, and by Esker's
/// own consumer.
async fn assert_reads(deployment: &Deployment, topic: &str, group: &str, values: &[&str]) {
    let arguments = [topic, group, &values.len().to_string()];
    let read = Program::Kcat.read("consume", &deployment.bootstrap(), &arguments).await;
    let read: Vec<_> = read.iter().map(|it| it.content.split('\t').nth(1).unwrap()).collect();
    assert_eq!(read, values);

    let (client, mut read) = (deployment.client().await, Vec::new());
    for (partition, end) in client.offsets(topic, &[0, 1], OffsetQuery::Latest).await.unwrap() {
        let mut consumer = Consumer::new(&client, topic, [(partition, 0)].into());
        while consumer.positions()[&partition] < end {
            let fetched = consumer.poll().await.unwrap();
            let records = fetched.iter().flat_map(|it| it.records().unwrap());
            read.extend(records.map(|(_, record)| record.value.unwrap()));
        }
    }
    assert_eq!(read, values);
}

async fn only_committed_records_are_read(program: Program) -> Deployment {
    let deployment = Deployment::chosen().await;
    let (client, topic) = (deployment.client().await, "ledger");
    create_topic(&client, topic, 2, &[]).await;
    let steps = "0:a 1:b commit 0:undone 1:undone abort 1:c commit 0:orphan";
    transact(&deployment, program, topic, steps).await;
    assert_reads(&deployment, topic, "first", &["a", "b", "c"]).await;
    let ends = client.offsets(topic, &[0, 1], OffsetQuery::Latest).await.unwrap();
    assert_eq!(ends, [(0, 4), (1, 6)].into());

    transact(&deployment, program, topic, "0:d commit").await;
    assert_reads(&deployment, topic, "second", &["a", "d", "b", "c"]).await;
    deployment.evict(topic).await;
    assert_reads(&deployment, topic, "third", &["a", "d", "b", "c"]).await;
    deployment
}

async fn offsets_are_committed_with_their_transaction(deployment: &Deployment, program: Program) {
    let (client, topic) = (deployment.client().await, "positions");
    create_topic(&client, topic, 1, &[]).await;
    transact(deployment, program, topic, "@1 commit 0:a @2 commit @3 abort @4").await;
    eventually("the group has the last committed transaction's offset", async || {
        client.committed(topic).await.unwrap().get(topic) == Some(&[(0, 2)].into())
    })
    .await;
}

#[tokio::test]
async fn java() {
    let deployment = only_committed_records_are_read(Program::Java).await;
    offsets_are_committed_with_their_transaction(&deployment, Program::Java).await;
    let tool = async |arguments| kafka_tools::run(&deployment, TRANSACTIONS, arguments).await;
    assert_shows(&tool("list").await, &["ledger", "CompleteCommit", "positions", "Ongoing"]);
    assert_shows(&tool("describe --transactional-id ledger").await, &["CompleteCommit 60000"]);
    tool("forceTerminateTransaction --transactionalId positions").await;
    assert!(!tool("list").await.contains("Ongoing"));
    deployment.finish_quietly();
}

#[tokio::test]
async fn librdkafka() {
    let deployment = only_committed_records_are_read(Program::ConfluentKafka).await;
    offsets_are_committed_with_their_transaction(&deployment, Program::ConfluentKafka).await;
    deployment.finish_quietly();
}

#[tokio::test]
async fn franz_go() {
    only_committed_records_are_read(Program::FranzGo).await.finish_quietly();
}
