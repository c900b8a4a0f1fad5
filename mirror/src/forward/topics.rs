//! Creates each source topic on the target, with the same partitions and settings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use esker_client::{Error, NewTopic, OffsetQuery};
use esker_metadata::settings::{Alteration, Defaults, Overrides};
use kafka_protocol::ResponseError::{InvalidPartitions, TopicAlreadyExists};
use tokio::time::{Instant, sleep};

use super::mirror::Forward;
use crate::clusters::{Clusters, TURN_INTERVAL};
use crate::conflict::Conflict;
use crate::topic::{
    MIRRORED, Settings, Topic, TopicIds, has_override, is_compacted, portable, value_of,
};

const CATCHING_UP_MAX: Duration = Duration::from_secs(15);

impl Forward {
    /// The topics to copy. One that has been cut over is left out.
    pub async fn match_topics(&self) -> Result<Vec<Topic>> {
        // A node that is catching up lists the topics as they were before the last change here.
        let was_behind = |error: &anyhow::Error| {
            let code = error.downcast_ref().and_then(Error::code);
            matches!(code, Some(TopicAlreadyExists | InvalidPartitions))
        };
        let deadline = Instant::now() + CATCHING_UP_MAX;
        loop {
            match self.match_listed().await {
                Err(error) if was_behind(&error) && Instant::now() < deadline => {
                    sleep(TURN_INTERVAL).await
                }
                matched => return matched,
            }
        }
    }

    async fn match_listed(&self) -> Result<Vec<Topic>> {
        let Clusters { target, options, reporter, .. } = &self.clusters;
        let (there, here) = self.clusters.list_topics().await?;
        let twins: BTreeMap<_, _> = here.topics.iter().map(|it| (&it.name, it)).collect();
        let mut topics = Vec::new();
        for topic in there.topics.iter().filter(|it| options.chooses(&it.name)) {
            let matched = self.match_topic(topic, twins.get(&topic.name).copied()).await;
            topics.extend(matched.with_context(|| format!("topic {}", topic.name))?);
        }
        let names: BTreeSet<_> = there.topics.iter().map(|it| &it.name).collect();
        for name in twins.into_keys().filter(|it| options.chooses(it) && !names.contains(it)) {
            let settings = target.settings(name).await.unwrap_or_default();
            if value_of(&settings, MIRRORED) == Some("true") {
                reporter.notice(format!("The source no longer has topic {name}: delete it here."));
            }
        }
        Ok(topics)
    }

    async fn match_topic(
        &self,
        original: &esker_client::Topic,
        twin: Option<&esker_client::Topic>,
    ) -> Result<Option<Topic>> {
        let (name, target) = (&original.name, &self.clusters.target);
        let settings = match self.clusters.source.settings(name).await {
            // It has been deleted since it was listed.
            Err(Error::UnknownTopic(_)) => return Ok(None),
            settings => settings?,
        };
        let wanted = self.accepted_settings(name, &settings);
        let esker_id = match twin {
            Some(twin) => {
                let present = target.settings(name).await?;
                if has_override(&present, MIRRORED, "false") {
                    return self.check_cut_over(original, twin).await.map(|()| None);
                }
                self.update_twin(twin, original.partitions.len(), &present, wanted).await?;
                twin.id
            }
            None => {
                let partitions = Some(original.partitions.len() as i32);
                let new = NewTopic { partitions, replicas: None, settings: wanted };
                target.create_topic(name, &new).await?.id
            }
        };
        Ok(Some(Topic {
            name: name.clone(),
            ids: TopicIds { esker: esker_id, kafka: original.id },
            partitions: original.indexes(),
            is_compacted: is_compacted(&settings),
            is_restamped: false,
            batch_bytes_max: usize::MAX,
        }))
    }

    async fn check_cut_over(
        &self,
        original: &esker_client::Topic,
        twin: &esker_client::Topic,
    ) -> Result<()> {
        let (Clusters { source, target, reporter, .. }, name) = (&self.clusters, &original.name);
        let here = target.offsets(name, &twin.indexes(), OffsetQuery::End).await?;
        let there = source.offsets(name, &original.indexes(), OffsetQuery::End).await?;
        let ids = TopicIds { esker: twin.id, kafka: original.id };
        // Esker's own writes would hide the source's, so its end counts only without a journal.
        let has_more = || {
            there.iter().any(|(index, end)| {
                let accounted_end = self.journal.accounted_end(ids, *index);
                *end > accounted_end.or(here.get(index).copied()).unwrap_or(0)
            })
        };
        if has_more() {
            // The way back may have copied those records since this run read the journal.
            self.journal.catch_up().await?;
            ensure!(!has_more(), Conflict::SourceHasMore);
        }
        reporter.notice(format!("Topic {name} is cut over already."));
        Ok(())
    }

    async fn update_twin(
        &self,
        twin: &esker_client::Topic,
        partition_count: usize,
        present: &Settings,
        wanted: Vec<(String, String)>,
    ) -> Result<()> {
        let (name, target) = (&twin.name, &self.clusters.target);
        ensure!(twin.partitions.len() <= partition_count, Conflict::MorePartitions);
        if value_of(present, MIRRORED) != Some("true") {
            let ends = target.offsets(name, &twin.indexes(), OffsetQuery::End).await?;
            ensure!(ends.values().all(|end| *end == 0), Conflict::NotAMirror);
        }
        let changed = wanted.into_iter().filter(|(key, value)| !has_override(present, key, value));
        let changes: Vec<_> = changed.map(|(key, value)| (key, Some(value))).collect();
        if !changes.is_empty() {
            target.alter_settings(name, &changes).await?;
        }
        if twin.partitions.len() < partition_count {
            target.grow_topic(name, partition_count as i32).await?;
        }
        Ok(())
    }

    /// The settings that the copy gets, in Esker's spelling.
    fn accepted_settings(&self, topic: &str, settings: &Settings) -> Vec<(String, String)> {
        let mut accepted = vec![(MIRRORED.to_owned(), "true".to_owned())];
        let compacts_and_deletes = is_compacted(settings)
            && value_of(settings, "cleanup.policy").is_some_and(|it| it.contains("delete"));
        for (key, mut value) in portable(settings) {
            if key == "retention.bytes" && compacts_and_deletes && !value.starts_with('-') {
                self.clusters.reporter.notice(format!(
                    "Topic {topic}: skipped {key}={value}. The copy is larger until it has been \
                     compacted, and would lose keys. Set it some time after the cut-over."
                ));
                value = "-1";
            }
            let alteration = Alteration::set(key, Some(value));
            match Overrides::default().altered(&[alteration], Defaults::built_in(true)) {
                Ok(plain) => {
                    accepted.extend(plain.iter().map(|(key, value)| (key.into(), value.into())))
                }
                Err(error) => {
                    let sentence = format!("Topic {topic}: skipped {key}={value}. {error}");
                    self.clusters.reporter.notice(sentence);
                }
            }
        }
        accepted
    }
}
