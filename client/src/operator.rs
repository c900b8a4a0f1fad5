//! Esker's own operations: the one part of this crate that Apache Kafka does not serve.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use esker_api_types::health::{Health, Lag};
use esker_api_types::operator::{
    ClusterStatus, Copy, Object, Operation, Outcome, Partition, PartitionCheck, RecoveryPlan,
    RetentionPreview, Store, TierRow,
};
use futures::future::join_all;
use tokio::time::sleep_until;

use crate::{Client, Connection, Error, Result};

/// A flush, a verification, a sweep or a purge takes as long as its data does.
const BUCKET_WORK_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// What the leaders of some partitions answered, taken together.
#[derive(Debug, Default)]
pub struct Survey {
    pub answered: BTreeSet<Partition>,
    /// Each node's object store, from a status.
    pub stores: BTreeMap<i32, Store>,
    pub rows: BTreeMap<Partition, TierRow>,
    pub verdicts: BTreeMap<Partition, PartitionCheck>,
    pub objects: BTreeSet<Object>,
    pub recoveries: BTreeMap<Partition, RecoveryPlan>,
    /// Why the survey is incomplete, if it is.
    pub failure: Option<Error>,
}

impl Survey {
    pub fn complete(mut self) -> Result<Survey> {
        self.failure.take().map_or(Ok(self), Err)
    }

    fn add(&mut self, node: i32, outcome: Outcome) -> Result<()> {
        let name = |topic: &str, partition| Partition { topic: topic.to_owned(), partition };
        match outcome {
            Outcome::TierStatus { store, partitions } => {
                self.stores.insert(node, store);
                for row in partitions {
                    self.answered.insert(name(&row.topic, row.partition));
                    self.rows.insert(name(&row.topic, row.partition), row);
                }
            }
            Outcome::Verified { partitions } => {
                for verdict in partitions {
                    self.answered.insert(name(&verdict.topic, verdict.partition));
                    self.verdicts.insert(name(&verdict.topic, verdict.partition), verdict);
                }
            }
            Outcome::Flushed { partitions } | Outcome::Purged { partitions } => {
                self.answered.extend(partitions)
            }
            Outcome::Recovered { partitions } => {
                self.answered.extend(partitions.iter().map(|(name, _)| name.clone()));
                self.recoveries.extend(partitions);
            }
            Outcome::Swept { partitions, objects } => {
                self.answered.extend(partitions);
                self.objects.extend(objects);
            }
            other => return Err(unexpected(&other)),
        }
        Ok(())
    }
}

impl Connection {
    /// Asks this one node. An error outcome comes back as [`Error::Refused`].
    pub async fn operate(&self, operation: &Operation) -> Result<Outcome> {
        self.operate_on(operation, Bytes::new()).await
    }

    async fn operate_on(&self, operation: &Operation, records: Bytes) -> Result<Outcome> {
        let id = self.next_correlation_id();
        let front = match records.len() {
            0 => operation.encode(id),
            records_bytes => operation.encode_before(id, records_bytes),
        };
        let frame = self.exchange(id, [front, records]).await?.await?;
        match Outcome::decode(&frame).map_err(Error::malformed)? {
            Outcome::Error { message, retry } => Err(Error::Refused { message, retry }),
            outcome => Ok(outcome),
        }
    }
}

impl Client {
    pub async fn tier_status(&self, topic: Option<&str>) -> Survey {
        self.survey(topic, |topic| Operation::TierStatus { topic }).await
    }

    pub async fn tier_flush(&self, topic: Option<&str>) -> Survey {
        self.survey(topic, |topic| Operation::TierFlush { topic }).await
    }

    pub async fn tier_verify(&self, topic: Option<&str>) -> Survey {
        self.survey(topic, |topic| Operation::TierVerify { topic }).await
    }

