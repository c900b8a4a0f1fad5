//! Hedged range requests: a request that is much slower than usual is sent a second time.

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
const HEDGE_DELAY_MIN: Duration = Duration::from_millis(200);
/// A request has a weight of 1, plus 1 for each multiple of this size. Its expected duration is
/// proportional to its weight.
const WEIGHT_BYTES: u64 = 2 << 20;

pub struct Hedger {
    requests: Semaphore,
    hedges: Semaphore,
    /// The moving average of the duration of a request of weight 1.
    typical: Mutex<Duration>,
}

impl Hedger {
    pub fn new() -> Hedger {
        Hedger {
            requests: Semaphore::new(REQUESTS_IN_FLIGHT_MAX),
            hedges: Semaphore::new(HEDGES_IN_FLIGHT_MAX),
            typical: Mutex::new(HEDGE_DELAY_MIN),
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
        let hedge_delay = HEDGE_DELAY_MIN.max(3 * *self.typical.lock() * weight);
        let first = pin!(store.get_ranges(key, ranges));
        let second = pin!(async {
            sleep(hedge_delay).await;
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
