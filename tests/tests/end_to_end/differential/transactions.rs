//! Transactions, in the older protocol and in the newer.

use esker_client::text;
use esker_segment::batch::Builder;
use esker_tests::eventually;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, DescribeTransactionsRequest, EndTxnRequest,
    FindCoordinatorRequest, InitProducerIdRequest, ListTransactionsRequest, OffsetFetchRequest,
    TxnOffsetCommitRequest,
};

use super::probe::Probe;
use super::records::{
    Place, RECORDS_PER_BATCH, fetch, fetch_at, new_topic, produce_request, random_batch,
};
use crate::log::{FOREVER, LATEST, LONG_AGO_MS, list_offsets_request};

/// In this round every API is at a version of the newer protocol, and up to 4, of the older.
const NEWER: i16 = 15;

#[derive(Clone)]
struct Writer<'a> {
    name: String,
    place: Place<'a>,
    id: i64,
    epoch: i16,
    sequence: i32,
}

pub async fn script(probe: &mut Probe<'_>) {
    // Kafka sets its coordinator up on first use.
    let find = FindCoordinatorRequest::default().with_key_type(1).with_key(text("early"));
    let broker = probe.client.any_broker().await.unwrap();
    eventually("there is a coordinator", async || {
        broker.send_at(3, &find).await.unwrap().await.unwrap().error_code == 0
            && broker.call(&init_request("early")).await.unwrap().error_code == 0
    })
    .await;
    for round in [0, 1, 2, 3, 4, NEWER] {
        probe.round = round;
        let topic = format!("transactions-{round}");
        // Kafka would roll at a marker, which is years younger than these records, and end a fetch there.
        let unrolled = ("segment.ms", "9000000000000");
        let place = new_topic(probe, &topic, 2, &[FOREVER, unrolled]).await;
        refusals(probe, place).await;
        commit_and_abort(probe, place).await;
        fencing(probe, Place { partition: 1, ..place }).await;
    }
}

fn init_request(name: &str) -> InitProducerIdRequest {
    let request = InitProducerIdRequest::default().with_transactional_id(Some(text(name)));
    request.with_transaction_timeout_ms(600_000)
}

impl<'a> Writer<'a> {
    async fn start(probe: &mut Probe<'_>, what: &str, name: &str, place: Place<'a>) -> Writer<'a> {
        let name = format!("{name}-{}", probe.round);
        let granted = probe.ask(what, init_request(&name)).await;
        Writer {
            name,
            place,
            id: granted.producer_id.0,
            epoch: granted.producer_epoch,
            sequence: 0,
        }
    }

    async fn add(&self, probe: &mut Probe<'_>, what: &str, partitions: &[i32]) {
        let topic = AddPartitionsToTxnTopic::default().with_name(text(self.place.topic));
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.name))
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(partitions.into())]);
        probe.ask(what, request).await;
    }

    async fn send(&mut self, probe: &mut Probe<'_>, what: &str) {
        let builder = Builder::new().producer(self.id, self.epoch, self.sequence).transactional();
        let request = produce_request(self.place, -1, Some(random_batch(&mut probe.rng, builder)));
        let response = probe.ask(what, request.with_transactional_id(Some(text(&self.name)))).await;
        if response.responses[0].partition_responses[0].error_code == 0 {
            self.sequence += RECORDS_PER_BATCH;
        }
    }

    async fn write(&mut self, probe: &mut Probe<'_>, what: &str) {
        if probe.round != NEWER {
            self.add(probe, what, &[self.place.partition]).await;
        }
        self.send(probe, what).await;
    }

    fn offset(&self, offset: i64) -> TxnOffsetCommitRequest {
        let offset = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(self.place.topic));
        TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&self.name))
            .with_group_id(text(self.place.topic))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_topics(vec![topic.with_partitions(vec![offset])])
    }

    async fn commit_offset(&self, probe: &mut Probe<'_>, what: &str, offset: i64) {
        if probe.round != NEWER {
            let request = AddOffsetsToTxnRequest::default()
                .with_transactional_id(text(&self.name))
                .with_group_id(text(self.place.topic))
                .with_producer_id(self.id.into())
                .with_producer_epoch(self.epoch);
            probe.ask(what, request).await;
        }
        probe.ask(what, self.offset(offset)).await;
    }

    /// Returns once the markers are written.
    async fn end(&mut self, probe: &mut Probe<'_>, what: &str, commits: bool) {
        let request = EndTxnRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits);
        let ended = probe.ask(what, request).await;
        if ended.producer_epoch > self.epoch {
            (self.epoch, self.sequence) = (ended.producer_epoch, 0);
        }
        let broker = probe.client.any_broker().await.unwrap();
        eventually("the transaction has ended", async || {
            let described = broker.call(&self.description()).await.unwrap().transaction_states;
            !described[0].transaction_state.starts_with("Prepare")
        })
        .await;
    }

    fn description(&self) -> DescribeTransactionsRequest {
        DescribeTransactionsRequest::default().with_transactional_ids(vec![text(&self.name)])
    }

    /// What consumers and operators see.
    async fn look(&self, probe: &mut Probe<'_>, what: &str) {
        let Place { topic, partition, .. } = self.place;
        for isolation in [0, 1] {
            fetch(probe, what, fetch_at(self.place, 0).with_isolation_level(isolation)).await;
        }
        let round = std::mem::replace(&mut probe.round, 6);
        for query in [LATEST, LONG_AGO_MS] {
            probe
                .ask(what, list_offsets_request(topic, partition, query).with_isolation_level(1))
                .await;
        }
        for is_stable in [false, true] {
            let asked = OffsetFetchRequestTopic::default().with_name(text(topic));
            let request = OffsetFetchRequest::default()
                .with_group_id(text(topic))
                .with_require_stable(is_stable)
                .with_topics(Some(vec![asked.with_partition_indexes(vec![0, 1])]));
            probe.ask(what, request).await;
        }
        probe.round = round;
        let pending = probe.send(&self.description()).await;
        probe
            .receive(what, pending, |all| {
                all.transaction_states[0].topics.retain(|it| !it.topic.starts_with("__"))
            })
            .await;
        let request =
            ListTransactionsRequest::default().with_producer_id_filters(vec![self.id.into()]);
        probe.ask(what, request.with_state_filters(["Ongoing", "Bogus"].map(text).into())).await;
    }
}

