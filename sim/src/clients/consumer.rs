//! Consumers, of leaders and of followers, at the log's end and far behind it.

use esker_client::{Fetched, text};
use esker_segment::batch::Batches;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};

use super::{Client, retry};
use crate::rare::Rare;
use crate::rng;
use crate::timeline::Host;
use crate::trace::{note, reach};

impl Client {
    pub async fn consume(mut self) {
        let mut position = 0;
        while self.rest(1).await {
            if rng::chance(5) {
                position = rng::in_range(0..=self.log().known.end as u64) as i64;
            }
            let dialled =
                if rng::chance(5) { self.dial_any().await } else { self.dial_leader().await };
            match async { dialled.and(self.fetch(position, rng::spread(20_000)).await) }.await {
                Some(next) => position = next,
                None => self.back_off().await,
            }
        }
    }

    /// Reads the whole log, from its leader.
    pub async fn scan(&mut self) {
        let (end, mut position) = (retry!(self.latest()), retry!(self.earliest()));
        while position < end {
            position = retry!(self.fetch_from_leader(position));
        }
    }

    /// Reads the whole log from each of its replicas, which must all come to hold the same.
    pub async fn scan_replicas(&mut self) {
        self.scan().await;
        let end = self.log().known.end;
        for replica in retry!(self.followers()) {
            let mut position = self.log().known.start;
            while position < end {
                position = retry!(self.fetch_from(replica, position));
            }
        }
    }

    async fn followers(&mut self) -> Option<Vec<Host>> {
        let (topic, index) = self.partition();
        self.dial_leader().await?;
        let metadata = self.metadata(Some(&topic)).await?;
        let partition =
            metadata.topics[0].partitions.iter().find(|it| it.partition_index == index)?;
        let followers = partition.replica_nodes.iter().filter(|id| **id != partition.leader_id);
        Some(followers.map(|id| id.0 as Host).collect())
    }

    async fn fetch_from_leader(&mut self, position: i64) -> Option<i64> {
        self.dial_leader().await?;
        self.fetch(position, 1 << 20).await
    }

    async fn fetch_from(&mut self, replica: Host, position: i64) -> Option<i64> {
        self.dial(replica).await?;
        self.fetch(position, 1 << 20).await
    }

    /// Of a topic that keeps its start. Returns the high watermark too.
    pub(super) async fn fetch_committed(
        &mut self,
        topic: &str,
        partition: i32,
        from: i64,
    ) -> Option<(Fetched, i64)> {
        self.fetch_committed_or(None, topic, partition, from).await
    }

    /// The `expected` error only fails the attempt.
    pub(super) async fn fetch_committed_or(
        &mut self,
        expected: Option<ResponseError>,
        topic: &str,
        partition: i32,
        from: i64,
    ) -> Option<(Fetched, i64)> {
        if self.link.is_none() {
            self.dial_leader_of(topic, partition).await?;
        }
        let asked = FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(from)
            .with_partition_max_bytes(rng::spread(20_000) as i32);
        let asked = FetchTopic::default().with_topic(text(topic)).with_partitions(vec![asked]);
        let request = fetch_request(asked).with_isolation_level(1);
        let answer = self.call(request).await?.responses.remove(0).partitions.remove(0);
        expected.is_none_or(|error| error.code() != answer.error_code).then_some(())?;
        self.check(&format!("a fetch of {topic}-{partition} at {from}"), answer.error_code)?;
        let bytes = answer.records.unwrap_or_default();
        assert!(
            !bytes.is_empty() || from >= answer.last_stable_offset,
            "{topic}-{partition}: a read for offset {from} gave no records and no error"
        );
        let next = Batches(&bytes).flatten().last().map_or(from, |(it, _)| it.next_offset().0);
        let aborted = answer.aborted_transactions.into_iter().flatten();
        let aborted = aborted.map(|it| (it.first_offset, it.producer_id.0)).collect();
        note!("reads {from}..{next} of {topic}-{partition}, without {aborted:?}");
        Some((Fetched { partition, from, next, bytes, aborted }, answer.high_watermark))
    }

    /// `position` is never past the known end. Returns the next one.
    async fn fetch(&mut self, position: i64, size_bytes_max: u64) -> Option<i64> {
        let (topic, partition) = self.partition();
        let asked = FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(position)
            .with_partition_max_bytes(size_bytes_max as i32);
        let asked = FetchTopic::default().with_topic(text(&topic)).with_partitions(vec![asked]);
        let mut request = fetch_request(asked);
        if let Some(session) = &self.link.as_ref()?.fetch_session {
            request = session.continue_with(request, position);
        }
        let mut response = self.call(request).await?;
        let answer = match &mut self.link.as_mut()?.fetch_session {
            Some(session) => session.answer(response, position),
            None => response.responses.remove(0).partitions.remove(0),
        };
        let mut log = self.log();
        if answer.error_code == ResponseError::OffsetOutOfRange.code() {
            note!("node {} no longer has offset {position} of {topic}-{partition}", self.peer());
            reach(Rare::OutOfRange);
            log.expired(position + 1);
            return Some(log.known.start);
        }
        self.check(&format!("a fetch of {topic}-{partition} at {position}"), answer.error_code)?;
        let (start, end) = (answer.log_start_offset, answer.high_watermark);
        let records = answer.records.as_deref().unwrap_or_default();
        note!(
            "node {} has {start}..{end} of {topic}-{partition}, and {} bytes at {position}",
            self.peer(),
            records.len()
        );
        let next = log.fetched(position, end, records);
        log.expired(start);
        Some(next)
    }
}

/// Most fetches wait for records, and some ask to be answered at once.
fn fetch_request(topic: FetchTopic) -> FetchRequest {
    let (wait_ms, min_bytes) =
        if rng::chance(80) { (500, 1) } else { rng::pick(&[(500, 0), (0, 1)]) };
    FetchRequest::default()
        .with_max_wait_ms(wait_ms)
        .with_min_bytes(min_bytes)
        .with_topics(vec![topic])
}
