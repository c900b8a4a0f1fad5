//! When each batch is due.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc};
use tokio::time::Instant;

const TICKS_QUEUED_MAX: usize = 1024;

/// Shared by all connections, so the next batch goes to whichever has room.
pub struct Schedule {
    batches_left: Cell<u64>,
    end: Option<Instant>,
    ticks: Option<Mutex<mpsc::Receiver<Instant>>>,
}

impl Schedule {
    /// Without an `interval`, a batch is due as soon as there is room for it.
    pub fn start(batches: u64, duration: Option<Duration>, interval: Option<Duration>) -> Schedule {
        let end = duration.and_then(|duration| Instant::now().checked_add(duration));
        let ticks = interval.map(|interval| {
            let (sender, ticks) = mpsc::channel(TICKS_QUEUED_MAX);
            // Tokio's timer fires up to a millisecond late, which would count as the server's.
            std::thread::spawn(move || {
                let mut due = Instant::now();
                for _ in 0..batches {
                    std::thread::sleep(due - Instant::now());
                    let next = due + interval;
                    if sender.blocking_send(due).is_err() || end.is_some_and(|end| next >= end) {
                        break;
                    }
                    due = next;
                }
            });
            Mutex::new(ticks)
        });
        Schedule { batches_left: batches.into(), end, ticks }
    }

    /// The time at which the next batch fell due, however long ago: a server that stalls is charged
    /// for the batches that it kept from being sent. `None` at the end of the run.
    pub async fn next(&self) -> Option<Instant> {
        if let Some(ticks) = &self.ticks {
            return ticks.lock().await.recv().await;
        }
        self.batches_left.set(self.batches_left.get().checked_sub(1)?);
        Some(Instant::now()).filter(|&now| self.end.is_none_or(|end| now < end))
    }
}

#[tokio::test]
async fn a_late_batch_keeps_the_time_when_it_was_due() {
    let interval = Duration::from_millis(1);
    let schedule = Schedule::start(3, None, Some(interval));
    let first = schedule.next().await.unwrap();
    tokio::time::sleep(10 * interval).await;
    assert_eq!(schedule.next().await, Some(first + interval));
    assert_eq!(schedule.next().await, Some(first + 2 * interval));
    assert_eq!(schedule.next().await, None);
}
