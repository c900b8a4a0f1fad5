//! The quotas that apply to a client.

use std::time::Duration;

use esker_access::quota::Flow;
use esker_cluster::ApiError;
use kafka_protocol::ResponseError;

use crate::meters::RateLimit;
use crate::principal::Principal;
use crate::security::Security;

const HTTP_CLIENT_ID: &str = "http";

/// What a read has delivered.
#[derive(Clone, Copy, Default)]
pub struct BytesRead {
    pub all_bytes: usize,
    pub bucket_bytes: usize,
}

/// A reader's two quotas.
#[derive(Clone, Copy)]
pub struct ReadQuotas<'a> {
    pub all: Option<RateLimit<'a>>,
    pub bucket: Option<RateLimit<'a>>,
}

impl ReadQuotas<'_> {
    /// Returns how long the client must wait. A quota that was not charged asks for no wait.
    pub fn charge(self, taken: impl IntoIterator<Item = BytesRead>) -> Duration {
        let charges = taken
            .into_iter()
            .flat_map(|it| [(self.all, it.all_bytes), (self.bucket, it.bucket_bytes)]);
        let waits =
            charges.filter(|it| it.1 > 0).filter_map(|(limit, size)| Some(limit?.charge(size)));
        waits.max().unwrap_or_default()
    }

    /// Returns the longer of the two quotas' throttle times.
    pub fn throttle_time(self) -> Duration {
        self.all
            .iter()
            .chain(&self.bucket)
            .map(|limit| limit.throttle_time())
            .max()
            .unwrap_or_default()
    }
}

/// Refuses the request of a throttled client that can't be told to pause.
fn refuse_if_throttled(wait: Duration) -> Result<(), ApiError> {
    match wait.as_millis() {
        0 => Ok(()),
        ms => Err(ApiError::new(
            ResponseError::ThrottlingQuotaExceeded,
            format!("The quota is used up for {ms} ms."),
        )),
    }
}

impl Security {
    pub fn quota(
        &self,
        principal: &Principal,
        flow: Flow,
        client_id: &str,
    ) -> Option<RateLimit<'_>> {
        let catalog = self.cluster.catalog();
        let quotas = Some(&catalog.access.quotas).filter(|quotas| !quotas.is_empty())?;
        let found = quotas.find(flow, principal.user(), client_id)?;
        Some(self.meters.limit((flow, found.user, found.client_id), found.bytes_per_second))
    }

    pub fn read_quotas(&self, principal: &Principal, client_id: &str) -> ReadQuotas<'_> {
        let [all, bucket] =
            [Flow::Fetch, Flow::Bucket].map(|flow| self.quota(principal, flow, client_id));
        ReadQuotas { all, bucket }
    }

    /// Fails while the quota is used up.
    pub fn http_write_quota(
        &self,
        principal: &Principal,
    ) -> Result<Option<RateLimit<'_>>, ApiError> {
        let quota = self.quota(principal, Flow::Produce, HTTP_CLIENT_ID);
        refuse_if_throttled(quota.map_or(Duration::ZERO, RateLimit::throttle_time))?;
        Ok(quota)
    }

    /// Fails while either quota is used up.
    pub fn http_read_quotas(&self, principal: &Principal) -> Result<ReadQuotas<'_>, ApiError> {
        let quotas = self.read_quotas(principal, HTTP_CLIENT_ID);
        refuse_if_throttled(quotas.throttle_time())?;
        Ok(quotas)
    }
}
