//! Authenticates and authorizes HTTP requests. The port is secured like the main Kafka listener: a
//! password comes as Basic authorization, a token as Bearer, and a certificate is used where there
//! is no SASL.

use std::sync::Arc;

use axum::extract::{RawPathParams, Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, RequestExt};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use esker_access::sasl::Mechanism;
use esker_access::{CLUSTER, Operation, ResourceType};
use esker_security::{Authorizer, LOGIN_TIME_MAX, LoginAttempt, Principal, Subject};
use tokio::time::timeout;

use crate::backend::{Backend, ReadyBackend, ready_backend};
use crate::body;
use crate::error::HttpError;
use crate::listener::Remote;

/// The permission of a route.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    Nothing,
    /// Any logged-in client may ask, and the handler shows only what the authorizer allows.
    Login,
    /// A right to the first resource that the path names, or to the cluster.
    Right(Operation, ResourceType),
}

/// Checks a route's permission, and gives the handler an [`Authorizer`] unless the route needs
/// none.
pub async fn check(
    State((ready, route, need, is_listing)): State<(ReadyBackend, &'static str, Need, bool)>,
    Extension(remote): Extension<Remote>,
    mut request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    if let Need::Nothing = need {
        return Ok(next.run(request).await);
    }
    let (backend, header) = (ready_backend(&ready)?, request.headers_mut().remove(AUTHORIZATION));
    let principal =
        timeout(LOGIN_TIME_MAX, identify(backend, remote, header)).await.map_err(|_| {
            HttpError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_logins", "Try again later.")
        })?;
    let authorizer = match principal {
        Ok(principal) => {
            Authorizer::new(backend.security.clone(), Arc::new(principal), Subject::Named(route))
        }
        Err(cause) => {
            let error = HttpError::new(StatusCode::UNAUTHORIZED, "unauthenticated", cause);
            // A page with its own login form does not want the browser's login dialog.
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
        authorizer.require(operation, kind, name)?;
        right = Some((operation, kind, name.to_owned()));
    }
    // A right can be revoked while the body arrives, and while a read waits for records.
    let check_again = move |old: Authorizer| {
        let Some(new) = old.changed() else { return Ok(old) };
        match &right {
            Some((operation, kind, name)) => new.require(*operation, *kind, name).map(|()| new),
            None => Ok(new),
        }
    };
    let handler = |mut request: Request| async move {
        let (authorizer, is_read) = (check_again(authorizer)?, request.method().is_safe());
        request.extensions_mut().insert(authorizer.clone());
        request.extensions_mut().insert(backend.clone());
        let body_bytes = request.extensions().get::<Bytes>().map_or(0, Bytes::len);
        let _listing = match is_listing {
            true => backend.listings.acquire().await.ok(),
            false => None,
        };
        let is_long = is_listing || body_bytes > body::SMALL_BYTES_MAX;
        let response = backend.long_work.run_if(is_long, next.run(request)).await;
        if is_read {
            check_again(authorizer)?;
        }
        Ok::<_, HttpError>(response)
    };
    body::run(&backend.memory, request, handler).await
}

async fn identify(
    backend: &Backend,
    Remote { address, subject }: Remote,
    header: Option<HeaderValue>,
) -> Result<Principal, String> {
    let attempt = |way| LoginAttempt::new(&backend.security, address, format!("HTTP {way}"));
    let Some(header) = header.filter(|_| backend.security.controls_access) else {
        return match subject {
            _ if backend.config.sasl => {
                Err("Send a password as Basic, or a token as Bearer.".into())
            }
            Some(subject) => attempt("certificate").certificate(&subject),
            None => Ok(backend.security.principal(None, address.ip())),
        };
    };
    let (scheme, value) = header.to_str().unwrap_or_default().split_once(' ').unwrap_or_default();
    let mechanisms = &backend.security.config.mechanisms;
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
