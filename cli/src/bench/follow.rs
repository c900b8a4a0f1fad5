//! A consumer that reads at the end of the log, and measures each batch's end-to-end latency.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use esker_client::Consumer;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::tally::{Latencies, Percentiles};

/// How long the consumer may read nothing, once the writing has ended.
const READ_TIMEOUT: Duration = Duration::from_secs(30);

/// Batches are all alike, so one is known by its partition and offset.
type BatchId = (i32, i64);

#[derive(Default)]
pub struct TailReader {
    unmatched: RefCell<Unmatched>,
    read_more: Notify,
}

/// A batch may reach the consumer before its acknowledgement reaches the producer.
#[derive(Default)]
struct Unmatched {
    due: BTreeMap<BatchId, Instant>,
    arrived: BTreeMap<BatchId, Instant>,
    latencies: Latencies,
}

impl TailReader {
    pub fn acknowledged(&self, place: BatchId, due: Instant) {
        let unmatched = &mut *self.unmatched.borrow_mut();
        match unmatched.arrived.remove(&place) {
            Some(arrived) => unmatched.latencies.record(arrived - due),
            None => _ = unmatched.due.insert(place, due),
        }
    }

    fn arrived(&self, place: BatchId, arrived: Instant) {
        let unmatched = &mut *self.unmatched.borrow_mut();
        match unmatched.due.remove(&place) {
            Some(due) => unmatched.latencies.record(arrived - due),
            None => _ = unmatched.arrived.insert(place, arrived),
        }
    }

    /// Reads beside `writing`, and then until all that was acknowledged has come.
    pub async fn follow(
        &self,
        mut consumer: Consumer,
        writing: impl Future<Output = Result<()>>,
    ) -> Result<Percentiles> {
        let reading = async {
            loop {
                let (batches, now) = (consumer.poll().await?, Instant::now());
                if !batches.is_empty() {
                    self.read_more.notify_one();
                }
                for fetched in batches {
                    super::consume::check(&fetched).context("the consumer found a gap")?;
                    for (header, _) in fetched.batches() {
                        self.arrived((fetched.partition, header.base_offset.0), now);
                    }
                }
            }
        };
        let caught_up = async {
            writing.await?;
            while !self.unmatched.borrow().due.is_empty() {
                let read = timeout(READ_TIMEOUT, self.read_more.notified()).await;
                read.context("an acknowledged batch never reached the consumer")?;
            }
            Ok(self.unmatched.borrow().latencies.percentiles())
        };
        tokio::select! {
            failed = reading => failed,
            done = caught_up => done,
        }
    }
}

#[test]
fn a_batch_is_timed_once_whichever_end_hears_of_it_first() {
    let (tail_reader, due) = (TailReader::default(), Instant::now());
    let after = |ms| due + Duration::from_millis(ms);
    tail_reader.acknowledged((0, 0), due);
    tail_reader.arrived((1, 0), after(2));
    tail_reader.arrived((0, 0), after(1));
    tail_reader.acknowledged((1, 0), due);
    let Unmatched { due, arrived, latencies } = tail_reader.unmatched.into_inner();
    let Percentiles { p50, max, .. } = latencies.percentiles();
    assert_eq!((due.len(), arrived.len(), p50, max), (0, 0, 1.0, 2.0));
}
