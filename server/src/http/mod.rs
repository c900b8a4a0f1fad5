//! The HTTP listener: probes, metrics and the list of topics.

mod guard;
mod secure;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Json, Router, middleware};
use esker_host::network::tls::TlsListener;
use esker_segment::PartitionId;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::node::Node;
use crate::{Config, metrics};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The node, once it is ready.
type Shown = Arc<OnceLock<Arc<Node>>>;
type Refusal = (StatusCode, &'static str);

pub async fn serve(listener: TcpListener, config: Config, shown: Shown) {
    let routes = Router::new()
        .route("/health", get(async || "ok\n"))
        .route("/ready", get(ready))
        .route("/metrics", get(scrape))
        .route("/v1/topics", get(topics))
        .layer(middleware::from_fn_with_state(Arc::new(guard::Hosts::new(&config)), guard::check))
        .with_state(shown);
    let served = match config.tls {
        Some(tls) => axum::serve(secure::Secure(TlsListener::new(tls, listener)), routes).await,
        None => axum::serve(listener, routes).await,
    };
    if let Err(error) = served {
        tracing::error!(%error, "the HTTP listener has failed");
    }
}

fn node(shown: &Shown) -> Result<&Arc<Node>, Refusal> {
    shown.get().ok_or((StatusCode::SERVICE_UNAVAILABLE, "the node is starting\n"))
}

async fn ready(State(shown): State<Shown>) -> Result<&'static str, Refusal> {
    let mesh = &node(&shown)?.mesh;
    match mesh.is_leaving(mesh.me()) {
        true => Err((StatusCode::SERVICE_UNAVAILABLE, "the node is stopping\n")),
        false => Ok("ready\n"),
    }
}

async fn scrape(State(shown): State<Shown>) -> Result<impl IntoResponse, Refusal> {
    let page = metrics::render(node(&shown)?.clone());
    let page =
        page.map_err(|_| (StatusCode::INTERNAL_SERVER_ERROR, "a metric can't be written\n"))?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], page))
}

async fn topics(State(shown): State<Shown>) -> Result<Json<Vec<Value>>, Refusal> {
    let node = node(&shown)?;
    let catalog = node.catalog();
    let topics = catalog.topics.iter().map(|topic| {
        let partitions = (0..).zip(&topic.partitions).map(|(index, placement)| {
            let (leader, in_sync) = node.leader(PartitionId { topic: topic.id, index }).map(|it| (it.node, it.in_sync)).unzip();
            json!({"partition": index, "leader": leader, "replicas": placement.replicas, "in_sync": in_sync.unwrap_or_default()})
        });
        let settings: BTreeMap<_, _> = topic.overrides.iter().collect();
        json!({"name": topic.name, "id": topic.id, "settings": settings, "partitions": partitions.collect::<Vec<_>>()})
    });
    Ok(Json(topics.collect()))
}
