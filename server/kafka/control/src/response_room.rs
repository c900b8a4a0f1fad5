//! Bounds a response in which each entry of the request gets many rows.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use esker_cluster::ApiError;
use esker_types::NodeOption::RequestMemory;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::Encodable;

use crate::broker::Broker;

/// Rows take about this many times their encoded size while the response is built.
const BUILT_SIZE_FACTOR: usize = 4;

/// A handler checks this before it answers an entry, and counts the answer afterwards. So the last
/// answer may exceed the limit, and any entry can be answered if it is asked for alone.
pub struct ResponseRoom {
    used_bytes: AtomicUsize,
    size_bytes: usize,
}

impl ResponseRoom {
    pub fn new(broker: &Broker) -> ResponseRoom {
        let size_bytes = broker.config.memory_bytes_max / BUILT_SIZE_FACTOR;
        ResponseRoom { used_bytes: AtomicUsize::new(0), size_bytes }
    }

    pub fn check(&self) -> Result<(), ApiError> {
        if self.used_bytes.load(Relaxed) <= self.size_bytes {
            return Ok(());
        }
        let message = format!("The response is full: ask for less, or raise {RequestMemory}.");
        Err(ApiError::new(ResponseError::PolicyViolation, message))
    }

    pub fn count(&self, answer: &impl Encodable, version: i16) {
        // An answer that can't be encoded is reported when the response is.
        self.count_bytes(answer.compute_size(version).unwrap_or(0));
    }

    pub fn count_bytes(&self, size_bytes: usize) {
        self.used_bytes.fetch_add(size_bytes, Relaxed);
    }
}
