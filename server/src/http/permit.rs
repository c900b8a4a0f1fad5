//! Who sent an HTTP request, and whether they may. The port is guarded as `--listen` is: a password
//! comes as Basic authorization, a token as Bearer, and a certificate serves where there is no SASL.

use std::sync::Arc;

use axum::extract::{RawPathParams, Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, RequestExt};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use esker_access::sasl::Mechanism;
use esker_access::{CLUSTER, Operation, ResourceType};
use tokio::time::timeout;

use super::listener::Remote;
use super::{HttpError, Shown};
use crate::access::{Attempt, Gate, LOGIN_TIME_MAX, Subject, Visitor};
use crate::node::Node;

/// The permission of a route.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Nothing,
    /// The handler shows only what its gate allows.
    Login,
    /// On the resource that the path names first, or on the cluster.
    Right(Operation, ResourceType),
}

/// Gives the handler a [`Gate`], unless it needs nothing.
pub async fn check(
    State((shown, route, need)): State<(Shown, &'static str, Need)>,
    Extension(remote): Extension<Remote>,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    if let Need::Nothing = need {
        return Ok(next.run(request).await);
    }
    let (node, header) = (super::node(&shown)?, request.headers_mut().remove(AUTHORIZATION));
    let visitor = timeout(LOGIN_TIME_MAX, identify(node, remote, header)).await.map_err(|_| {
        HttpError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_logins", "Try again later.")
    })?;
    let gate = match visitor {
        Ok(visitor) => Gate::new(node.clone(), Arc::new(visitor), Subject::Named(route)),
        Err(cause) => {
            let error = HttpError::new(StatusCode::UNAUTHORIZED, "unauthenticated", cause);
            // A page that has a form of its own does not want the browser's.
            let scheme =
                if request.headers().contains_key("x-requested-with") { "Bearer" } else { "Basic" };
            return Ok(
                ([(WWW_AUTHENTICATE, format!("{scheme} realm=\"Esker\""))], error).into_response()
            );
        }
    };
    let mut right = None;
    if let Need::Right(operation, kind) = need {
        let path = request.extract_parts::<RawPathParams>().await;
        let path = path.map_err(|it| HttpError::new(it.status(), "invalid_request", it))?;
        let name = path.iter().next().map_or(CLUSTER, |(_, name)| name);
        gate.require(operation, kind, name)?;
        right = Some((operation, kind, name.to_owned()));
    }
    // A right can be revoked while the body arrives, and while a read waits for records.
    let check_again = move |old: Gate| {
        let Some(new) = old.changed() else { return Ok(old) };
        match &right {
            Some((operation, kind, name)) => new.require(*operation, *kind, name).map(|()| new),
            None => Ok(new),
        }
    };
    let handler = |mut request: Request| async move {
        let (gate, is_read) = (check_again(gate)?, request.method().is_safe());
        request.extensions_mut().insert(gate.clone());
        let response = next.run(request).await;
        if is_read {
            check_again(gate)?;
        }
        Ok::<_, HttpError>(response)
    };
    super::body::run(&node.memory.http, request, handler).await
}

async fn identify(
    node: &Node,
    Remote { address, subject }: Remote,
    header: Option<HeaderValue>,
) -> Result<Visitor, String> {
    let attempt = |way| Attempt::new(node, address, format!("HTTP {way}"));
    let Some(header) = header.filter(|_| node.controls_access) else {
        return match subject {
            _ if node.config.sasl => Err("Send a password as Basic, or a token as Bearer.".into()),
            Some(subject) => Ok(attempt("certificate").admit(&subject)),
            None => Ok(Visitor::new(node, None, address.ip())),
        };
    };
    let (scheme, value) = header.to_str().unwrap_or_default().split_once(' ').unwrap_or_default();
    let mechanisms = &node.config.security.mechanisms;
    let takes_passwords = mechanisms.iter().any(|it| *it != Mechanism::OauthBearer);
    if scheme.eq_ignore_ascii_case("bearer") && mechanisms.contains(&Mechanism::OauthBearer) {
        attempt("token").token(&value.trim().into(), None).await
    } else if scheme.eq_ignore_ascii_case("basic")
        && takes_passwords
        && let Ok(Ok(pair)) = BASE64_STANDARD.decode(value.trim()).map(String::from_utf8)
        && let Some((user, password)) = pair.split_once(':')
    {
        attempt("password").password(user, password.into()).await
    } else {
        attempt("header")
            .refuse(None, "the Authorization header is of no kind that is served")
            .await
    }
}
