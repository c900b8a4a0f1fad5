//! Keeps a write that blocks from holding up the other tasks of its thread.
//!
//! A write to the page cache usually takes microseconds, but the kernel blocks it while the disk is
//! behind. No call tells in advance. So another thread takes over the writer's other tasks first,
//! unless the thread is writing so often that this would cost much of its throughput. After one slow
//! write, even such threads hand over for a while.

use std::cell::Cell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::blocking::{can_hand_over, short_call};

/// A thread is busy if its last write ended less than this long ago.
const BUSY_INTERVAL: Duration = Duration::from_millis(1);
const SLOW_WRITE_MIN: Duration = Duration::from_millis(10);
/// The kernel pauses a writer once for every few megabytes, so quick writes lie between slow ones.
const HANDOVERS_AFTER_SLOW_WRITE: u32 = 256;

static HANDOVERS_LEFT: AtomicU32 = AtomicU32::new(0);
thread_local!(static LAST_WRITE_END: Cell<Option<Instant>> = const { Cell::new(None) });

pub(super) fn run<T>(write: impl FnOnce() -> T) -> T {
    if !can_hand_over() {
        return write();
    }
    let began = Instant::now();
    let is_busy = LAST_WRITE_END.get().is_some_and(|end| began - end < BUSY_INTERVAL);
    let is_disk_slow = HANDOVERS_LEFT.try_update(Relaxed, Relaxed, |left| left.checked_sub(1));
    let written = if is_busy && is_disk_slow.is_err() { write() } else { short_call(write) };
    let end = Instant::now();
    if end - began >= SLOW_WRITE_MIN {
        HANDOVERS_LEFT.store(HANDOVERS_AFTER_SLOW_WRITE, Relaxed);
    }
    LAST_WRITE_END.set(Some(end));
    written
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// A write that ends only when another task of its thread has run.
    fn write_until_another_task_runs() {
        let (sender, receiver) = mpsc::channel();
        tokio::spawn(async move { sender.send(()) });
        run(|| receiver.recv_timeout(Duration::from_secs(30))).expect("the other task is held up");
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_during_a_first_write_and_during_one_that_follows_a_slow_write() {
        tokio::spawn(async { write_until_another_task_runs() }).await.unwrap();
        run(|| std::thread::sleep(SLOW_WRITE_MIN));
        let busy = async {
            LAST_WRITE_END.set(Some(Instant::now() + Duration::from_secs(60)));
            write_until_another_task_runs();
        };
        tokio::spawn(busy).await.unwrap();
    }
}
