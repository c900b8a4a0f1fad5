//! Reads from the store's answers what `object_store` does not pass on.
//!
//! The `Date` header gives the store's time, and costs no request. A refusal carries the header too,
//! so it works on a machine whose clock is so wrong that the store accepts none of its signatures.
//!
//! The library retries after a Slow Down, so its caller would learn of one only if every retry got
//! the same answer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use jiff::fmt::rfc2822::DateTimeParser;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};

use crate::store::clock::StoreClock;
use crate::store::counters::Counters;

/// S3 says Slow Down with 503, and some of its look-alikes with 429.
const SLOW_DOWN_STATUSES: [u16; 2] = [429, 503];

#[derive(Clone, Debug)]
pub struct Connector {
    pub clock: StoreClock,
    pub counters: Arc<Counters>,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(AnswerReader { client, connector: self.clone() }))
    }
}

#[derive(Debug)]
struct AnswerReader {
    client: HttpClient,
    connector: Connector,
}

#[async_trait]
impl HttpService for AnswerReader {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_put = request.method().as_str() == "PUT";
        let response = self.client.execute(request).await?;
        if let Some(date) = response.headers().get("date")
            && let Ok(time) = DateTimeParser::new().parse_timestamp(date.as_bytes())
        {
            self.connector.clock.record(time.as_millisecond());
        }
        if is_put && SLOW_DOWN_STATUSES.contains(&response.status().as_u16()) {
            self.connector.counters.slow_downs.fetch_add(1, Relaxed);
        }
        Ok(response)
    }
}
