//! Finding what a request names, and changing the catalog for a client.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::{Applied, Catalog, Command, Topic};
use esker_segment::{PartitionId, TopicId};
use kafka_protocol::ResponseError;
use tokio::time::timeout;
use uuid::Uuid;

use super::Problem;
use crate::node::Node;
use crate::partition::Partition;

/// How long the answer to a change waits for this node's replicas to show it.
const PLACING_MAX: Duration = Duration::from_secs(20);

/// How a request names a topic. Newer versions use ids.
#[derive(Clone, Copy, Hash)]
pub enum Named<'a> {
    Name(&'a str),
    Id(Uuid),
}

impl Node {
    pub(super) fn topic<'a>(
        &self,
        catalog: &'a Catalog,
        named: Named,
    ) -> Result<&'a Arc<Topic>, ResponseError> {
        let (found, unknown) = match named {
            Named::Name(name) => {
                (catalog.topics.by_name(name), ResponseError::UnknownTopicOrPartition)
            }
            Named::Id(id) => (catalog.topics.by_id(TopicId(id)), ResponseError::UnknownTopicId),
        };
        // An old catalog can't say that there is no such topic.
        found.ok_or_else(|| {
            if self.cluster.is_current() { unknown } else { ResponseError::LeaderNotAvailable }
        })
    }

    /// This node's replica.
    pub(super) fn partition(
        &self,
        catalog: &Catalog,
        named: Named,
        index: i32,
    ) -> Result<Arc<Partition>, ResponseError> {
        let found = self.replicas.partition(self.partition_id(catalog, named, index)?);
        found.ok_or(ResponseError::NotLeaderOrFollower)
    }

    pub(super) fn partition_id(
        &self,
        catalog: &Catalog,
        named: Named,
        index: i32,
    ) -> Result<PartitionId, ResponseError> {
        let topic = self.topic(catalog, named).map_err(|error| match error {
            ResponseError::LeaderNotAvailable => ResponseError::NotLeaderOrFollower,
            error => error,
        })?;
        topic.partition(index).ok_or(ResponseError::UnknownTopicOrPartition)?;
        Ok(PartitionId { topic: topic.id, index })
    }

    pub(super) fn check_writable(&self) -> Result<(), Problem> {
        match self.config.read_only {
            true => Err(Problem::new(ResponseError::PolicyViolation, "This node is read-only.")),
            false => Ok(()),
        }
    }

    /// Commits `command`, or with `dry_run` only says what would come of it.
    pub(super) async fn change(&self, command: Command, dry_run: bool) -> Result<Applied, Problem> {
        self.check_writable()?;
        let absent = self.absent_nodes();
        let command = match command {
            Command::CreateTopic { .. } | Command::AddPartitions { .. } => {
                let command = match absent.is_empty() {
                    true => command,
                    false => Command::Avoiding { absent, command: Box::new(command) },
                };
                Command::Within { limits: self.config.limits.catalog, command: Box::new(command) }
            }
            command => command,
        };
        if dry_run {
            return Ok(self.catalog().check(&command)?);
        }
        let applied = self.cluster.submit(&command).await?;
        timeout(PLACING_MAX, self.replicas.reach(self.catalog().version)).await.ok();
        Ok(applied)
    }
}

/// Kafka refuses what a request names more than once.
pub fn repeated<T: Ord>(keys: impl IntoIterator<Item = T> + Clone) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    let is_repeat = keys.clone().into_iter().map(|key| !seen.insert(key));
    keys.into_iter()
        .zip(is_repeat)
        .filter_map(|(key, is_repeat)| is_repeat.then_some(key))
        .collect()
}
