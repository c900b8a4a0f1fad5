//! Produce, InitProducerId, Fetch, ListOffsets, OffsetForLeaderEpoch and DeleteRecords.

use std::fmt::Write;

use bytes::Bytes;
use esker_client::{Connection, text};
use esker_segment::batch::{
    Batches, Builder, Compression, Header, INFLATED_BYTES_MAX, Records, verify,
};
use esker_tests::eventually;
use fastrand::Rng;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::offset_for_leader_epoch_request::{
    OffsetForLeaderPartition, OffsetForLeaderTopic,
};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DescribeProducersRequest, FetchRequest, FetchResponse,
    InitProducerIdRequest, OffsetForLeaderEpochRequest, ProduceRequest, describe_producers_request,
};
use uuid::Uuid;

use super::probe::Probe;
use super::topics::{UNKNOWN_ID, metadata_request};
use crate::faulty;
use crate::log::{
    CODECS, EARLIEST, EARLIEST_LOCAL, FOREVER, LARGEST_TIMESTAMP, LATEST, LATEST_TIERED,
    LONG_AGO_MS, create_topic, fetch_request, list_offsets_request,
};

const ROUNDS: i16 = 15;
pub const RECORDS_PER_BATCH: i32 = 4;
const BATCHES: i32 = 6;
const END: i64 = (BATCHES * RECORDS_PER_BATCH) as i64;
const TIME_SPREAD_MS: i64 = 100;
const MAX_TIMESTAMP_AT: usize = 35;

#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub topic: &'a str,
    pub id: Uuid,
    pub partition: i32,
    pub epoch: i32,
}

const NOWHERE: Place = Place { topic: "unknown", id: UNKNOWN_ID, partition: 0, epoch: 0 };

pub async fn script(probe: &mut Probe<'_>) {
    let stamped =
        new_topic(probe, "stamped", 1, &[("message.timestamp.type", "LogAppendTime")]).await;
    let compacted = new_topic(probe, "compacted", 1, &[("cleanup.policy", "compact")]).await;
    for round in 0..ROUNDS {
        probe.round = round;
        let keyless = Some(faulty::valid_batch(Compression::None));
        probe.ask("no key, for a compacted topic", produce_request(compacted, 1, keyless)).await;
        delete_records(probe, "a compacted topic", compacted, 0).await;
        let name = format!("records-{round}");
        let place = new_topic(probe, &name, 3, &[FOREVER]).await;
        read_empty(probe, place).await;
        fill(probe, place).await;
        refusals(probe, place).await;
        read(probe, place).await;
        limits(probe, place).await;
        search(probe, place, "on the disk").await;
        epochs(probe, place, "on the disk").await;
        truncate(probe, place).await;
        idempotence(probe, Place { partition: 1, ..place }).await;
        oddities(probe, Place { partition: 2, ..place }, stamped).await;
    }

    let tiered = new_topic(probe, "tiered", 1, &[FOREVER]).await;
    fill(probe, tiered).await;
    probe.deployment.evict(tiered.topic).await;
    for round in 0..ROUNDS {
        probe.round = round;
        read_tier(probe, tiered).await;
        search(probe, tiered, "in the tier").await;
        epochs(probe, tiered, "in the tier").await;
    }
    delete_records(probe, "in the tier", tiered, 6).await;
    fetch(probe, "below the start, in the tier", fetch_at(tiered, 5)).await;
    probe.ask("the start, in the tier", list_offsets_request(tiered.topic, 0, EARLIEST)).await;
}

pub async fn new_topic<'a>(
    probe: &mut Probe<'_>,
    topic: &'a str,
    partitions: i32,
    settings: &[(&str, &str)],
) -> Place<'a> {
    create_topic(&probe.client, topic, partitions, settings).await;
    let broker = probe.client.any_broker().await.unwrap();
    let found = broker.call(&metadata_request(&[topic])).await.unwrap().topics.remove(0);
    probe.name(found.topic_id, topic);
    Place { topic, id: found.topic_id, partition: 0, epoch: found.partitions[0].leader_epoch }
}

