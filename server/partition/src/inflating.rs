//! Decompresses batches on threads for blocking work, within a bound on their memory.
//!
//! A few kilobytes can inflate to hundreds of megabytes, and nothing tells in advance. So a job is
//! first tried with a low limit, beside other jobs. A job that needs more is run again in a queue of
//! its own, where it delays only other such jobs.

use std::sync::Arc;

use esker_segment::batch::with_inflation_limit;
use tokio::sync::Semaphore;
use tokio::task::JoinError;

/// A node runs one ordinary job at once for each request thread, or this many if that is more.
const ORDINARY_JOBS_MIN: usize = 4;
/// The most that a batch of an ordinary job inflates to.
const ORDINARY_BYTES_MAX: usize = 16 << 20;

pub struct Inflating {
    ordinary: Arc<Semaphore>,
    ordinary_bytes_max: usize,
    oversize: Arc<Semaphore>,
}

impl Inflating {
    pub fn new(threads: usize) -> Inflating {
        Inflating {
            ordinary: Arc::new(Semaphore::new(threads.max(ORDINARY_JOBS_MIN))),
            ordinary_bytes_max: ORDINARY_BYTES_MAX,
            oversize: Arc::new(Semaphore::new(1)),
        }
    }

    /// Returns `job` with the result of `work`. If `work` fails at a batch that is too large, it may
    /// be called again, and must then repeat that batch.
    pub async fn run<J: Send + 'static, T: Send + 'static>(
        &self,
        job: J,
        work: fn(&mut J) -> T,
    ) -> Result<(J, T), JoinError> {
        let (job, done, is_cut_short) =
            attempt(&self.ordinary, self.ordinary_bytes_max, job, work).await?;
        if !is_cut_short {
            return Ok((job, done));
        }
        let (job, done, _) = attempt(&self.oversize, usize::MAX, job, work).await?;
        Ok((job, done))
    }
}

/// Also returns whether `limit_bytes` was too low.
async fn attempt<J: Send + 'static, T: Send + 'static>(
    turns: &Arc<Semaphore>,
    limit_bytes: usize,
    mut job: J,
    work: fn(&mut J) -> T,
) -> Result<(J, T, bool), JoinError> {
    let turn = turns.clone().acquire_owned().await;
    let working = move || {
        let (done, inflation) = with_inflation_limit(limit_bytes, || work(&mut job));
        drop(turn);
        (job, done, inflation.is_cut_short)
    };
    esker_host::spawn_blocking(working).await
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use bytes::Bytes;
    use esker_segment::batch::{Builder, Compression, Records};

    use super::*;

    /// A batch, and how often it has been tried.
    type Job = (Bytes, usize);

    fn job(inflated_bytes: usize) -> Job {
        let (mut builder, value) =
            (Builder::new().compression(Compression::Lz4), vec![0; inflated_bytes]);
        builder.push(0, None, Some(&value[..]), &[]);
        (builder.finish(), 0)
    }

    fn open(job: &mut Job) -> bool {
        job.1 += 1;
        Records::open(&job.0, usize::MAX).is_ok()
    }

    #[tokio::test]
    async fn an_oversize_batch_waits_for_another_and_holds_up_no_ordinary_one() {
        let ordinary = Arc::new(Semaphore::new(1));
        let inflating = Inflating { ordinary, ordinary_bytes_max: 1000, ..Inflating::new(1) };
        let other_oversize_job = inflating.oversize.acquire().await.unwrap();

        let mut oversize = pin!(inflating.run(job(2000), open));
        for _ in 0..3 {
            tokio::select! {
                biased;
                _ = &mut oversize => panic!("two oversize jobs have run at once"),
                done = inflating.run(job(500), open) => {
                    let ((_, tries), is_open) = done.unwrap();
                    assert_eq!((tries, is_open), (1, true));
                }
            }
        }
        drop(other_oversize_job);
        let ((_, tries), is_open) = oversize.await.unwrap();
        assert_eq!((tries, is_open), (2, true));
    }
}
