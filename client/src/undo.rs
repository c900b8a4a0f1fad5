//! Recovering and purging what was deleted.

use esker_api_types::operator::{DeletedTopic, Operation, Outcome, PartitionRestart, UndoPeriod};

use crate::operator::unexpected;
use crate::{Client, Result, Survey};

impl Client {
    /// For how long records that were removed from the topic now could be recovered.
    pub async fn undo_period(&self, topic: &str) -> Result<UndoPeriod> {
        match self.operate(&Operation::UndoPeriod { topic: topic.to_owned() }).await? {
            Outcome::UndoPeriod(period) => Ok(period),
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

    /// How those of `partitions` that have lost the majority of their replicas would be restarted.
    pub async fn plan_restarts(
        &self,
        topic: &str,
        partitions: Vec<i32>,
    ) -> Result<Vec<PartitionRestart>> {
        let (topic, confirmed_ends) = (topic.to_owned(), Vec::new());
        let plan =
            Operation::RestartPartitions { topic, partitions, dry_run: true, confirmed_ends };
        self.ask_for_restarts(plan).await
    }

    /// Fails, and changes nothing, if a partition would now lose more than its plan says.
    pub async fn restart_partitions(
        &self,
        topic: &str,
        plans: &[PartitionRestart],
    ) -> Result<Vec<PartitionRestart>> {
        let restart = Operation::RestartPartitions {
            topic: topic.to_owned(),
            partitions: plans.iter().map(|plan| plan.partition).collect(),
            dry_run: false,
            confirmed_ends: plans.iter().map(|plan| (plan.partition, plan.end)).collect(),
        };
        self.ask_for_restarts(restart).await
    }

    async fn ask_for_restarts(&self, restart: Operation) -> Result<Vec<PartitionRestart>> {
        match self.operate(&restart).await? {
            Outcome::Restarted { partitions } => Ok(partitions),
            other => Err(unexpected(&other)),
        }
    }

    pub async fn purge_records(&self, topic: &str) -> Survey {
        self.survey(Some(topic), |_| Operation::PurgeRecords { topic: topic.to_owned() }).await
    }
}
