//! The routes of queues. Each carries one [`QueueCommand`], whose fields are its body or its query.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query};
use axum::http::{HeaderMap, Method};
use axum::{Extension, Json};
use bytes::Bytes;
use esker_access::ResourceType::Group;
use esker_api_types::operator::OPERATION_BYTES_MAX;
use esker_api_types::queue::{QueueCommand, QueueCommandResponse, Status};
use esker_coordination::queues::commands::{self, carry_out, permission};
use esker_security::Authorizer;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::backend::Backend;
use crate::body::parse_json;
use crate::error::HttpError;
use crate::permit::Need;
use crate::route::Route;

pub const KEY_BYTES_MAX: usize = 255;

pub fn routes() -> Vec<Route> {
    vec![
        Route::get("/v1/queues", Need::Login, list)
            .listing()
            .summary("The queues that the caller may describe")
            .response::<Vec<Status>>(),
        command(Method::GET, "/v1/queues/{queue}", "describe")
            .summary("A queue's backlog")
            .response::<Status>(),
        command(Method::DELETE, "/v1/queues/{queue}", "delete")
            .summary("Delete a queue, and leave its topics")
            .idempotency_key()
            .response_variant::<QueueCommandResponse>("Done"),
        Route::get("/v1/queues/{queue}/records", Need::Right(permission("peek"), Group), peek)
            .summary("Show unfinished records, and lease none")
            .query::<Look>()
            .response_variant::<QueueCommandResponse>("Deliveries"),
        posted("/v1/queues/{queue}/pull", "Deliveries").summary("Lease records").idempotency_key(),
        posted("/v1/queues/{queue}/ack", "Settled").summary("Accept records"),
        posted("/v1/queues/{queue}/nack", "Settled").summary("Fail a try"),
        posted("/v1/queues/{queue}/extend", "Settled").summary("Make leases last from now"),
        posted("/v1/queues/{queue}/release", "Settled").summary("Give records back untried"),
        posted("/v1/queues/{queue}/pause", "Done").summary("Stop delivering").idempotency_key(),
        posted("/v1/queues/{queue}/resume", "Done").summary("Deliver again").idempotency_key(),
        posted("/v1/queues/{queue}/drop", "Done").summary("Give up one record").idempotency_key(),
        posted("/v1/queues/{queue}/purge", "Done")
            .summary("Give up all unfinished records")
            .idempotency_key(),
        posted("/v1/queues/{queue}/seek", "Done")
            .summary("Start again from another record")
            .idempotency_key(),
        posted("/v1/queues/{queue}/redrive", "Redriven")
            .summary("Send back the oldest dead letters of one partition; repeat until `read` is 0")
            .idempotency_key(),
    ]
}

/// A route whose path ends in the name of its command. `response` is the title of a variant of
/// [`QueueCommandResponse`].
fn posted(path: &'static str, response: &'static str) -> Route {
    let (_, name) = path.rsplit_once('/').expect("a path has a slash");
    command(Method::POST, path, name)
        .body_variant::<QueueCommand>(name)
        .response_variant::<QueueCommandResponse>(response)
}

fn command(method: Method, path: &'static str, name: &'static str) -> Route {
    let handler = async move |Extension(backend): Extension<Arc<Backend>>,
                              Extension(authorizer): Extension<Authorizer>,
                              Path(queue): Path<String>,
                              headers: HeaderMap,
                              Extension(body): Extension<Bytes>| {
        let command = parse_command(name, &body)?;
        let key = idempotency_key(&headers)?;
        let response = carry_out(&backend.coordinators, &authorizer, &queue, command, key).await?;
        Ok::<_, HttpError>(Json(response))
    };
    Route::new(method, path, Need::Right(permission(name), Group), handler)
}

fn parse_command(name: &str, body: &[u8]) -> Result<QueueCommand, HttpError> {
    if body.len() > OPERATION_BYTES_MAX {
        return Err(HttpError::invalid(format!(
            "A command has at most {OPERATION_BYTES_MAX} bytes."
        )));
    }
    let mut fields: Map<_, _> =
        if body.trim_ascii().is_empty() { Map::new() } else { parse_json(body)? };
    fields.insert("order".to_owned(), name.into());
    QueueCommand::deserialize(Value::Object(fields)).map_err(HttpError::invalid)
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<&str>, HttpError> {
    let Some(value) = headers.get("idempotency-key") else { return Ok(None) };
    match value.to_str() {
        Ok(key) if (1..=KEY_BYTES_MAX).contains(&key.len()) => Ok(Some(key)),
        _ => Err(HttpError::invalid(format!(
            "An Idempotency-Key has from 1 to {KEY_BYTES_MAX} ASCII characters."
        ))),
    }
}

async fn list(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
) -> Result<Json<Vec<Status>>, HttpError> {
    Ok(Json(commands::list(&backend.coordinators, &authorizer).await?))
}

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct Look {
    #[cfg_attr(test, schemars(range(min = 1, max = esker_api_types::queue::RECORDS_MAX)))]
    #[cfg_attr(test, schemars(extend("default" = 10)))]
    limit: Option<u32>,
    /// Shows the dead letters instead.
    #[serde(default)]
    dead: bool,
}

async fn peek(
    Extension(backend): Extension<Arc<Backend>>,
    Extension(authorizer): Extension<Authorizer>,
    Path(queue): Path<String>,
    look: Result<Query<Look>, QueryRejection>,
) -> Result<Json<QueueCommandResponse>, HttpError> {
    let Query(Look { limit, dead }) = look.map_err(HttpError::invalid)?;
    Ok(Json(
        carry_out(
            &backend.coordinators,
            &authorizer,
            &queue,
            QueueCommand::Peek { limit, dead },
            None,
        )
        .await?,
    ))
}
