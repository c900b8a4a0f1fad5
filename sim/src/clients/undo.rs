//! An operator who deletes, truncates and compacts a topic by mistake, and takes that back.
//!
//! A mistake that went unanswered may still take effect at any time. So every step that needs the topic
//! is repeated with a recovery before it, and a record that is gone for good ends the run's progress.

use esker_api_types::operator::{Operation, Outcome};
use esker_client::text;
use esker_segment::batch::Builder;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteTopicsRequest, OffsetCommitRequest, OffsetFetchRequest,
};
use parking_lot::{MappedMutexGuard, MutexGuard};

use super::{Client, producer, retry};
use crate::checker::undo::{GROUP, TOPIC, Undo};
use crate::clock::WallClock;
use crate::rare::Rare;
use crate::rng;
use crate::trace::{note, reach};

impl Client {
    fn undo(&self) -> MappedMutexGuard<'_, Undo> {
        MutexGuard::map(self.cluster.history.lock(), |history| &mut history.undo)
    }

    pub async fn make_mistakes(mut self) {
        let producer_id = retry!(self.producer_id());
        while self.rest(1).await {
            for _ in 0..rng::in_range(1..=4) {
                while self.append_note(producer_id).await.is_none() {
                    self.back_off().await;
                    self.recover_topic().await;
                }
            }
            self.commit_notes().await;
            self.make_mistake().await;
            self.rest(10).await;
            if rng::chance(50) {
                self.take_mistakes_back().await;
            }
        }
    }

    async fn append_note(&mut self, producer_id: i64) -> Option<()> {
        let offset = self.undo().acknowledged;
        let mut batch = Builder::new().producer(producer_id, 0, offset as i32);
        let (key, value) = ([offset as u8 % 3], offset.to_string());
        batch.push(WallClock::true_ms(), Some(&key), Some(value.as_bytes()), &[]);
        self.dial_leader_of(TOPIC, 0).await?;
        let response = self.call(producer::request(TOPIC, 0, -1, batch.finish())).await?;
        let answer = &response.responses[0].partition_responses[0];
        self.check("a note", answer.error_code)?;
        assert_eq!(answer.base_offset, offset, "a note is out of place");
        self.undo().acknowledged += 1;
        Some(())
    }

    async fn commit_notes(&mut self) -> Option<()> {
        let offset = self.undo().acknowledged;
        self.link = None;
        self.dial_coordinator(GROUP).await?;
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default().with_name(text(TOPIC));
        let request = OffsetCommitRequest::default()
            .with_group_id(text(GROUP))
            .with_topics(vec![topic.with_partitions(vec![partition])]);
        let code = self.call(request).await?.topics[0].partitions[0].error_code;
        self.check("OffsetCommit", code)?;
        self.undo().has_offset = true;
        Some(())
    }

    /// It may fail, or take effect without an answer.
    pub async fn make_mistake(&mut self) -> Option<()> {
        self.dial_leader_of(TOPIC, 0).await?;
        match rng::in_range(0..=2) {
            0 => {
                note!("deletes {TOPIC} by mistake");
                let request = DeleteTopicsRequest::default().with_topic_names(vec![text(TOPIC)]);
                self.call(request).await.map(drop)
            }
            1 => {
                let offset = rng::in_range(0..=self.undo().acknowledged as u64) as i64;
                note!("truncates {TOPIC} at {offset} by mistake");
                let cut = DeleteRecordsPartition::default().with_offset(offset);
                let cut =
                    DeleteRecordsTopic::default().with_name(text(TOPIC)).with_partitions(vec![cut]);
                self.call(DeleteRecordsRequest::default().with_topics(vec![cut])).await.map(drop)
            }
            _ => {
                note!("compacts {TOPIC} by mistake");
                self.set(TOPIC, ("cleanup.policy", "compact")).await
            }
        }
    }

    async fn recover_topic(&mut self) -> Option<()> {
        let Some(id) = self.deleted_topics().await?.remove(TOPIC) else { return Some(()) };
        self.operate(Operation::RecoverTopic { id, name: TOPIC.to_owned() }).await?;
        reach(Rare::TopicRecovered);
        Some(())
    }

    /// Succeeds once every acknowledged record has been read again, and the group has its offset.
    pub async fn take_mistakes_back(&mut self) -> Option<()> {
        self.recover_topic().await?;
        self.set(TOPIC, ("cleanup.policy", "delete")).await?;
        self.dial_leader_of(TOPIC, 0).await?;
        let recover = Operation::RecoverRecords { topic: TOPIC.to_owned(), dry_run: false };
        let Outcome::Recovered { partitions } = self.operate(recover).await? else { return None };
        for (_, plan) in partitions {
            if plan.records > 0 {
                reach(Rare::RecordsRecovered);
            }
            if plan.undoes_compaction {
                reach(Rare::CompactionUndone);
            }
        }
        let (mut position, end) = (0, self.undo().acknowledged);
        while position < end {
            let may_be_truncated = Some(ResponseError::OffsetOutOfRange);
            let (fetched, _) =
                self.fetch_committed_or(may_be_truncated, TOPIC, 0, position).await?;
            position = Undo::fetched(&fetched).then_some(fetched.next)?;
        }
        self.link = None;
        self.dial_coordinator(GROUP).await?;
        let asked = OffsetFetchRequestTopic::default().with_name(text(TOPIC));
        let request = OffsetFetchRequest::default()
            .with_group_id(text(GROUP))
            .with_topics(Some(vec![asked.with_partition_indexes(vec![0])]));
        let offset = self.call(request).await?.topics.first()?.partitions.first()?.committed_offset;
        (offset > 0 || !self.undo().has_offset).then_some(())
    }

    pub async fn flush_notes(&mut self) -> Option<()> {
        self.dial_leader_of(TOPIC, 0).await?;
        let flushed = self.operate(Operation::TierFlush { topic: Some(TOPIC.to_owned()) }).await?;
        matches!(flushed, Outcome::Flushed { partitions } if !partitions.is_empty()).then_some(())
    }
}
