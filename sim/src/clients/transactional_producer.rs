//! Transactional producers of both protocols, and consumers of what they commit.

use esker_client::text;
use esker_segment::batch::Builder;
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest,
    OffsetFetchRequest, TxnOffsetCommitRequest,
};
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::{Client, producer, retry};
use crate::checker::transactions::{PARTITIONS, TOPIC, TransactionState, Transactions};
use crate::clock::WallClock;
use crate::plan::Restore;
use crate::rng;
use crate::trace::note;

/// The first uses the older protocol, and the second the newer.
pub const WRITERS: usize = 2;

/// One life of a producer. A request that fails for good gives `None`, and ends that life.
struct Session<'a> {
    client: &'a mut Client,
    name: String,
    is_newer: bool,
    id: i64,
    epoch: i16,
    sequences: [i32; PARTITIONS.len()],
}

/// Repeats an attempt that gives an error code, for as long as that is safe. In the older protocol
/// a request that goes unanswered could still land in the next transaction, so it is not repeated.
macro_rules! persist {
    ($session:ident.$($attempt:tt)*) => {
        loop {
            let code = $session.$($attempt)*.await;
            match code.map(ResponseError::try_from_code) {
                Some(None) => break Some(()),
                Some(Some(error)) if !$session.may_retry(error) => break None,
                None if !$session.is_newer => break None,
                _ if rng::chance(10) => break None,
                _ => $session.client.back_off().await,
            }
        }
    };
}

fn name(writer: usize) -> String {
    format!("writer-{writer}")
}

fn group(writer: usize) -> String {
    format!("readers-of-{writer}")
}

impl Client {
    fn transactions(&self) -> MappedMutexGuard<'_, Transactions> {
        MutexGuard::map(self.cluster.history.lock(), |history| &mut history.transactions)
    }

    /// Its last transaction may be left to time out.
    pub async fn transact(mut self, writer: usize) {
        while self.rest(1).await {
            let (id, epoch) = retry!(self.init(writer));
            let (name, is_newer, sequences) = (name(writer), writer == 1, Default::default());
            let mut session = Session { client: &mut self, name, is_newer, id, epoch, sequences };
            while session.client.rest(1).await && session.run(writer).await.is_some() {}
        }
    }

    async fn init(&mut self, writer: usize) -> Option<(i64, i16)> {
        self.link = None;
        self.dial_coordinator(&name(writer)).await?;
        let request = InitProducerIdRequest::default()
            .with_transactional_id(Some(text(&name(writer))))
            .with_transaction_timeout_ms(rng::pick(&[500, 3000, 10_000]));
        let granted = self.call(request).await?;
        (granted.error_code != ConcurrentTransactions.code()).then_some(())?;
        self.check("InitProducerId", granted.error_code)?;
        Some((granted.producer_id.0, granted.producer_epoch))
    }

    pub async fn read_transactions(mut self, partition: i32) {
        let mut position = 0;
        while self.rest(1).await {
            if rng::chance(10) {
                position = rng::in_range(0..=position as u64) as i64;
            }
            match self.read_entries(partition, position).await {
                Some((next, _)) => position = next,
                None => self.back_off().await,
            }
        }
    }

    /// Reads to the end, which it reaches only once no transaction is open.
    pub async fn audit_transactions(&mut self) {
        let mut ends = Vec::new();
        for partition in PARTITIONS {
            let (mut position, mut end) = (0, 1);
            while position < end {
                self.link = None;
                (position, end) = retry!(self.read_entries(partition, position));
            }
            ends.push(end);
        }
        let mut offsets = Vec::new();
        for writer in 0..WRITERS {
            offsets.push(retry!(self.stable_offset(writer)));
        }
        let (plan, transactions) = (&self.cluster.plan, self.transactions());
        let keeps_all = matches!(plan.restore, Restore::AfterFlush | Restore::AfterPause);
        if transactions.restored.is_none() {
            transactions.conclude(&offsets);
        } else if plan.topics[0].is_tiered || plan.restore == Restore::FromDisks {
            transactions.conclude_restored(&offsets, ends[0], keeps_all);
        }
    }

    /// Returns the next position and the high watermark.
    async fn read_entries(&mut self, partition: i32, from: i64) -> Option<(i64, i64)> {
        let (fetched, end) = self.fetch_committed(TOPIC, partition, from).await?;
        self.transactions().fetched(&fetched);
        Some((fetched.next, end))
    }

    async fn stable_offset(&mut self, writer: usize) -> Option<i64> {
        self.link = None;
        self.dial_coordinator(&group(writer)).await?;
        let asked = OffsetFetchRequestTopic::default().with_name(text(TOPIC));
        let request = OffsetFetchRequest::default()
            .with_group_id(text(&group(writer)))
            .with_require_stable(true)
            .with_topics(Some(vec![asked.with_partition_indexes(vec![0])]));
        let answer = self.call_at(7, request).await?.topics.remove(0).partitions.remove(0);
        self.check("OffsetFetch", answer.error_code).map(|()| answer.committed_offset)
    }
}

