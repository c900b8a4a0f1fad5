//! Futures that compute for a long time between two awaits.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use tokio::sync::Semaphore;

use crate::blocking::{block_in_place, can_hand_over};

thread_local!(static HAS_TURN: Cell<bool> = const { Cell::new(false) });

/// Keeps such futures from holding up the other tasks of their threads.
///
/// During each poll, another thread takes over those tasks, and the kernel shares the cores between
/// the two. So this also covers code that can't yield, such as a library's decoder. Each poll takes
/// a turn. The number of turns bounds the CPU of all such work, and the memory that it allocates and
/// frees within one poll. A future that waits holds no turn.
pub struct LongWork {
    turns: Semaphore,
}

impl LongWork {
    pub fn new(turns: usize) -> LongWork {
        LongWork { turns: Semaphore::new(turns) }
    }

    /// Once it has been polled, the returned future must be polled whenever it is woken, or be
    /// dropped. Otherwise it may keep a turn from others.
    pub fn run<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        self.run_if(true, work)
    }

    /// Like [`LongWork::run`], but simply awaits work that is not long.
    pub async fn run_if<T>(&self, is_long: bool, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        // Work within other long work has a turn already. A second one might never come.
        if !is_long || HAS_TURN.get() || !can_hand_over() {
            return work.await;
        }
        loop {
            let turn = self.turns.acquire().await;
            let polled = poll_fn(|context| Poll::Ready(in_turn(|| work.as_mut().poll(context))));
            if let Poll::Ready(done) = polled.await {
                return done;
            }
            drop(turn);
            until_woken().await;
        }
    }
}

fn in_turn<T>(work: impl FnOnce() -> T) -> T {
    HAS_TURN.set(true);
    let done = block_in_place(work);
    HAS_TURN.set(false);
    done
}

/// Relies on the waker that the caller's own work has registered.
async fn until_woken() {
    let mut has_waited = false;
    poll_fn(|_| {
        let polled = if has_waited { Poll::Ready(()) } else { Poll::Pending };
        has_waited = true;
        polled
    })
    .await;
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::{Arc, mpsc};
    use std::time::Duration;

    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn other_tasks_run_while_long_work_holds_its_thread() {
        let working = tokio::spawn(async {
            let work = async {
                let (sender, receiver) = mpsc::channel();
                tokio::spawn(async move { sender.send(()) });
                receiver.recv_timeout(Duration::from_secs(60))
            };
            LongWork::new(1).run(work).await
        });
        assert_eq!(working.await.unwrap(), Ok(()));
    }

    #[tokio::test(flavor = "multi_thread", worker_threads = 1)]
    async fn one_turn_runs_one_poll_at_a_time_and_is_free_while_work_waits() {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        async fn compute() {
            for _ in 0..5 {
                assert_eq!(RUNNING.fetch_add(1, SeqCst), 0);
                std::thread::sleep(Duration::from_millis(1));
                RUNNING.fetch_sub(1, SeqCst);
                tokio::task::yield_now().await;
            }
        }
        let long_work = Arc::new(LongWork::new(1));
        let waiting = long_work.clone();
        tokio::spawn(async move { waiting.run(std::future::pending::<()>()).await });
        let tasks = Vec::from_iter((0..8).map(|_| {
            let long_work = long_work.clone();
            tokio::spawn(async move { long_work.run(long_work.run(compute())).await })
        }));
        for task in tasks {
            task.await.unwrap();
        }
    }
}