pub fn random_batch(rng: &mut Rng, mut builder: Builder) -> Bytes {
    let fields = [None, Some(&b""[..]), Some(b"short"), Some(b"rather longer, longer, longer")];
    for _ in 0..RECORDS_PER_BATCH {
        let [key, value, header] = [(); 3].map(|()| rng.choice(fields).unwrap());
        let headers = vec![(&b"header"[..], header); rng.usize(..3)];
        builder.push(LONG_AGO_MS + rng.i64(0..TIME_SPREAD_MS), key, value, &headers);
    }
    builder.finish()
}

pub fn produce_request(place: Place, acks: i16, batch: Option<Bytes>) -> ProduceRequest {
    let data = PartitionProduceData::default().with_index(place.partition).with_records(batch);
    let topic = TopicProduceData::default().with_name(text(place.topic)).with_topic_id(place.id);
    let topics = vec![topic.with_partition_data(vec![data])];
    ProduceRequest::default().with_acks(acks).with_timeout_ms(20_000).with_topic_data(topics)
}

async fn produce(probe: &mut Probe<'_>, what: &str, place: Place<'_>, builder: Builder) {
    let batch = random_batch(&mut probe.rng, builder);
    probe.ask(what, produce_request(place, -1, Some(batch))).await;
}

async fn fill(probe: &mut Probe<'_>, place: Place<'_>) {
    for _ in 0..BATCHES {
        // Not zstd, which old versions refuse.
        let codec = CODECS[probe.rng.usize(..4)];
        produce(probe, "a batch", place, Builder::new().compression(codec)).await;
    }
}

async fn refusals(probe: &mut Probe<'_>, place: Place<'_>) {
    for (what, batch, _) in faulty::batches() {
        probe.ask(what, produce_request(place, 1, Some(batch))).await;
    }
    let sound = Some(faulty::valid_batch(Compression::None));
    // Null records are left out: Kafka never answers those.
    probe.ask("acks=2", produce_request(place, 2, sound)).await;
    for (what, place) in unknown_places(place) {
        produce(probe, what, place, Builder::new()).await;
        fetch(probe, what, fetch_at(place, 0)).await;
        probe.ask(what, list_offsets_request(place.topic, place.partition, LATEST)).await;
        probe.ask(what, epoch_request(place, -1, place.epoch)).await;
        delete_records(probe, what, place, 0).await;
    }
}

fn unknown_places(place: Place<'_>) -> [(&'static str, Place<'_>); 3] {
    [
        ("an unknown topic", NOWHERE),
        ("an unknown partition", Place { partition: 9, ..place }),
        ("a negative partition", Place { partition: -1, ..place }),
    ]
}

async fn idempotence(probe: &mut Probe<'_>, place: Place<'_>) {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let id = probe.ask("a new producer", request.clone()).await.producer_id;
    if probe.version::<InitProducerIdRequest>() >= 3 {
        probe
            .ask("a known producer", request.clone().with_producer_id(id).with_producer_epoch(0))
            .await;
        probe.ask("an id without an epoch", request.with_producer_id(id)).await;
    }
    produce(probe, "a batch", place, Builder::new()).await;
    // Sequences are counted in batches here.
    for (what, epoch, step) in [
        ("an unknown producer, at any sequence", 0, 3),
        ("a repeat", 0, 3),
        ("a gap", 0, 5),
        ("the next sequence", 0, 4),
        ("the next sequence", 0, 5),
        ("the next sequence", 0, 6),
        ("the next sequence", 0, 7),
        ("a repeat of the fifth from last", 0, 3),
        ("the next sequence", 0, 8),
        ("a repeat of the sixth from last", 0, 3),
        ("a new epoch that goes on counting", 1, 9),
        ("a new epoch", 1, 0),
        ("an old epoch", 0, 9),
    ] {
        produce(probe, what, place, Builder::new().producer(id.0, epoch, step * RECORDS_PER_BATCH))
            .await;
    }
    fetch(probe, "an idempotent producer's records", fetch_at(place, 0)).await;
    let topics = [place.topic, NOWHERE.topic].map(|name| {
        let topic = describe_producers_request::TopicRequest::default().with_name(text(name));
        topic.with_partition_indexes(vec![0, place.partition, 9])
    });
    probe.ask("one producer", DescribeProducersRequest::default().with_topics(topics.into())).await;
}

