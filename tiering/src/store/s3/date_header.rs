//! Reads the store's time from the `Date` header of its answers.
//!
//! This costs no request. A refusal carries the header too, so it works on a machine whose clock is
//! so wrong that the store accepts none of its signatures.

use async_trait::async_trait;
use jiff::fmt::rfc2822::DateTimeParser;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};

use crate::store::clock::StoreClock;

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
            self.clock.record(time.as_millisecond());
        }
        Ok(response)
    }
}