impl Session<'_> {
    async fn run(&mut self, writer: usize) -> Option<()> {
        let number = self.client.transactions().begin(writer);
        note!("{} begins transaction {number} in epoch {}", self.name, self.epoch);
        for _ in 0..rng::in_range(1..=3) {
            let partition = rng::pick(&PARTITIONS);
            if !self.is_newer {
                persist!(self.add_partition(partition))?;
            }
            persist!(self.write(number, partition))?;
        }
        if rng::chance(50) {
            if !self.is_newer {
                persist!(self.add_group(writer))?;
            }
            persist!(self.commit_offset(writer, number))?;
            self.client.transactions().staged(number);
        }
        // The producer abandons the transaction, so its successor or the timeout must abort it.
        rng::chance(90).then_some(())?;
        let commits = rng::chance(70);
        self.client.transactions().decide(
            number,
            if commits { TransactionState::CommitSent } else { TransactionState::Aborted },
        );
        persist!(self.end(commits))?;
        note!("transaction {number} has ended, and commits: {commits}");
        self.client.transactions().decide(
            number,
            if commits { TransactionState::Committed } else { TransactionState::Aborted },
        );
        Some(())
    }

    /// A transaction that times out is fenced, and nothing else deserves a final error.
    fn may_retry(&self, error: ResponseError) -> bool {
        note!("node {} answers {} with {error:?}", self.client.peer(), self.name);
        let is_fenced = matches!(error, ProducerFenced | InvalidProducerEpoch | InvalidTxnState);
        let is_passing = error.is_retriable() || error == ConcurrentTransactions;
        assert!(is_fenced || is_passing, "{} was answered with {error:?}", self.name);
        is_passing
    }

    async fn dial(&mut self, key: &str) -> Option<()> {
        self.client.link = None;
        self.client.dial_coordinator(key).await
    }

    async fn add_partition(&mut self, partition: i32) -> Option<i16> {
        self.dial(&self.name.clone()).await?;
        let topic = AddPartitionsToTxnTopic::default().with_name(text(TOPIC));
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(text(&self.name))
            .with_v3_and_below_producer_id(self.id.into())
            .with_v3_and_below_producer_epoch(self.epoch)
            .with_v3_and_below_topics(vec![topic.with_partitions(vec![partition])]);
        let added = self.client.call(request).await?.results_by_topic_v3_and_below;
        Some(added[0].results_by_partition[0].partition_error_code)
    }

    async fn write(&mut self, number: usize, partition: i32) -> Option<i16> {
        self.client.dial_leader_of(TOPIC, partition).await?;
        let sequence = &mut self.sequences[partition as usize];
        let mut builder = Builder::new().producer(self.id, self.epoch, *sequence).transactional();
        builder.push(WallClock::true_ms(), None, Some(number.to_string().as_bytes()), &[]);
        let request = producer::request(TOPIC, partition, -1, builder.finish());
        let request = request.with_transactional_id(Some(text(&self.name)));
        let response = self.client.call_at(if self.is_newer { 12 } else { 7 }, request).await?;
        let answer = &response.responses[0].partition_responses[0];
        if answer.error_code == 0 {
            *sequence += 1;
            self.client.transactions().wrote(number, partition, answer.base_offset);
        }
        Some(answer.error_code)
    }

    async fn add_group(&mut self, writer: usize) -> Option<i16> {
        self.dial(&self.name.clone()).await?;
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_group_id(text(&group(writer)));
        Some(self.client.call(request).await?.error_code)
    }

    async fn commit_offset(&mut self, writer: usize, number: usize) -> Option<i16> {
        self.dial(&group(writer)).await?;
        let offset =
            TxnOffsetCommitRequestPartition::default().with_committed_offset(number as i64);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(text(TOPIC));
        let request = TxnOffsetCommitRequest::default()
            .with_transactional_id(text(&self.name))
            .with_group_id(text(&group(writer)))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_topics(vec![topic.with_partitions(vec![offset])]);
        let response = self.client.call_at(if self.is_newer { 5 } else { 3 }, request).await?;
        Some(response.topics[0].partitions[0].error_code)
    }

    async fn end(&mut self, commits: bool) -> Option<i16> {
        self.dial(&self.name.clone()).await?;
        let request = EndTxnRequest::default()
            .with_transactional_id(text(&self.name))
            .with_producer_id(self.id.into())
            .with_producer_epoch(self.epoch)
            .with_committed(commits);
        let ended = self.client.call_at(if self.is_newer { 5 } else { 3 }, request).await?;
        if self.is_newer && ended.error_code == 0 {
            (self.epoch, self.sequences) = (ended.producer_epoch, Default::default());
        }
        Some(ended.error_code)
    }
}