async fn oddities(probe: &mut Probe<'_>, place: Place<'_>, stamped: Place<'_>) {
    for codec in [Compression::None, Compression::Gzip] {
        let batch = faulty::patched(codec, &[(MAX_TIMESTAMP_AT, &(-1i64).to_be_bytes())]);
        probe.ask("an unset largest timestamp", produce_request(place, 1, Some(batch))).await;
        produce(probe, "with the broker's time", stamped, Builder::new().compression(codec)).await;
    }
    fetch(probe, "a repaired largest timestamp", fetch_at(place, 0)).await;
    let offset = i64::from(probe.round) * 2 * i64::from(RECORDS_PER_BATCH);
    fetch(probe, "the broker's time", fetch_at(stamped, offset)).await;
    produce(probe, "zstd", place, Builder::new().compression(Compression::Zstd)).await;
}

pub fn fetch_at(place: Place, offset: i64) -> FetchRequest {
    let mut request = fetch_request(place.topic, place.partition, offset);
    request.topics[0].topic_id = place.id;
    request
}

fn limited(mut request: FetchRequest, size_bytes_max: i32) -> FetchRequest {
    request.topics[0].partitions[0].partition_max_bytes = size_bytes_max;
    request
}

pub async fn fetch(probe: &mut Probe<'_>, what: &str, request: FetchRequest) {
    let pending = probe.send(&request).await;
    probe.receive(what, pending, spell_out).await;
}

async fn fetch_in_session(probe: &mut Probe<'_>, place: Place<'_>) {
    let connection = Connection::open(&probe.deployment.bootstrap()).await.unwrap();
    let forgotten = ForgottenTopic::default()
        .with_topic(text(place.topic))
        .with_topic_id(place.id)
        .with_partitions(vec![place.partition]);
    let (nothing, mut id) = (FetchRequest::default, 0);
    for (what, epoch, request) in [
        ("a new session", 0, fetch_at(place, END)),
        ("a session with no news", 1, nothing()),
        ("a session's last epoch again", 1, nothing()),
        ("a session whose offset moves back", 2, fetch_at(place, 0)),
        ("a session whose offset stays", 3, nothing()),
        ("a session past the end", 4, fetch_at(place, END + 1)),
        ("a session at the end after an error", 5, fetch_at(place, END)),
        ("a session that forgets all", 6, nothing().with_forgotten_topics_data(vec![forgotten])),
        ("a session that has ended", 7, nothing()),
    ] {
        let request = request.with_session_id(id).with_session_epoch(epoch);
        let pending = probe.send_on(&connection, &request).await;
        id = probe.receive(what, pending, spell_out).await.session_id.max(id);
    }
}

