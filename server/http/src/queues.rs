//! The routes of queues. Each carries one [`QueueCommand`], whose fields are its body or its query.

use std::sync::Arc;

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query};
use axum::http::HeaderMap;
use axum::routing::{MethodRouter, delete, get, post};
use axum::{Extension, Json};
use bytes::Bytes;
use esker_access::ResourceType::Group;
use esker_api_types::operator::OPERATION_BYTES_MAX;
use esker_api_types::queue::{QueueCommand, QueueCommandResponse, Status};
use esker_coordination::queues::commands::{self, carry_out, permission};
use esker_security::Authorizer;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::backend::{Backend, ReadyBackend};
use crate::body::parse_json;
use crate::error::HttpError;
use crate::permit::Need;

const KEY_BYTES_MAX: usize = 255;

macro_rules! posted {
    ($($command:literal),*) => { [$((concat!("/v1/queues/{queue}/", $command), $command)),*] };
}

pub fn routes() -> impl Iterator<Item = (&'static str, Need, MethodRouter<ReadyBackend>)> {
    let command_handler = |name: &'static str| {
        async move |Extension(backend): Extension<Arc<Backend>>,
                    Extension(authorizer): Extension<Authorizer>,
                    Path(queue): Path<String>,
                    headers: HeaderMap,
                    Extension(body): Extension<Bytes>| {
            if body.len() > OPERATION_BYTES_MAX {
                return Err(HttpError::invalid(format!(
                    "A command has at most {OPERATION_BYTES_MAX} bytes."
                )));
            }
            let mut fields: Map<_, _> =
                if body.trim_ascii().is_empty() { Map::new() } else { parse_json(&body)? };
            fields.insert("order".to_owned(), name.into());
            let command =
                QueueCommand::deserialize(Value::Object(fields)).map_err(HttpError::invalid)?;
            Ok::<_, HttpError>(Json(
                carry_out(
                    &backend.coordinators,
                    &authorizer,
                    &queue,
                    command,
                    idempotency_key(&headers)?,
                )
                .await?,
            ))
        }
    };
    let posted = posted!(
        "pull", "ack", "nack", "extend", "release", "pause", "resume", "drop", "purge", "seek",
        "redrive"
    );
    let commands = [
        ("/v1/queues/{queue}", "describe", get(command_handler("describe"))),
        ("/v1/queues/{queue}", "delete", delete(command_handler("delete"))),
        ("/v1/queues/{queue}/records", "peek", get(peek)),
    ];
    let commands = commands
        .into_iter()
        .chain(posted.map(|(path, name)| (path, name, post(command_handler(name)))));
    let commands =
        commands.map(|(path, name, handler)| (path, Need::Right(permission(name), Group), handler));
    commands.chain([("/v1/queues", Need::Login, get(list))])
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
#[serde(deny_unknown_fields)]
struct Look {
    limit: Option<u32>,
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
