//! Every route stands in one table, with the permission that it needs.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router, middleware};
use esker_access::Operation::{AlterConfigs, Describe, Read, Write};
use esker_access::ResourceType::{Cluster, Group, Topic};
use esker_monitor::render_metrics;
use tokio::net::TcpListener;

use crate::backend::{Backend, HttpConfig, ReadyBackend, ready_backend};
use crate::error::{HttpError, unavailable};
use crate::permit::{self, Need};
use crate::{console, guard, listener, monitoring, queues, records, topics};

const OPEN_API: &str = include_str!("openapi.json");
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

fn routes() -> Vec<(&'static str, Need, MethodRouter<ReadyBackend>)> {
    let mut routes = vec![
        ("/health", Need::Nothing, get(async || "ok\n")),
        ("/ready", Need::Nothing, get(readiness)),
        ("/metrics", Need::Right(Describe, Cluster), get(scrape)),
        (
            "/v1/openapi.json",
            Need::Nothing,
            get(async || ([(CONTENT_TYPE, "application/json")], OPEN_API)),
        ),
        ("/", Need::Nothing, get(console::file)),
        ("/console/{file}", Need::Nothing, get(console::file)),
        ("/v1/cluster", Need::Right(Describe, Cluster), get(monitoring::cluster)),
        ("/v1/lags", Need::Login, get(monitoring::lags)),
        ("/v1/lags/{group}", Need::Right(Describe, Group), get(monitoring::lag)),
        ("/v1/topics", Need::Login, get(topics::list)),
        ("/v1/topics/{topic}", Need::Right(Describe, Topic), get(topics::describe)),
        ("/v1/topics/{topic}/retention", Need::Right(AlterConfigs, Topic), post(topics::retain)),
        ("/v1/topics/{topic}/records", Need::Right(Write, Topic), post(records::publish)),
        (
            "/v1/topics/{topic}/partitions/{partition}/records",
            Need::Right(Read, Topic),
            get(records::read),
        ),
    ];
    routes.extend(queues::routes());
    routes
}

/// Serves HTTP for as long as the process lives.
pub fn listen(listener: TcpListener, config: HttpConfig, ready: ReadyBackend) {
    let router = routes().into_iter().fold(Router::new(), |router, (path, need, handler)| {
        let check = middleware::from_fn_with_state((ready.clone(), path, need), permit::check);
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

#[test]
fn the_description_has_every_route_and_its_permission() {
    let described: serde_json::Value = serde_json::from_str(OPEN_API).unwrap();
    let paths = described["paths"].as_object().unwrap().iter();
    let described = paths.flat_map(|(path, methods)| {
        let methods = methods.as_object().unwrap().values();
        methods.map(move |it| (path.as_str(), it["x-permission"].as_str().unwrap().to_owned()))
    });
    let served = routes().into_iter().map(|(path, need, _)| match need {
        Need::Nothing => (path, "nothing".to_owned()),
        Need::Login => (path, "login".to_owned()),
        Need::Right(operation, kind) => (path, format!("{operation}-{kind}")),
    });
    let (mut described, mut served): (Vec<_>, Vec<_>) = (described.collect(), served.collect());
    described.sort();
    served.sort();
    assert_eq!(described, served);
}
