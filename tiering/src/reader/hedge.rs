//! Range requests, each sent a second time if it is much slower than its fellows.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{Either, select};
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::Store;
use crate::error::Result;

const REQUESTS_IN_FLIGHT_MAX: usize = 128;
/// When the whole store is slow, a second request for everything would only make it slower.
const HEDGES_IN_FLIGHT_MAX: usize = 4;
const PATIENCE_MIN: Duration = Duration::from_millis(200);
/// A request is expected to take as long again for each of these that it moves.
const WEIGHT_BYTES: u64 = 2 << 20;

pub struct Hedger {
    requests: Semaphore,
    hedges: Semaphore,
    /// A moving average, for a request of weight 1.
    typical: Mutex<Duration>,
}

impl Hedger {
    pub fn new() -> Hedger {
        Hedger {
            requests: Semaphore::new(REQUESTS_IN_FLIGHT_MAX),
            hedges: Semaphore::new(HEDGES_IN_FLIGHT_MAX),
            typical: Mutex::new(PATIENCE_MIN),
        }
    }

    pub async fn get(
        &self,
        store: &Store,
        key: &Path,
        ranges: &[Range<u64>],
    ) -> Result<Vec<Bytes>> {
        let _request = self.requests.acquire().await;
        let began = Instant::now();
        let size_bytes: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let weight = 1 + (size_bytes / WEIGHT_BYTES) as u32;
        let patience = PATIENCE_MIN.max(3 * *self.typical.lock() * weight);
        let first = pin!(store.get_ranges(key, ranges));
        let second = pin!(async {
            sleep(patience).await;
            let _hedge = self.hedges.acquire().await;
            store.counters().hedges.fetch_add(1, Relaxed);
            store.get_ranges(key, ranges).await
        });
        let bytes = match select(first, second).await {
            Either::Left((outcome, _)) | Either::Right((outcome @ Ok(_), _)) => outcome?,
            Either::Right((Err(_), first)) => first.await?,
        };
        let mut typical = self.typical.lock();
        *typical = (*typical * 7 + began.elapsed() / weight) / 8;
        Ok(bytes)
    }
}