    pub async fn tier_gc(&self, topic: Option<&str>, dry_run: bool) -> Survey {
        self.survey(topic, |topic| Operation::TierGc { topic, dry_run }).await
    }

    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        match self.operate(&Operation::ClusterStatus).await? {
            Outcome::ClusterStatus(status) => Ok(status),
            other => Err(unexpected(&other)),
        }
    }

    pub async fn health(&self) -> Result<Health> {
        match self.operate(&Operation::Health).await? {
            Outcome::Health(health) => Ok(health),
            other => Err(unexpected(&other)),
        }
    }

    /// The lag of a group or a queue, or `None` if it has no position.
    pub async fn lag(&self, name: &str) -> Result<Option<Lag>> {
        match self.operate(&Operation::Lag { name: name.to_owned() }).await? {
            Outcome::Lag { lag } => Ok(lag.map(|lag| *lag)),
            other => Err(unexpected(&other)),
        }
    }

    /// What retention would remove after `changes` to a topic's settings. It changes nothing.
    pub async fn preview_retention(
        &self,
        topic: &str,
        changes: &[(String, Option<String>)],
    ) -> Result<RetentionPreview> {
        let (topic, changes) = (topic.to_owned(), changes.to_vec());
        match self.operate(&Operation::PreviewRetention { topic, changes }).await? {
            Outcome::RetentionPreview(preview) => Ok(preview),
            other => Err(unexpected(&other)),
        }
    }

    /// Starts a drain, a removal or a rebalance, and says how many moves it takes.
    pub async fn start_moves(&self, operation: &Operation) -> Result<u64> {
        match self.operate(operation).await? {
            Outcome::Moving { moves } => Ok(moves),
            other => Err(unexpected(&other)),
        }
    }

    /// Returns where the partition ends afterwards, whether or not it took the batches.
    pub async fn copy(&self, copy: Copy, records: Bytes) -> Result<i64> {
        self.mirror(&copy.topic.clone(), copy.partition, Operation::Copy(copy), records).await
    }

    pub async fn seal_copy(&self, topic: &str, partition: i32) -> Result<i64> {
        let seal = Operation::SealCopy { topic: topic.to_owned(), partition };
        self.mirror(topic, partition, seal, Bytes::new()).await
    }

    async fn mirror(
        &self,
        topic: &str,
        partition: i32,
        operation: Operation,
        records: Bytes,
    ) -> Result<i64> {
        let attempt = || async {
            self.leader(topic, partition).await?.operate_on(&operation, records.clone()).await
        };
        match self.retry(attempt).await? {
            Outcome::Copied { end } => Ok(end),
            other => Err(unexpected(&other)),
        }
    }

    pub(crate) async fn operate(&self, operation: &Operation) -> Result<Outcome> {
        self.retry(|| async { ask(self.any_broker().await?, operation).await }).await
    }

    pub(crate) async fn survey(
        &self,
        topic: Option<&str>,
        operation: impl FnOnce(Option<String>) -> Operation,
    ) -> Survey {
        let operation = operation(topic.map(str::to_owned));
        let mut survey = Survey::default();
        let mut nodes_done = BTreeSet::new();
        let mut retries = self.retries();
        while let Err(error) =
            self.ask_leaders(topic, &operation, &mut survey, &mut nodes_done).await
        {
            match self.failed(&mut retries, error) {
                Ok(again) => sleep_until(again).await,
                Err(error) => return Survey { failure: Some(error), ..survey },
            }
        }
        survey
    }

    /// Asks each node that has yet to answer, or that now leads a partition still unanswered. Nodes
    /// that lead nothing are asked too, since any of them may hold the catalog or group offsets.
    async fn ask_leaders(
        &self,
        topic: Option<&str>,
        operation: &Operation,
        survey: &mut Survey,
        nodes_done: &mut BTreeSet<i32>,
    ) -> Result<()> {
        let metadata = self.look_up(topic.as_ref().map(std::slice::from_ref), false).await?;
        let mut open = Vec::new();
        // No node answers for `__consumer_offsets`, which has no log to upload.
        for topic in metadata.topics.iter().filter(|topic| !topic.internal) {
            for partition in &topic.partitions {
                let name = Partition { topic: topic.name.clone(), partition: partition.index };
                if !survey.answered.contains(&name) {
                    nodes_done.retain(|&node| Some(node) != partition.leader);
                    open.push(name);
                }
            }
        }
        let nodes = metadata.brokers.into_keys().filter(|node| !nodes_done.contains(node));
        let answers = join_all(nodes.map(|node| async move {
            (node, async { ask(self.broker(node).await?, operation).await }.await)
        }));
        let mut result = Ok(());
        for (node, outcome) in answers.await {
            match outcome.and_then(|outcome| survey.add(node, outcome)) {
                Ok(()) => nodes_done.extend([node]),
                Err(error) => result = Err(error),
            }
        }
        result?;
        match open.iter().find(|name| !survey.answered.contains(name)) {
            Some(Partition { topic, partition }) => Err(Error::Refused {
                message: format!("no node leads partition {partition} of {topic:?}"),
                retry: true,
            }),
            None => Ok(()),
        }
    }
}

pub(crate) async fn ask(mut node: Connection, operation: &Operation) -> Result<Outcome> {
    use Operation::{PurgeRecords, PurgeTopic, RecoverRecords, TierFlush, TierGc, TierVerify};
    if matches!(
        operation,
        TierFlush { .. }
            | TierVerify { .. }
            | TierGc { .. }
            | RecoverRecords { .. }
            | PurgeRecords { .. }
            | PurgeTopic { .. }
            | Operation::RestartPartitions { .. }
    ) {
        node = node.with_timeout(BUCKET_WORK_TIMEOUT);
    }
    match node.operate(operation).await {
        // A Kafka broker hangs up on an API that it does not know. Unlike a node that has died, it
        // then takes a new connection and hangs up again.
        Err(Error::Disconnected { address, .. }) => {
            let again = node.open_again().await?;
            match again.operate(&Operation::ClusterStatus).await {
                Err(Error::Disconnected { .. }) if node.open_again().await.is_ok() => {
                    let api = "Esker's operations, so it is not an Esker node".to_owned();
                    Err(Error::Unsupported { address, api })
                }
                _ => Err(Error::Refused { message: format!("{address} hung up"), retry: true }),
            }
        }
        outcome => outcome,
    }
}

pub(crate) fn unexpected(outcome: &Outcome) -> Error {
    Error::Malformed(format!("the node answered another question: {outcome:?}"))
}
