//! Topics: where their records are, and how long they stay.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::Path;
use axum::{Extension, Json};
use bytes::Bytes;
use esker_access::Operation::DescribeConfigs;
use esker_access::ResourceType;
use esker_cluster::ApiError;
use esker_metadata::catalog::{Command, Topic};
use esker_metadata::settings::Alteration;
use esker_monitor::{Wanted, preview_retention, reader_lags};
use esker_security::Authorizer;
use esker_types::PartitionId;
use kafka_protocol::ResponseError;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::backend::Backend;
use crate::body::parse_json;
use crate::error::HttpError;

fn find(authorizer: &Authorizer, name: &str) -> Result<Arc<Topic>, ApiError> {
    let id = authorizer.partition(name, 0)?.topic;
    Ok(authorizer
        .security
        .cluster
        .catalog()
        .topics
        .by_id(id)
        .ok_or(ResponseError::UnknownTopicOrPartition)?
        .clone())
}

/// `more` gives further fields of a partition.
fn shown(authorizer: &Authorizer, topic: &Topic, more: impl Fn(PartitionId) -> Value) -> Value {
    let partitions = topic.partition_ids().zip(&topic.partitions).map(|(id, placement)| {
        let ((leader, in_sync), mut row) = (
            authorizer.security.cluster.leader(id).map(|it| (it.node, it.in_sync)).unzip(),
            more(id),
        );
        (row["partition"], row["replicas"]) = (json!(id.index), json!(placement.replicas));
        (row["leader"], row["in_sync"]) = (json!(leader), json!(in_sync.unwrap_or_default()));
        row
    });
    let shows_settings = authorizer.allows(DescribeConfigs, ResourceType::Topic, &topic.name);
    let settings: BTreeMap<_, _> = topic.overrides.iter().filter(|_| shows_settings).collect();
    json!({"name": topic.name, "id": topic.id, "settings": settings, "partitions": partitions.collect::<Vec<_>>()})
}

pub async fn list(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
) -> Json<Vec<Value>> {
    let catalog = backend.cluster.catalog();
    let topics = Vec::from_iter(
        catalog.topics.listed().filter(|it| authorizer.shows(ResourceType::Topic, &it.name)),
    );
    let extents = backend
        .partitions
        .extents(Vec::from_iter(topics.iter().flat_map(|topic| topic.partition_ids())))
        .await;
    let bounds = |id| json!({"log_start": extents.get(&id).map(|it| it.start), "high_watermark": extents.get(&id).map(|it| it.end)});
    Json(topics.into_iter().map(|topic| shown(&authorizer, topic, bounds)).collect())
}

pub async fn describe(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
    Path(name): Path<String>,
) -> Result<Json<Value>, HttpError> {
    let topic = find(&authorizer, &name)?;
    let (rows, (readers, _)) = tokio::join!(
        backend.partitions.tier_rows(topic.partition_ids().collect()),
        reader_lags(&backend.monitor, &authorizer, Wanted::OfTopic(name.clone()))
    );
    let mut answer = shown(&authorizer, &topic, |id| json!(rows.get(&id)));
    answer["readers"] = json!(readers);
    if authorizer.allows(DescribeConfigs, ResourceType::Topic, &name) {
        let settings = backend.cluster.catalog().settings(&topic);
        answer["retention"] =
            json!({"ms": settings.retention_ms, "bytes": settings.retention_bytes});
    }
    Ok(Json(answer))
}

/// A limit of -1 means no limit. A limit that is left out stays unchanged.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Retention {
    ms: Option<i64>,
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
) -> Result<Json<Value>, HttpError> {
    let (Retention { ms, bytes, dry_run }, topic) = (parse_json(&body)?, find(&authorizer, &name)?);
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
    Ok(Json(json!(preview)))
}
