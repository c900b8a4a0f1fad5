//! The store's own time, from the `Date` header of its answers.
//!
//! This costs no request. A refusal carries the header too, so it works on a machine whose clock is
//! so wrong that the store accepts none of its signatures.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use jiff::fmt::rfc2822::DateTimeParser;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Store;

/// A node asks the store something every few seconds, so an older reading means an outage.
const READING_AGE_MAX: Duration = Duration::from_secs(60);

/// The time in the last answer, and when that answer arrived.
#[derive(Clone, Debug, Default)]
pub struct StoreClock(Arc<Mutex<Option<(i64, Instant)>>>);

impl Store {
    /// A time that the store's clock has reached. It is `None` during an outage, and for a
    /// directory, whose files are stamped by this machine.
    pub fn time_ms(&self) -> Option<i64> {
        let (ms, at) = (*self.s3.as_ref()?.clock.0.lock())?;
        let age = at.elapsed();
        (age < READING_AGE_MAX).then(|| ms + age.as_millis() as i64)
    }
}

impl HttpConnector for StoreClock {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(DateReader { client, clock: self.clone() }))
    }
}

#[derive(Debug)]
struct DateReader {
    client: HttpClient,
    clock: StoreClock,
}

#[async_trait]
impl HttpService for DateReader {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.client.execute(request).await?;
        if let Some(date) = response.headers().get("date")
            && let Ok(time) = DateTimeParser::new().parse_timestamp(date.as_bytes())
        {
            *self.clock.0.lock() = Some((time.as_millisecond(), Instant::now()));
        }
        Ok(response)
    }
}
