//! Creates each source topic on the target, with the same partitions and settings.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use esker_client::{Client, Error, NewTopic, OffsetQuery, Offsets, Setting};
use esker_metadata::settings::{Alteration, Defaults, Overrides};
use kafka_protocol::ResponseError::{InvalidPartitions, TopicAlreadyExists};
use tokio::time::{Instant, sleep};

use super::clusters::{Mirror, TURN_INTERVAL};
use crate::output::remark;

pub const MIRRORED: &str = "mirror.enable";
const CATCHING_UP_MAX: Duration = Duration::from_secs(15);
/// These decide which records a topic has and takes, so the source's defaults are copied too.
const DECISIVE: [&str; 8] = [
    "cleanup.policy",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.type",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

/// The remarks that have been made, so that none is made twice.
pub type Reported = BTreeSet<String>;

pub fn report_once(reported: &mut Reported, line: String) {
    if !reported.contains(&line) {
        remark(&line);
        reported.insert(line);
    }
}

pub struct Topic {
    pub name: String,
    pub partitions: Vec<i32>,
    pub is_compacted: bool,
}

impl Topic {
    pub async fn offsets(&self, side: &Client, query: OffsetQuery) -> Result<Offsets> {
        Ok(side.offsets(&self.name, &self.partitions, query).await?)
    }
}

impl Mirror {
    /// The topics to copy. One that has been cut over is left out.
    pub(super) async fn match_topics(
        &self,
        chosen: &[String],
        reported: &mut Reported,
    ) -> Result<Vec<Topic>> {
        // A node that is catching up lists the topics as they were before the last change here.
        let was_behind = |error: &anyhow::Error| {
            let code = error.downcast_ref().and_then(Error::code);
            matches!(code, Some(TopicAlreadyExists | InvalidPartitions))
        };
        let deadline = Instant::now() + CATCHING_UP_MAX;
        loop {
            match self.match_listed(chosen, reported).await {
                Err(error) if was_behind(&error) && Instant::now() < deadline => {
                    sleep(TURN_INTERVAL).await
                }
                matched => return matched,
            }
        }
    }

    async fn match_listed(&self, chosen: &[String], reported: &mut Reported) -> Result<Vec<Topic>> {
        let (there, here) = (self.source.metadata(None).await?, self.target.metadata(None).await?);
        ensure!(there.brokers != here.brokers, "--from and --bootstrap are the same cluster");
        for name in chosen {
            ensure!(
                there.topics.iter().any(|it| it.name == *name),
                "the source has no topic {name:?}"
            );
        }
        let is_chosen = |name: &String| match chosen {
            [] => !name.starts_with("__"),
            _ => chosen.contains(name),
        };
        let twins: BTreeMap<_, _> = here.topics.iter().map(|it| (&it.name, it.indexes())).collect();
        let mut topics = Vec::new();
        for topic in there.topics.iter().filter(|it| is_chosen(&it.name)) {
            let matched = self.match_topic(topic, twins.get(&topic.name), reported).await;
            topics.extend(matched.with_context(|| format!("topic {}", topic.name))?);
        }
        let names: BTreeSet<_> = there.topics.iter().map(|it| &it.name).collect();
        for name in twins.into_keys().filter(|name| is_chosen(name) && !names.contains(name)) {
            let settings = self.target.settings(name).await.unwrap_or_default();
            if settings.get(MIRRORED).is_some_and(|it| it.value.as_deref() == Some("true")) {
                report_once(
                    reported,
                    format!("The source no longer has topic {name}: delete it here."),
                );
            }
        }
        Ok(topics)
    }

    pub(super) async fn has_lost_any(&self, topics: &[Topic]) -> bool {
        self.source.metadata(None).await.is_ok_and(|there| {
            let names: BTreeSet<_> = there.topics.iter().map(|it| &it.name).collect();
            topics.iter().any(|topic| !names.contains(&topic.name))
        })
    }

    async fn match_topic(
        &self,
        source: &esker_client::Topic,
        twin: Option<&Vec<i32>>,
        reported: &mut Reported,
    ) -> Result<Option<Topic>> {
        let (name, count) = (&source.name, source.partitions.len());
        let settings = match self.source.settings(name).await {
            // It has been deleted since it was listed.
            Err(Error::UnknownTopic(_)) => return Ok(None),
            settings => wanted(name, settings?, reported),
        };
        let is_compacted = settings.get("cleanup.policy").is_some_and(|it| it.contains("compact"));
        let topic = Topic { name: name.clone(), partitions: source.indexes(), is_compacted };
        let Some(twin) = twin else {
            let settings = settings.into_iter().collect();
            let new = NewTopic { partitions: Some(count as i32), replicas: None, settings };
            self.target.create_topic(name, &new).await?;
            return Ok(Some(topic));
        };

        let present = self.target.settings(name).await?;
        ensure!(present.contains_key(MIRRORED), "The target is not Esker: it has no {MIRRORED}.");
        let has = |key: &str, value: &str| {
            present.get(key).and_then(|it| it.value.as_deref()) == Some(value)
        };
        if has(MIRRORED, "false") && present[MIRRORED].overridden {
            let here = self.target.offsets(name, twin, OffsetQuery::End).await?;
            let there = topic.offsets(&self.source, OffsetQuery::End).await?;
            ensure!(
                there.iter().all(|(index, end)| end <= here.get(index).unwrap_or(&0)),
                "it is cut over, and the source has more since: leave it out with --topic"
            );
            report_once(reported, format!("Topic {name} is cut over already."));
            return Ok(None);
        }
        ensure!(
            twin.len() <= count,
            "it has more partitions here than at the source: leave it out with --topic"
        );
        if !has(MIRRORED, "true") {
            let ends = self.target.offsets(name, twin, OffsetQuery::End).await?;
            ensure!(
                ends.values().all(|end| *end == 0),
                "it has records here, and is not a mirror: check the direction of --from and --bootstrap, or leave it out with --topic"
            );
        }
        let changed = settings.into_iter().filter(|(key, value)| !has(key, value));
        let changes: Vec<_> = changed.map(|(key, value)| (key, Some(value))).collect();
        if !changes.is_empty() {
            self.target.alter_settings(name, &changes).await?;
        }
        if twin.len() < count {
            self.target.grow_topic(name, count as i32).await?;
        }
        Ok(Some(topic))
    }
}

/// Where records are kept is for each cluster to choose, and throttles name the source's brokers.
fn wanted(
    topic: &str,
    settings: BTreeMap<String, Setting>,
    reported: &mut Reported,
) -> BTreeMap<String, String> {
    let mut wanted = BTreeMap::new();
    for (key, Setting { value, overridden }) in settings {
        let is_about_tiers = key.starts_with("remote.") || key.starts_with("local.");
        let is_own = is_about_tiers || key.ends_with(".throttled.replicas");
        let is_wanted = !is_own && (overridden || DECISIVE.contains(&key.as_str()));
        let Some(value) = value.filter(|_| is_wanted) else { continue };
        let alteration = Alteration::set(&key, Some(&value));
        match Overrides::default().altered(&[alteration], Defaults::built_in(true)) {
            Ok(plain) => wanted.extend(plain.iter().map(|(key, value)| (key.into(), value.into()))),
            Err(refusal) => {
                report_once(reported, format!("Topic {topic}: skipped {key}={value}. {refusal}"))
            }
        }
    }
    wanted.insert(MIRRORED.to_owned(), "true".to_owned());
    wanted
}
