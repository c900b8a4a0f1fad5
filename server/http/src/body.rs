//! Keeps the bodies of HTTP requests and answers within one budget of memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::Response;
use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::error::{HttpError, unavailable};

pub const REQUEST_BYTES_MAX: usize = 8 << 20;
/// Turning more than this to or from JSON would hold up the thread.
pub const SMALL_BYTES_MAX: usize = 128 << 10;
/// Smaller bodies are not counted, because the number of connections bounds their memory.
const UNCOUNTED_BYTES_MAX: usize = 16 << 10;
const ARRIVAL_TIME_MAX: Duration = Duration::from_secs(30);

/// An answer that has yet to be sent.
struct Unsent(
    Bytes,
    #[expect(dead_code, reason = "it is held until the bytes go")] OwnedSemaphorePermit,
);

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// Gives the handler the whole body, as an extension.
pub async fn run<F: Future<Output = Result<Response, HttpError>>>(
    budget: &Arc<Semaphore>,
    request: Request,
    handler: impl FnOnce(Request) -> F,
) -> Result<Response, HttpError> {
    let (mut head, body) = request.into_parts();
    let too_large = || {
        let rule = format!("A body has at most {REQUEST_BYTES_MAX} bytes, and must arrive whole.");
        HttpError::new(StatusCode::PAYLOAD_TOO_LARGE, "too_large", rule)
    };
    let size_bytes = body.size_hint().upper().map_or(REQUEST_BYTES_MAX, |size| size as usize);
    let counted_bytes =
        (size_bytes <= REQUEST_BYTES_MAX).then_some(size_bytes).ok_or_else(too_large)?;
    let arrival = async {
        let share =
            budget.acquire_many(counted_bytes.saturating_sub(UNCOUNTED_BYTES_MAX) as u32).await;
        (to_bytes(body, REQUEST_BYTES_MAX).await, share)
    };
    let late = |_| {
        HttpError::new(StatusCode::REQUEST_TIMEOUT, "too_slow", "The body has not arrived in time.")
    };
    let (body, share) = timeout(ARRIVAL_TIME_MAX, arrival).await.map_err(late)?;
    let body = body.map_err(|_| too_large())?;
    // A body of unknown length has reserved room for the largest body.
    let share =
        share.ok().and_then(|mut all| all.split(body.len().saturating_sub(UNCOUNTED_BYTES_MAX)));
    head.extensions.insert(body);
    let (head, body) = handler(Request::from_parts(head, Body::empty())).await?.into_parts();
    drop(share);

    let busy = || unavailable("Too many answers are waiting to be read.");
    let body = to_bytes(body, usize::MAX).await.map_err(|_| busy())?;
    let counted_bytes = body.len().min(REQUEST_BYTES_MAX).saturating_sub(UNCOUNTED_BYTES_MAX);
    let share = budget.clone().try_acquire_many_owned(counted_bytes as u32).map_err(|_| busy())?;
    Ok(Response::from_parts(head, Bytes::from_owner(Unsent(body, share)).into()))
}

pub fn parse_json<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> Result<T, HttpError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_slice(body).map_err(|error| {
        HttpError::invalid(format!("The body is not the JSON that is expected: {error}."))
    })
}