/// Replaces batches by what a consumer gets from them. Kafka's last batch may be cut short, and it
/// compresses some again.
fn spell_out(response: &mut FetchResponse) {
    let partitions = response.responses.iter_mut().flat_map(|topic| &mut topic.partitions);
    for fetched in partitions.filter_map(|partition| partition.records.as_mut()) {
        let mut text = String::new();
        for (header, batch) in Batches(fetched).map_while(Result::ok) {
            let Header { attributes, producer_epoch, base_sequence, .. } = header;
            let time = |time_ms| {
                (!header.is_log_append_time() && !header.is_control())
                    .then_some(time_ms - LONG_AGO_MS)
            };
            let form = (verify(batch).is_ok(), attributes, producer_epoch, base_sequence);
            write!(text, "{form:?} until {:?}:", time(header.max_timestamp_ms)).unwrap();
            for record in
                Records::open(batch, INFLATED_BYTES_MAX).unwrap().iter().map(Result::unwrap)
            {
                let sizes = [record.key, record.value].map(|field| field.map(<[u8]>::len));
                // No consumer sees the header by which Esker's commit markers name their transaction.
                let is_own = |key: &[u8]| header.is_control() && key == b"esker";
                let headers = record.headers.filter(|(key, _)| !is_own(key)).count();
                let offset = record.offset.0;
                write!(text, " {:?}", (offset, time(record.timestamp_ms), sizes, headers)).unwrap();
            }
        }
        *fetched = text.into();
    }
}

async fn read_empty(probe: &mut Probe<'_>, place: Place<'_>) {
    fetch(probe, "an empty partition", fetch_at(place, 0)).await;
    for query in [LATEST, EARLIEST, LARGEST_TIMESTAMP, EARLIEST_LOCAL, LATEST_TIERED, 0] {
        probe
            .ask(
                &format!("{query} of an empty partition"),
                list_offsets_request(place.topic, 0, query),
            )
            .await;
    }
}

async fn read(probe: &mut Probe<'_>, place: Place<'_>) {
    let inside = probe.rng.i64(0..END);
    for (what, offset) in [
        ("everything", 0),
        ("the rest", inside),
        ("the end", END),
        ("past the end", END + 1),
        ("a negative offset", -1),
    ] {
        fetch(probe, what, fetch_at(place, offset)).await;
    }
    fetch(probe, "a wait in vain", fetch_at(place, END).with_max_wait_ms(10)).await;
    fetch(probe, "read committed", fetch_at(place, inside).with_isolation_level(1)).await;
    fetch(probe, "nothing", FetchRequest::default()).await;
    let mut twice = fetch_at(place, 0);
    twice.topics.extend(fetch_at(place, END).topics);
    fetch(probe, "one partition twice", twice).await;
    let mut twice = list_offsets_request(place.topic, 0, LATEST);
    twice.topics.extend(list_offsets_request(place.topic, 0, EARLIEST).topics);
    probe.ask("one partition twice", twice).await;

    let version = probe.version::<FetchRequest>();
    if version >= 7 {
        fetch_in_session(probe, place).await;
        fetch(
            probe,
            "an unknown session",
            fetch_at(place, 0).with_session_id(7).with_session_epoch(1),
        )
        .await;
    }
    for (what, epoch) in [("the current epoch", place.epoch), ("a future epoch", place.epoch + 1)] {
        let mut request = fetch_at(place, 0);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        fetch(probe, what, request).await;
        let mut request = list_offsets_request(place.topic, 0, LATEST);
        request.topics[0].partitions[0].current_leader_epoch = epoch;
        probe.ask(what, request).await;
    }
}

async fn limits(probe: &mut Probe<'_>, place: Place<'_>) {
    let (offset, size_bytes) = (probe.rng.i64(0..END), probe.rng.i32(100..600));
    fetch(probe, "a partition's limit", limited(fetch_at(place, offset), size_bytes)).await;
    fetch(probe, "a partition's limit of 1", limited(fetch_at(place, offset), 1)).await;
    fetch(probe, "a response's limit", fetch_at(place, offset).with_max_bytes(size_bytes)).await;
    fetch(probe, "a response's limit of 0", fetch_at(place, offset).with_max_bytes(0)).await;
}

async fn read_tier(probe: &mut Probe<'_>, place: Place<'_>) {
    let request = limited(fetch_at(place, probe.rng.i64(0..END)), 1).with_max_wait_ms(10_000);
    // Either broker may answer with nothing while its first read of the tier is under way.
    let broker = probe.client.any_broker().await.unwrap();
    eventually("the tier can be read", async || {
        let answer = broker.call(&request).await.unwrap().responses.remove(0).partitions.remove(0);
        answer.records.is_some_and(|records| !records.is_empty())
    })
    .await;
    fetch(probe, "a batch in the tier", request).await;
    fetch(probe, "the end, in the tier", fetch_at(place, END)).await;
}

