//! The routes that say how the cluster and its readers are doing.

use std::sync::Arc;

use axum::extract::Path;
use axum::http::StatusCode;
use axum::{Extension, Json};
use esker_api_types::health::{Lag, Vitals};
use esker_api_types::operator::ClusterStatus;
use esker_monitor::{Wanted, cluster_health, diagnose, reader_lag, reader_lags};
use esker_security::Authorizer;
use esker_tiering::Finding;
use serde::Serialize;

use crate::backend::Backend;
use crate::error::HttpError;

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ClusterReport {
    /// What `esker doctor` finds. Causes come before the faults that follow from them.
    findings: Vec<Finding>,
    cluster: ClusterStatus,
    /// The measurements of each node that answered.
    vitals: Vec<Vitals>,
}

pub async fn cluster(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
) -> Json<ClusterReport> {
    let health = cluster_health(&backend.monitor, &authorizer).await;
    Json(ClusterReport {
        findings: diagnose(&health),
        cluster: health.cluster,
        vitals: health.vitals,
    })
}

#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Lags {
    lags: Vec<Lag>,
    is_complete: bool,
}

pub async fn lags(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
) -> Json<Lags> {
    let (lags, is_complete) = reader_lags(&backend.monitor, &authorizer, Wanted::Histories).await;
    Json(Lags { lags, is_complete })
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
