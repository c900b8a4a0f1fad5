//! Every route stands in one table, with the permission that it needs and its description.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Router, middleware};
use esker_access::Operation::{AlterConfigs, Describe, Read, Write};
use esker_access::ResourceType::{Cluster, Group, Topic};
use esker_api_types::health::Lag;
use esker_api_types::json_line::LineIn;
use esker_api_types::operator::RetentionPreview;
use esker_monitor::render_metrics;
use tokio::net::TcpListener;

use crate::backend::{Backend, HttpConfig, ReadyBackend, ready_backend};
use crate::error::{HttpError, unavailable};
use crate::permit::{self, Need};
use crate::route::Route;
use crate::{console, guard, listener, monitoring, queues, records, topics};

/// Generated from [`routes`] by the test in `openapi.rs`.
pub const OPEN_API: &str = include_str!("openapi.json");
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes() -> Vec<Route> {
    let mut routes = vec![
        Route::get("/health", Need::Nothing, async || "ok\n").summary("Whether the process runs"),
        Route::get("/ready", Need::Nothing, readiness).summary("Whether the node serves clients"),
        Route::get("/metrics", Need::Right(Describe, Cluster), scrape)
            .summary("Prometheus metrics"),
        Route::get("/v1/openapi.json", Need::Nothing, open_api).summary("This description"),
        Route::get("/", Need::Nothing, console::file).summary("The web console"),
        Route::get("/console/{file}", Need::Nothing, console::file).summary("One of its files"),
        Route::get("/v1/cluster", Need::Right(Describe, Cluster), monitoring::cluster)
            .listing()
            .summary(
                "The nodes, their figures of the last few minutes, and what `esker doctor` finds",
            )
            .response::<monitoring::ClusterReport>(),
        Route::get("/v1/lags", Need::Login, monitoring::lags)
            .listing()
            .summary(
                "The groups and queues that the caller may describe, as last measured, without \
                 partitions",
            )
            .response::<monitoring::Lags>(),
        Route::get("/v1/lags/{group}", Need::Right(Describe, Group), monitoring::lag)
            .listing()
            .summary("One group or queue, measured afresh")
            .response::<Lag>(),
        Route::get("/v1/topics", Need::Login, topics::list)
            .listing()
            .summary("The topics that the caller may describe")
            .response::<Vec<topics::TopicView<topics::Bounds>>>(),
        Route::get("/v1/topics/{topic}", Need::Right(Describe, Topic), topics::describe)
            .listing()
            .summary("Where a topic's records are, and who reads it")
            .response::<topics::TopicDetails>(),
        Route::post(
            "/v1/topics/{topic}/retention",
            Need::Right(AlterConfigs, Topic),
            topics::retain,
        )
        .summary("Set retention, and say what is then due to go")
        .body::<topics::Retention>()
        .response::<RetentionPreview>(),
        Route::post("/v1/topics/{topic}/records", Need::Right(Write, Topic), records::publish)
            .summary("Publish records")
            .body::<LineIn>()
            .body::<records::NewRecords>()
            .body::<records::WrappedRecords>()
            .response::<records::Published>(),
        Route::get(
            "/v1/topics/{topic}/partitions/{partition}/records",
            Need::Right(Read, Topic),
            records::read,
        )
        .summary("Read committed records")
        .query::<records::Range>()
        .response::<records::RecordPage>(),
    ];
    routes.extend(queues::routes());
    routes
}

/// Serves HTTP for as long as the process lives.
pub fn listen(listener: TcpListener, config: HttpConfig, ready: ReadyBackend) {
    let router = routes().into_iter().fold(Router::new(), |router, route| {
        let Route { path, need, is_listing, handler, .. } = route;
        let check =
            middleware::from_fn_with_state((ready.clone(), path, need, is_listing), permit::check);
        router.route(path, handler.route_layer(check))
    });
    let hosts =
        middleware::from_fn_with_state(Arc::new(guard::Hosts::new(&config.hosts)), guard::check);
    let router = router
        .fallback(async || {
            HttpError::new(StatusCode::NOT_FOUND, "not_found", "/v1/openapi.json lists the routes.")
        })
        .method_not_allowed_fallback(async || {
            HttpError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "invalid_request",
                "The route takes another method.",
            )
        });
    let router = router.layer(hosts).with_state(ready);
    tokio::spawn(listener::serve(listener, config.tls, config.connections_max, router));
}

async fn open_api() -> impl IntoResponse {
    ([(CONTENT_TYPE, "application/json")], OPEN_API)
}

async fn readiness(State(ready): State<ReadyBackend>) -> Result<&'static str, HttpError> {
    let transport = &ready_backend(&ready)?.cluster.transport;
    match transport.is_leaving(transport.me()) {
        true => Err(unavailable("The node is stopping.")),
        false => Ok("ready\n"),
    }
}

async fn scrape(
    Extension(backend): Extension<Arc<Backend>>,
) -> Result<impl IntoResponse, HttpError> {
    // With thousands of partitions, rendering the page would hold up the clients.
    let page = backend
        .cluster
        .host
        .background
        .clone()
        .spawn(async move { render_metrics(backend.monitor.clone()) })
        .await;
    let page =
        page.ok().and_then(Result::ok).ok_or_else(|| unavailable("A metric can't be written."))?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], page))
}