async fn refusals(probe: &mut Probe<'_>, place: Place<'_>) {
    probe.ask("an empty transactional id", init_request("")).await;
    for timeout_ms in [0, 900_001] {
        probe
            .ask("a bad timeout", init_request("any").with_transaction_timeout_ms(timeout_ms))
            .await;
    }
    let mut idle = Writer::start(probe, "a new transactional id", "idle", place).await;
    idle.look(probe, "before any transaction").await;
    for (what, mut impostor) in [
        ("an unknown transactional id", Writer { name: "unknown".into(), ..idle.clone() }),
        ("another's producer id", Writer { id: idle.id + 1_000_000, ..idle.clone() }),
        ("a future epoch", Writer { epoch: 9, ..idle.clone() }),
    ] {
        impostor.write(probe, what).await;
        impostor.commit_offset(probe, what, 1).await;
        impostor.end(probe, what, true).await;
    }
    idle.add(probe, "an unknown partition", &[0, 9]).await;
    let builder = Builder::new().producer(idle.id, idle.epoch, 0).transactional();
    let nameless = produce_request(place, -1, Some(random_batch(&mut probe.rng, builder)));
    probe.ask("no transactional id", nameless).await;
    if probe.round != NEWER {
        idle.send(probe, "a partition that was not added").await;
        probe.ask("a group that was not added", idle.offset(1)).await;
    }
    idle.end(probe, "committing nothing", true).await;
    idle.end(probe, "aborting nothing", false).await;
}

async fn commit_and_abort(probe: &mut Probe<'_>, place: Place<'_>) {
    let mut keeper = Writer::start(probe, "a new transactional id", "keeper", place).await;
    let mut quitter = Writer::start(probe, "a new transactional id", "quitter", place).await;
    keeper.write(probe, "a first batch").await;
    quitter.write(probe, "beside another transaction").await;
    keeper.send(probe, "a second batch").await;
    keeper.commit_offset(probe, "an offset", 5).await;
    if probe.version::<TxnOffsetCommitRequest>() >= 3 {
        let stranger = keeper.offset(6).with_member_id(text("stranger")).with_generation_id(1);
        probe.ask("an unknown member", stranger).await;
    }
    let plain = Builder::new().producer(keeper.id, keeper.epoch, keeper.sequence);
    let plain = produce_request(place, -1, Some(random_batch(&mut probe.rng, plain)));
    probe.ask("outside its open transaction", plain).await;
    keeper.look(probe, "two open transactions").await;

    let mut late = keeper.clone();
    keeper.end(probe, "a commit", true).await;
    late.clone().end(probe, "a commit, again", true).await;
    late.clone().end(probe, "an abort after a commit", false).await;
    late.send(probe, "after its commit").await;
    keeper.look(probe, "one open transaction").await;

    quitter.commit_offset(probe, "an offset to abort", 7).await;
    let late = quitter.clone();
    quitter.end(probe, "an abort", false).await;
    late.clone().end(probe, "an abort, again", false).await;
    late.clone().end(probe, "a commit after an abort", true).await;
    quitter.write(probe, "a second transaction").await;
    quitter.end(probe, "a second transaction", true).await;
    quitter.look(probe, "no open transaction").await;
    fetch(probe, "past an abort", fetch_at(place, 14).with_isolation_level(1)).await;
}

async fn fencing(probe: &mut Probe<'_>, place: Place<'_>) {
    let mut old = Writer::start(probe, "a new transactional id", "twin", place).await;
    old.write(probe, "before being fenced").await;
    let (broker, request) = (probe.client.any_broker().await.unwrap(), init_request(&old.name));
    probe.ask("over an open transaction", request.clone()).await;
    eventually("the old producer is fenced", async || {
        broker.call(&request).await.unwrap().error_code == 0
    })
    .await;
    old.write(probe, "a fenced producer").await;
    old.commit_offset(probe, "a fenced producer", 9).await;
    old.end(probe, "a fenced producer", true).await;
    fetch(probe, "a fenced producer's records", fetch_at(place, 0).with_isolation_level(1)).await;

    if probe.version::<InitProducerIdRequest>() >= 3 {
        probe
            .ask(
                "a fenced producer",
                request.with_producer_id(old.id.into()).with_producer_epoch(0),
            )
            .await;
        let known = Writer::start(probe, "a new transactional id", "known", place).await;
        let request = init_request(&known.name).with_producer_id(known.id.into());
        for (what, epoch) in
            [("a bump", 0), ("a bump, again", 0), ("the next bump", 1), ("an old bump", 0)]
        {
            probe.ask(what, request.clone().with_producer_epoch(epoch)).await;
        }
    }
}
