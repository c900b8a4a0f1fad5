//! Gives Kafka each of Esker's topics, with the same partitions and settings.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use esker_client::{Error, NewTopic, OffsetQuery};
use kafka_protocol::ResponseError::{InvalidConfig, InvalidRequest, PolicyViolation};

use super::mirror::Back;
use crate::clusters::Clusters;
use crate::conflict::Conflict;
use crate::journal::{Entry, Fact};
use crate::topic::{
    DECISIVE, MIRRORED, Settings, Topic, TopicIds, is_compacted, portable, value_of,
};

/// Kafka would refuse a backlog that is older than this, so it is copied after the records.
pub const RECORD_AGE_MAX: &str = "message.timestamp.before.max.ms";

impl Back {
    /// The topics to copy. One that is still mirrored, or has gone back already, is left out.
    pub async fn match_topics(&self) -> Result<Vec<Topic>> {
        let (esker, kafka) = self.clusters.list_topics().await?;
        let twins: BTreeMap<_, _> = kafka.topics.iter().map(|it| (&it.name, it)).collect();
        let mut topics = Vec::new();
        for topic in esker.topics.iter().filter(|it| self.clusters.options.chooses(&it.name)) {
            let matched = self.match_topic(topic, twins.get(&topic.name).copied()).await;
            topics.extend(matched.with_context(|| format!("topic {}", topic.name))?);
        }
        Ok(topics)
    }

    async fn match_topic(
        &self,
        original: &esker_client::Topic,
        twin: Option<&esker_client::Topic>,
    ) -> Result<Option<Topic>> {
        let (Clusters { source, target, reporter, .. }, name) = (&self.clusters, &original.name);
        let mut settings = match source.settings(name).await {
            // It has been deleted since it was listed.
            Err(Error::UnknownTopic(_)) => return Ok(None),
            settings => settings?,
        };
        if value_of(&settings, MIRRORED) == Some("true") {
            reporter.notice(format!("Topic {name} was never cut over, so it has nothing new."));
            return Ok(None);
        }
        settings.remove(RECORD_AGE_MAX);
        let count = original.partitions.len();
        let twin = match twin {
            Some(twin) => twin.clone(),
            None => self.create_twin(original, &settings).await?,
        };
        if self.has_returned(original, &twin).await? {
            reporter.notice(format!("Topic {name} has gone back already."));
            return Ok(None);
        }
        ensure!(twin.partitions.len() <= count, Conflict::MorePartitions);
        let ids = TopicIds { esker: original.id, kafka: twin.id };
        let mut present = target.settings(name).await?;
        // A topic that others write to must be refused before anything about it is changed.
        self.positions(&describe(&twin, ids, &settings, &present)).await?;
        if self.configured.borrow_mut().insert(ids) {
            self.copy_settings(name, &settings, &mut present).await?;
        }
        if twin.partitions.len() < count {
            target.grow_topic(name, count as i32).await?;
        }
        let topic = describe(original, ids, &settings, &present);
        if topic.is_restamped {
            reporter.notice(format!(
                "Topic {name} has LogAppendTime, so Kafka gives it new timestamps."
            ));
        }
        Ok(Some(topic))
    }

    pub async fn copy_record_age_max(&self, topic: &Topic) -> Result<()> {
        let mut wanted = self.clusters.source.settings(&topic.name).await?;
        wanted.retain(|key, _| key == RECORD_AGE_MAX);
        let mut present = self.clusters.target.settings(&topic.name).await?;
        self.copy_settings(&topic.name, &wanted, &mut present).await
    }

    async fn create_twin(
        &self,
        original: &esker_client::Topic,
        settings: &Settings,
    ) -> Result<esker_client::Topic> {
        let new = new_topic(original.partitions.len(), settings);
        let twin = self.clusters.target.create_topic(&original.name, &new).await?;
        // Without ids, a deleted topic's history would pass for this one's. Only the creation proves
        // the deletion, because a listing may be stale, or leave out what this user may not see.
        if twin.id == 0 {
            let ids = TopicIds { esker: original.id, kafka: twin.id };
            let topic = describe(original, ids, settings, settings);
            let entries =
                topic.partitions.iter().map(|it| Entry::new(&topic, *it, Fact::Recreated));
            self.journal.append(entries.collect()).await?;
            topic.partitions.iter().for_each(|it| self.forget_position(&topic, *it));
            self.configured.borrow_mut().remove(&ids);
        }
        Ok(twin)
    }

    /// Whether Esker has taken no record since a cut-over back to Kafka.
    async fn has_returned(
        &self,
        original: &esker_client::Topic,
        twin: &esker_client::Topic,
    ) -> Result<bool> {
        let ids = TopicIds { esker: original.id, kafka: twin.id };
        let returned_at = |partition| self.journal.history(ids, partition).returned_at;
        if returned_at(0).is_none() {
            return Ok(false);
        }
        let (esker, partitions) = (&self.clusters.source, original.indexes());
        let ends = esker.offsets(&original.name, &partitions, OffsetQuery::End).await?;
        Ok(ends.into_iter().all(|(partition, end)| returned_at(partition) == Some(end)))
    }

    /// Updates `present` too, because a broker may not describe a change at once.
    async fn copy_settings(
        &self,
        topic: &str,
        wanted: &Settings,
        present: &mut Settings,
    ) -> Result<()> {
        for (key, value) in portable(wanted) {
            if value_of(present, key) == Some(value) {
                continue;
            }
            let change = [(key.to_owned(), Some(value.to_owned()))];
            match self.clusters.target.alter_settings(topic, &change).await {
                Err(
                    error @ Error::Kafka {
                        code: InvalidConfig | InvalidRequest | PolicyViolation,
                        ..
                    },
                ) => {
                    let sentence = format!("Topic {topic}: skipped {key}={value}. {error}.");
                    self.clusters.reporter.notice(sentence);
                }
                altered => {
                    altered?;
                    let sentence = format!("Topic {topic}: set {key}={value} in Kafka.");
                    self.clusters.reporter.notice(sentence);
                    present.insert(key.to_owned(), wanted[key].clone());
                }
            }
        }
        Ok(())
    }
}

/// The other settings follow one by one, so that Kafka can refuse some of them.
fn new_topic(partition_count: usize, settings: &Settings) -> NewTopic {
    let decisive = portable(settings).filter(|(key, _)| DECISIVE.contains(key));
    let settings = decisive.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    NewTopic { partitions: Some(partition_count as i32), replicas: None, settings }
}

fn describe(
    topic: &esker_client::Topic,
    ids: TopicIds,
    esker: &Settings,
    kafka: &Settings,
) -> Topic {
    let limits = ["max.message.bytes", "segment.bytes"].into_iter();
    let limit = limits.filter_map(|key| value_of(kafka, key)?.parse().ok()).min();
    Topic {
        name: topic.name.clone(),
        ids,
        partitions: topic.indexes(),
        is_compacted: is_compacted(esker) || is_compacted(kafka),
        is_restamped: value_of(kafka, "message.timestamp.type") == Some("LogAppendTime"),
        batch_bytes_max: limit.unwrap_or(usize::MAX),
    }
}
