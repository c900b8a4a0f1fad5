//! Recovering and purging what was deleted.

use esker_api_types::operator::{DeletedTopic, Operation, Outcome, PartitionRestart};

use crate::operator::unexpected;
use crate::{Client, Result, Survey};

impl Client {
    /// For how long records that were removed from the topic now could be recovered.
    pub async fn undo_ms(&self, topic: &str) -> Result<u64> {
        match self.operate(&Operation::UndoPeriod { topic: topic.to_owned() }).await? {
            Outcome::UndoPeriod { undo_ms } => Ok(undo_ms),
            other => Err(unexpected(&other)),
        }
    }

    /// The deleted topics that can be recovered, in the order of their deletion.
    pub async fn deleted_topics(&self) -> Result<Vec<DeletedTopic>> {
        match self.operate(&Operation::DeletedTopics).await? {
            Outcome::DeletedTopics { topics } => Ok(topics),
            other => Err(unexpected(&other)),
        }
    }

    /// Returns once the topic's records can be read under `name`.
    pub async fn recover_topic(&self, deleted: &DeletedTopic, name: &str) -> Result<()> {
        let recover = Operation::RecoverTopic { id: deleted.id.clone(), name: name.to_owned() };
        self.operate(&recover).await.map(drop)
    }

    pub async fn purge_topic(&self, deleted: &DeletedTopic) -> Result<()> {
        self.operate(&Operation::PurgeTopic { id: deleted.id.clone() }).await.map(drop)
    }

    /// Brings back what a live topic has removed, as far as its present settings would keep it.
    pub async fn recover_records(&self, topic: &str, dry_run: bool) -> Survey {
        let recover = Operation::RecoverRecords { topic: topic.to_owned(), dry_run };
        self.survey(Some(topic), |_| recover).await
    }

    /// Restarts those of `partitions` that have lost the majority of their replicas.
    pub async fn restart_partitions(
        &self,
        topic: &str,
        partitions: Vec<i32>,
        dry_run: bool,
    ) -> Result<Vec<PartitionRestart>> {
        let restart = Operation::RestartPartitions { topic: topic.to_owned(), partitions, dry_run };
        match self.operate(&restart).await? {
            Outcome::Restarted { partitions } => Ok(partitions),
            other => Err(unexpected(&other)),
        }
    }

    pub async fn purge_records(&self, topic: &str) -> Survey {
        self.survey(Some(topic), |_| Operation::PurgeRecords { topic: topic.to_owned() }).await
    }
}