async fn search(probe: &mut Probe<'_>, place: Place<'_>, lying: &str) {
    let times = [(); 4].map(|()| ("a time", LONG_AGO_MS + probe.rng.i64(0..TIME_SPREAD_MS)));
    let queries = [
        ("the end", LATEST),
        ("the start", EARLIEST),
        ("the largest timestamp", LARGEST_TIMESTAMP),
        ("the local start", EARLIEST_LOCAL),
        ("the last tiered", LATEST_TIERED),
        ("an unknown query", -99),
        ("time 0", 0),
        ("a time past the end", i64::MAX),
    ];
    for (what, query) in queries.into_iter().chain(times) {
        let (what, request) =
            (format!("{what}, {lying}"), list_offsets_request(place.topic, 0, query));
        let answer = probe.ask(&what, request.clone()).await;
        // Now and then Kafka's search of its tier times out, and the same search then succeeds.
        let timeout = kafka_protocol::ResponseError::RequestTimedOut.code();
        if answer.topics.iter().any(|it| it.partitions[0].error_code == timeout) {
            probe.take_back();
            probe.ask(&what, request).await;
        }
    }
}

fn epoch_request(place: Place, current: i32, asked: i32) -> OffsetForLeaderEpochRequest {
    let query = OffsetForLeaderPartition::default()
        .with_partition(place.partition)
        .with_current_leader_epoch(current)
        .with_leader_epoch(asked);
    let topic = OffsetForLeaderTopic::default().with_topic(text(place.topic));
    let request = OffsetForLeaderEpochRequest::default().with_replica_id((-1).into());
    request.with_topics(vec![topic.with_partitions(vec![query])])
}

async fn epochs(probe: &mut Probe<'_>, place: Place<'_>, lying: &str) {
    let Place { epoch, .. } = place;
    for (what, current, asked) in [
        ("the current epoch", epoch, epoch),
        ("a future epoch", -1, epoch + 1),
        ("no epoch", -1, -1),
        ("from a client that is ahead", epoch + 1, epoch),
    ] {
        probe.ask(&format!("{what}, {lying}"), epoch_request(place, current, asked)).await;
    }
}

async fn delete_records(probe: &mut Probe<'_>, what: &str, place: Place<'_>, offset: i64) {
    let cut =
        DeleteRecordsPartition::default().with_partition_index(place.partition).with_offset(offset);
    let topic =
        DeleteRecordsTopic::default().with_name(text(place.topic)).with_partitions(vec![cut]);
    probe
        .ask(what, DeleteRecordsRequest::default().with_timeout_ms(20_000).with_topics(vec![topic]))
        .await;
}

async fn truncate(probe: &mut Probe<'_>, place: Place<'_>) {
    let start = probe.rng.i64(2..END);
    for (what, offset) in
        [("some", start), ("fewer", 1), ("past the end", END + 1), ("a negative offset", -2)]
    {
        delete_records(probe, what, place, offset).await;
    }
    fetch(probe, "below the start", fetch_at(place, start - 1)).await;
    fetch(probe, "the new start", fetch_at(place, start)).await;
    for (what, query) in [("a new start", EARLIEST), ("time 0 after a truncation", 0)] {
        probe.ask(what, list_offsets_request(place.topic, 0, query)).await;
    }
    delete_records(probe, "everything", place, -1).await;
    produce(probe, "after a truncation", place, Builder::new()).await;
    let mut twice = produce_request(place, -1, Some(faulty::valid_batch(Compression::None)));
    twice.topic_data.push(twice.topic_data[0].clone());
    probe.ask("one partition twice", twice).await;
    probe
        .ask("the end after one partition twice", list_offsets_request(place.topic, 0, LATEST))
        .await;
}
