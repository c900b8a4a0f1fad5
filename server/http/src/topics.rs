//! Topics: where their records are, and how long they stay.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::Path;
use axum::{Extension, Json};
use bytes::Bytes;
use esker_access::Operation::DescribeConfigs;
use esker_access::ResourceType;
use esker_api_types::health::Lag;
use esker_api_types::operator::{RetentionPreview, TierRow};
use esker_cluster::ApiError;
use esker_metadata::catalog::{Command, Topic};
use esker_metadata::settings::Alteration;
use esker_monitor::{Wanted, preview_retention, reader_lags};
use esker_security::Authorizer;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::backend::Backend;
use crate::body::parse_json;
use crate::error::HttpError;

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Topic"))]
pub struct TopicView<Offsets> {
    name: String,
    id: String,
    /// The settings that the topic overrides, if the caller may describe its settings.
    settings: BTreeMap<String, String>,
    partitions: Vec<PartitionView<Offsets>>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
struct PartitionView<Offsets> {
    #[serde(flatten)]
    offsets: Offsets,
    leader: Option<i32>,
    replicas: Vec<i32>,
    in_sync: Vec<i32>,
}

/// The offsets are null if the partition's leader does not answer.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Bounds {
    partition: i32,
    log_start: Option<i64>,
    high_watermark: Option<i64>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(untagged)]
enum Tiers {
    Known(TierRow),
    /// The partition's leader does not answer.
    Unknown {
        partition: i32,
    },
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct TopicDetails {
    #[serde(flatten)]
    topic: TopicView<Tiers>,
    readers: Vec<Lag>,
    /// Left out unless the caller may describe the topic's settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, schemars(with = "RetentionLimits"))]
    retention: Option<RetentionLimits>,
}

/// Null means no limit.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
struct RetentionLimits {
    ms: Option<u64>,
    bytes: Option<u64>,
}

fn find(backend: &Backend, authorizer: &Authorizer, name: &str) -> Result<Arc<Topic>, ApiError> {
    let id = authorizer.partition(name, 0)?.topic;
    let catalog = backend.cluster.catalog();
    Ok(catalog.topics.by_id(id).ok_or(ResponseError::UnknownTopicOrPartition)?.clone())
}

fn shown<Offsets>(
    backend: &Backend,
    authorizer: &Authorizer,
    topic: &Topic,
    offsets: impl Fn(PartitionId) -> Offsets,
) -> TopicView<Offsets> {
    let partitions = topic.partition_ids().zip(&topic.partitions).map(|(id, placement)| {
        let leader = backend.cluster.leader(id);
        let in_sync = leader.iter().flat_map(|it| &it.in_sync);
        let in_sync = in_sync.filter(|node| Some(**node) != placement.third_voter);
        PartitionView {
            offsets: offsets(id),
            leader: leader.as_ref().map(|it| it.node.0),
            replicas: placement.replicas.iter().map(|node| node.0).collect(),
            in_sync: in_sync.map(|node| node.0).collect(),
        }
    });
    let shows_settings = authorizer.allows(DescribeConfigs, ResourceType::Topic, &topic.name);
    let settings = topic.overrides.iter().filter(|_| shows_settings);
    TopicView {
        name: topic.name.clone(),
        id: topic.id.to_string(),
        settings: settings.map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
        partitions: partitions.collect(),
    }
}

pub async fn list(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
) -> Json<Vec<TopicView<Bounds>>> {
    let catalog = backend.cluster.catalog();
    let topics = Vec::from_iter(
        catalog.topics.listed().filter(|it| authorizer.shows(ResourceType::Topic, &it.name)),
    );
    let extents = backend
        .partitions
        .extents(Vec::from_iter(topics.iter().flat_map(|topic| topic.partition_ids())))
        .await;
    let bounds = |id: PartitionId| Bounds {
        partition: id.index,
        log_start: extents.get(&id).map(|it| it.start),
        high_watermark: extents.get(&id).map(|it| it.end),
    };
    Json(topics.into_iter().map(|topic| shown(&backend, &authorizer, topic, bounds)).collect())
}

pub async fn describe(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
    Path(name): Path<String>,
) -> Result<Json<TopicDetails>, HttpError> {
    let topic = find(&backend, &authorizer, &name)?;
    let (rows, (readers, _)) = tokio::join!(
        backend.partitions.tier_rows(topic.partition_ids().collect()),
        reader_lags(&backend.monitor, &authorizer, Wanted::OfTopic(name.clone()))
    );
    let tiers = |id: PartitionId| match rows.get(&id) {
        Some(row) => Tiers::Known(row.clone()),
        None => Tiers::Unknown { partition: id.index },
    };
    let retention = authorizer.allows(DescribeConfigs, ResourceType::Topic, &name).then(|| {
        let settings = backend.cluster.catalog().settings(&topic);
        RetentionLimits { ms: settings.retention_ms, bytes: settings.retention_bytes }
    });
    Ok(Json(TopicDetails {
        topic: shown(&backend, &authorizer, &topic, tiers),
        readers,
        retention,
    }))
}

/// A limit that is left out stays unchanged.
#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Retention {
    /// -1 is for ever.
    ms: Option<i64>,
    /// For each partition. -1 is no limit.
    bytes: Option<i64>,
    #[serde(default)]
    dry_run: bool,
}

/// Changes a topic's retention, and responds with what is then due for deletion.
pub async fn retain(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
    Path(name): Path<String>,
    Extension(body): Extension<Bytes>,
) -> Result<Json<RetentionPreview>, HttpError> {
    let (Retention { ms, bytes, dry_run }, topic) =
        (parse_json(&body)?, find(&backend, &authorizer, &name)?);
    let limits = [("retention.ms", ms), ("retention.bytes", bytes)].into_iter();
    let alterations: Vec<_> = limits
        .filter_map(|(key, limit)| Some(Alteration::set(key, Some(&limit?.to_string()))))
        .collect();
    let preview = preview_retention(&backend.monitor, &authorizer, &topic, &alterations).await?;
    backend
        .security
        .change_catalog(
            &authorizer.principal,
            Command::AlterSettings { topic: topic.id, replace: false, alterations },
            dry_run,
        )
        .await?;
    Ok(Json(preview))
}
