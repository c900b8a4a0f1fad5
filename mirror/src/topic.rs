//! A topic that is being copied, and which of its settings go with it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use esker_client::{Client, OffsetQuery, Offsets, Setting};
use futures::{StreamExt, TryStreamExt, stream};

pub const MIRRORED: &str = "mirror.enable";
const TOPICS_AT_ONCE_MAX: usize = 8;
/// These decide which records a topic has and takes, so the source's defaults are copied too.
pub const DECISIVE: [&str; 8] = [
    "cleanup.policy",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "message.timestamp.type",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
];

pub type Settings = BTreeMap<String, Setting>;

/// The ids of a topic's two copies. If either is deleted and made again, the pair is a new one.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct TopicIds {
    pub esker: u128,
    pub kafka: u128,
}

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub ids: TopicIds,
    pub partitions: Vec<i32>,
    pub is_compacted: bool,
    /// The target replaces the records' timestamps with its own time.
    pub is_restamped: bool,
    /// The largest batch that the target takes.
    pub batch_bytes_max: usize,
}

impl Topic {
    pub async fn offsets(&self, side: &Client, query: OffsetQuery) -> Result<Offsets> {
        Ok(side.offsets(&self.name, &self.partitions, query).await?)
    }
}

/// Works on several topics at once. The results are in no particular order.
pub async fn each<T>(topics: &[Topic], work: &impl AsyncFn(&Topic) -> Result<T>) -> Result<Vec<T>> {
    let work =
        async |topic: &Topic| work(topic).await.with_context(|| format!("topic {}", topic.name));
    stream::iter(topics).map(work).buffer_unordered(TOPICS_AT_ONCE_MAX).try_collect().await
}

pub fn value_of<'a>(settings: &'a Settings, name: &str) -> Option<&'a str> {
    settings.get(name)?.value.as_deref()
}

/// Whether the topic has this value as its own, so that no change of a default can alter it.
pub fn has_override(settings: &Settings, name: &str, value: &str) -> bool {
    settings.get(name).is_some_and(|it| it.overridden && it.value.as_deref() == Some(value))
}

pub fn is_compacted(settings: &Settings) -> bool {
    value_of(settings, "cleanup.policy").is_some_and(|policy| policy.contains("compact"))
}

/// Where records are kept is for each cluster to choose.
pub fn is_about_tiers(name: &str) -> bool {
    ["remote.", "local.", "fragment."].iter().any(|prefix| name.starts_with(prefix))
}

/// The settings that a topic's copy should have. Throttles are left out, as they name brokers.
pub fn portable(settings: &Settings) -> impl Iterator<Item = (&str, &str)> {
    settings.iter().filter_map(|(name, setting)| {
        let name = name.as_str();
        let is_own = is_about_tiers(name) || name.ends_with(".throttled.replicas");
        let is_wanted = setting.overridden || DECISIVE.contains(&name);
        let value = setting.value.as_deref()?;
        (is_wanted && !is_own && name != MIRRORED).then_some((name, value))
    })
}
