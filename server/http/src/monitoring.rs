//! The routes that say how the cluster and its readers are doing.

use std::sync::Arc;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::{Extension, Json};
use esker_api_types::health::Lag;
use esker_monitor::{Wanted, cluster_health, diagnose, reader_lag, reader_lags};
use esker_security::Authorizer;
use serde_json::{Value, json};

use crate::backend::Backend;
use crate::error::HttpError;

pub async fn cluster(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
) -> Json<Value> {
    let health = cluster_health(&backend.monitor, &authorizer).await;
    Json(json!({"findings": diagnose(&health), "cluster": health.cluster, "vitals": health.vitals}))
}

pub async fn lags(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
) -> Json<Value> {
    let (lags, is_complete) = reader_lags(&backend.monitor, &authorizer, Wanted::Histories).await;
    Json(json!({"lags": lags, "is_complete": is_complete}))
}

pub async fn lag(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
    Path(name): Path<String>,
) -> Result<Json<Lag>, HttpError> {
    let missing = || {
        HttpError::new(
            StatusCode::NOT_FOUND,
            "not_found",
            format!("No group or queue {name:.255} has a position."),
        )
    };
    reader_lag(&backend.monitor, &authorizer, &name).await?.map(Json).ok_or_else(missing)
}
