//! A consumer on the heels of the producers, which times each batch from end to end.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use esker_client::Consumer;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::tally::{Latencies, Percentiles};

/// How long the consumer may read nothing, once the writing has ended.
const PATIENCE: Duration = Duration::from_secs(30);

/// Batches are all alike, so one is known by its partition and offset.
type Place = (i32, i64);

#[derive(Default)]
pub struct Follower {
    meetings: RefCell<Meetings>,
    read_more: Notify,
}

/// A batch may reach the consumer before its acknowledgement reaches the producer.
#[derive(Default)]
struct Meetings {
    due: BTreeMap<Place, Instant>,
    arrived: BTreeMap<Place, Instant>,
    latencies: Latencies,
}

impl Follower {
    pub fn acknowledged(&self, place: Place, due: Instant) {
        let meetings = &mut *self.meetings.borrow_mut();
        match meetings.arrived.remove(&place) {
            Some(arrived) => meetings.latencies.record(arrived - due),
            None => _ = meetings.due.insert(place, due),
        }
    }

    fn arrived(&self, place: Place, arrived: Instant) {
        let meetings = &mut *self.meetings.borrow_mut();
        match meetings.due.remove(&place) {
            Some(due) => meetings.latencies.record(arrived - due),
            None => _ = meetings.arrived.insert(place, arrived),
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
            while !self.meetings.borrow().due.is_empty() {
                let read = timeout(PATIENCE, self.read_more.notified()).await;
                read.context("an acknowledged batch never reached the consumer")?;
            }
            Ok(self.meetings.borrow().latencies.percentiles())
        };
        tokio::select! {
            failed = reading => failed,
            done = caught_up => done,
        }
    }
}

#[test]
fn a_batch_is_timed_once_whichever_end_hears_of_it_first() {
    let (follower, due) = (Follower::default(), Instant::now());
    let after = |ms| due + Duration::from_millis(ms);
    follower.acknowledged((0, 0), due);
    follower.arrived((1, 0), after(2));
    follower.arrived((0, 0), after(1));
    follower.acknowledged((1, 0), due);
    let Meetings { due, arrived, latencies } = follower.meetings.into_inner();
    let Percentiles { p50, max, .. } = latencies.percentiles();
    assert_eq!((due.len(), arrived.len(), p50, max), (0, 0, 1.0, 2.0));
}
