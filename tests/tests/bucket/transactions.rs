//! Aborted records stay hidden from every reader of the bucket, wherever their transaction markers
//! are stored.

use esker_client::{Client, Connection, OffsetQuery, check, text};
use esker_segment::batch::Builder;
use esker_tests::{Esker, eventually};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{EndTxnRequest, InitProducerIdRequest, ProduceRequest};

use crate::log::{FOREVER, LONG_AGO_MS, Log};
use crate::program::Program;
use crate::store::{Store, connect};

pub const TOPIC: &str = "events";

/// A transactional producer that uses the newer transaction protocol. Its records all have one key.
pub struct Writer {
    name: &'static str,
    producer: (i64, i16),
    sequence: i32,
}

impl Writer {
    pub async fn start(client: &Client, name: &'static str, timeout_ms: i32) -> Writer {
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(name)))
            .with_transaction_timeout_ms(timeout_ms);
        let granted = client.retry(|| async {
            let granted = client.any_broker().await?.call(&request).await?;
            check(granted.error_code, None)
                .map(|()| (granted.producer_id.0, granted.producer_epoch))
        });
        Writer { name, producer: granted.await.unwrap(), sequence: 0 }
    }

    async fn try_write(&mut self, node: &Esker, value: &str) -> Option<ResponseError> {
        let mut builder = Builder::new().producer(self.producer.0, self.producer.1, self.sequence);
        builder.push(LONG_AGO_MS, Some(b"key"), Some(value.as_bytes()), &[]);
        let records = Some(builder.transactional().finish());
        let data = vec![PartitionProduceData::default().with_records(records)];
        let data = TopicProduceData::default().with_name(text(TOPIC)).with_partition_data(data);
        let request = ProduceRequest::default().with_acks(-1).with_topic_data(vec![data]);
        let request = request.with_transactional_id(Some(text(self.name)));
        let connection = Connection::open(&node.bootstrap()).await.unwrap();
        let response = connection.send_at(12, &request).await.unwrap().await.unwrap();
        self.sequence += 1;
        ResponseError::try_from_code(response.responses[0].partition_responses[0].error_code)
    }

    pub async fn write(&mut self, node: &Esker, value: &str) {
        assert_eq!(self.try_write(node, value).await, None);
    }

    pub async fn end(&mut self, node: &Esker, commits: bool) {
        let request = EndTxnRequest::default()
            .with_transactional_id(text(self.name))
            .with_producer_id(self.producer.0.into())
            .with_producer_epoch(self.producer.1)
            .with_committed(commits);
        let connection = Connection::open(&node.bootstrap()).await.unwrap();
        let ended = connection.send_at(5, &request).await.unwrap().await.unwrap();
        assert_eq!(ended.error_code, 0);
        (self.producer.1, self.sequence) = (ended.producer_epoch, 0);
    }
}

async fn await_last_stable_offset(node: &Esker, end: i64) {
    let client = connect(node).await;
    eventually(&format!("the last stable offset is {end}"), async || {
        client.offset(TOPIC, 0, OffsetQuery::Latest).await == Ok(end)
    })
    .await;
}

/// Reads from every offset, because a read that starts inside a transaction must also know of that
/// transaction.
async fn assert_serves(node: &Esker, end: i64, records: &[(i64, &str)]) {
    await_last_stable_offset(node, end).await;
    for from in 0..end {
        let printed = node.run(&["consume", TOPIC, "--from", &from.to_string()]).await;
        let expected = records.iter().filter(|(offset, _)| *offset >= from).map(|record| record.1);
        assert_eq!(Vec::from_iter(printed.lines()), Vec::from_iter(expected), "from {from}");
    }
    let arguments = [TOPIC, "0", "0", &records.len().to_string()];
    let read = Program::ConfluentKafka.read("seek", &node.bootstrap(), &arguments).await;
    assert!(
        read.iter().map(|record| record.offset).eq(records.iter().map(|record| record.0)),
        "{read:?}"
    );
}

#[tokio::test]
async fn aborted_records_stay_hidden_across_fragments_tiers_and_a_restore() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    let log = Log::create(&client, TOPIC, &[FOREVER]).await;
    let mut committer = Writer::start(&client, "keeper", 600_000).await;
    let mut aborter = Writer::start(&client, "quitter", 600_000).await;

    committer.write(&node, "a").await;
    aborter.write(&node, "undone").await;
    log.flush().await;
    assert_eq!(store.replay(&[TOPIC]).await, "");
    committer.end(&node, true).await;
    await_last_stable_offset(&node, 1).await;
    aborter.write(&node, "undone").await;
    committer.write(&node, "b").await;
    node.run(&["topic", "alter", TOPIC, "--set", "local.retention.ms=1"]).await;
    log.flush().await;
    eventually("the records have left the disk", async || {
        client.offset(TOPIC, 0, OffsetQuery::EarliestLocal).await == Ok(5)
    })
    .await;
    assert_eq!(store.replay(&[TOPIC]).await, "a\n");

    // Both open transactions survive a restart. Their markers will be on disk, while their records
    // are only in the bucket.
    node.kill();
    node.restart().await;
    aborter.end(&node, false).await;
    await_last_stable_offset(&node, 4).await;
    committer.end(&node, true).await;
    let mut committed = vec![(0, "a"), (4, "b")];
    assert_serves(&node, 7, &committed).await;

    aborter.write(&node, "c").await;
    aborter.end(&node, true).await;
    await_last_stable_offset(&node, 9).await;
    aborter.write(&node, "open").await;
    committer.write(&node, "d").await;
    committer.end(&node, true).await;
    // The producer's next write waits until that commit marker is written.
    committer.write(&node, "open").await;
    committed.push((7, "c"));
    node.run(&["tier", "flush"]).await;
    assert_eq!(store.replay(&[TOPIC]).await, "a\nb\nc\n");
    assert_eq!(store.replay(&[TOPIC, "--from", "3", "--until", "5"]).await, "b\n");
    let read_only = Esker::new().flag("--read-only", &format!("--object-store={}", store.url));
    let read_only = read_only.variable("AWS_ENDPOINT_URL", &store.proxy.endpoint()).start().await;
    assert_serves(&read_only, 9, &committed).await;

    node.kill();
    let restored = store.node();
    store.restore(&restored).await;
    let mut restored = restored.start().await;
    committed.push((10, "d"));
    assert_serves(&restored, 15, &committed).await;
    assert_eq!(
        aborter.try_write(&restored, "late").await,
        Some(ResponseError::InvalidProducerIdMapping)
    );
    restored.run(&["tier", "flush"]).await;
    assert_eq!(store.replay(&[TOPIC]).await, "a\nb\nc\nd\n");
    restored.assert_no_crash();
}

#[tokio::test]
async fn a_silent_producer_is_aborted_and_its_late_write_refused() {
    let store = Store::start().await;
    let mut node = store.node().start().await;
    let client = connect(&node).await;
    Log::create(&client, TOPIC, &[FOREVER]).await;
    let mut silent = Writer::start(&client, "silent", 500).await;
    silent.write(&node, "undone").await;
    await_last_stable_offset(&node, 2).await;
    assert_eq!(silent.try_write(&node, "late").await, Some(ResponseError::InvalidProducerEpoch));
    assert_eq!(node.run(&["consume", TOPIC]).await, "");
    node.assert_quiet();
}
