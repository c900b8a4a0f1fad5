//! Runs an operation on the partitions that this node leads.

use std::sync::Arc;

use esker_api_types::operator;
use esker_archive::Archive;
use esker_metadata::catalog::Topic;
use esker_metadata::topic_name::CANARY;
use esker_partition::Partition;
use esker_tiering::Uploader;
use esker_types::NodeOption::ObjectStore;
use esker_types::TopicId;
use futures::{StreamExt, TryStreamExt, stream};

use crate::admin::Admin;
use crate::error::OperationError;

pub const PARTITIONS_IN_FLIGHT_MAX: usize = 64;

#[derive(Clone)]
pub struct Led {
    pub topic: Arc<Topic>,
    pub partition: Arc<Partition>,
}

impl Led {
    pub fn name(&self) -> operator::Partition {
        operator::Partition { topic: self.topic.name.clone(), partition: self.partition.id.index }
    }

    /// `None` if the topic has never been tiered.
    pub fn uploader(&self) -> Result<Option<Uploader>, OperationError> {
        match self.partition.state.uploader() {
            None if self.topic.tiered_ever => Err(OperationError::retriable(format!(
                "partition {} of {:?} is not uploading: is the store reachable?",
                self.partition.id.index, self.topic.name
            ))),
            uploader => Ok(uploader),
        }
    }
}

/// Runs `work` on each partition that this node leads, of one topic or of all.
pub async fn each<T, F: Future<Output = Result<T, OperationError>>>(
    admin: &Admin,
    topic: Option<&str>,
    at_once: usize,
    work: impl FnMut(Led) -> F,
) -> Result<Vec<T>, OperationError> {
    let catalog = admin.cluster.catalog();
    let is_wanted = |it: &&Arc<Topic>| topic.map_or(it.name != CANARY, |name| it.name == name);
    each_of(admin, |id| catalog.topics.by_id(id).filter(is_wanted).cloned(), at_once, work).await
}

/// Runs `work` on each partition that this node leads, of the topics that `find` returns.
pub async fn each_of<T, F: Future<Output = Result<T, OperationError>>>(
    admin: &Admin,
    find: impl Fn(TopicId) -> Option<Arc<Topic>>,
    at_once: usize,
    work: impl FnMut(Led) -> F,
) -> Result<Vec<T>, OperationError> {
    let led = admin.partitions.all().into_iter().filter_map(|partition| {
        let topic = find(partition.id.topic)?;
        let leads = match partition.replica() {
            Some(replica) => replica.leading().is_some(),
            None => partition.check_leader(-1).is_ok(),
        };
        leads.then(|| Led { topic, partition })
    });
    let led: Vec<Led> = led.collect();
    if let Some(waiting) = led.iter().find(|led| !led.partition.check.allows_serving()) {
        return Err(OperationError::retriable(format!(
            "partition {} of {:?} waits for the store, to see whether the disk of node {} was \
             rolled back",
            waiting.partition.id.index,
            waiting.topic.name,
            admin.cluster.id()
        )));
    }
    let working: Vec<F> = led.into_iter().map(work).collect();
    stream::iter(working).buffered(at_once).try_collect().await
}

pub fn archive(admin: &Admin) -> Result<&Archive, OperationError> {
    admin.archive.as_deref().ok_or_else(|| {
        OperationError::permanent(format!(
            "this cluster has no object store: start it with {ObjectStore}"
        ))
    })
}

pub async fn confirm(partition: &Partition) -> Result<(), OperationError> {
    partition.confirm().await.map_err(OperationError::retriable)
}
