//! A consumer group's position: commits, and fetches of what was committed.

use esker_client::text;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{FindCoordinatorRequest, OffsetCommitRequest, OffsetFetchRequest};

use super::Client;
use crate::rng;
use crate::trace::note;

impl Client {
    pub async fn keep_position(mut self, group: usize) {
        while self.rest(2).await {
            if rng::chance(50) && self.commit(group).await.is_none() {
                self.back_off().await;
            }
            // After a failure the client fetches first, since another commit would hide a lost one.
            while self.committed(group).await.is_none() {
                self.back_off().await;
            }
        }
    }

    /// Esker finds a group and a transactional id in the same way.
    pub(super) async fn dial_coordinator(&mut self, key: &str) -> Option<()> {
        if self.link.is_some() {
            return Some(());
        }
        self.dial_any().await?;
        let found = self.call(FindCoordinatorRequest::default().with_key(text(key))).await?;
        self.check("FindCoordinator", found.error_code)?;
        self.dial(found.node_id.0.try_into().ok()?).await
    }

    pub async fn commit(&mut self, group: usize) -> Option<()> {
        self.dial_coordinator(&group.to_string()).await?;
        let (topic, partition) = self.partition();
        let position = self.cluster.history.lock().positions[group].propose();
        let commit = OffsetCommitRequestPartition::default()
            .with_partition_index(partition)
            .with_committed_offset(position);
        let commit = OffsetCommitRequestTopic::default()
            .with_name(text(&topic))
            .with_partitions(vec![commit]);
        let request = OffsetCommitRequest::default()
            .with_group_id(text(&group.to_string()))
            .with_topics(vec![commit]);
        let code = self.call(request).await?.topics[0].partitions[0].error_code;
        self.cluster.history.lock().positions[group].answered(position, code == 0);
        self.check("OffsetCommit", code)?;
        note!("group {group} has committed {position} on node {}", self.peer());
        Some(())
    }

    pub async fn committed(&mut self, group: usize) -> Option<()> {
        self.dial_coordinator(&group.to_string()).await?;
        let request =
            OffsetFetchRequest::default().with_group_id(text(&group.to_string())).with_topics(None);
        let response = self.call(request).await?;
        self.check("OffsetFetch", response.error_code)?;
        let position = response.topics.first().map_or(-1, |it| it.partitions[0].committed_offset);
        note!("group {group} is at {position} on node {}", self.peer());
        self.cluster.history.lock().positions[group].fetched(position);
        Some(())
    }
}
