//! Reports a replica's writes to openraft in the order in which they were made.
//!
//! openraft keeps a single flushed mark for appends and votes. When it hears that one write is
//! durable, it takes every earlier write as durable too, and acknowledges them. Syncs can finish
//! in any order: a vote goes to another file than the entries do, a small write goes through the
//! journal while a large one is synced in place, and a cached append needs no sync at all.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

type Callback = Box<dyn FnOnce(io::Result<()>) + Send>;

#[derive(Clone, Default)]
pub struct Flushes(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    /// How many writes have been reported, which is also the number of the first of `unreported`.
    reported: u64,
    /// Each write's callback, and its result once its own sync has finished.
    unreported: VecDeque<(Callback, Option<io::Result<()>>)>,
    /// After one write has failed, no later write may be reported as durable.
    failure: Option<String>,
}

impl Flushes {
    /// Registers a write, and returns the function to call when its sync has finished. `report` is
    /// called once that has happened and every earlier write has been reported.
    pub fn register<F: FnOnce(io::Result<()>) + Send + 'static>(
        &self,
        report: F,
    ) -> impl FnOnce(io::Result<()>) + Send + use<F> {
        let mut queue = self.0.lock();
        let number = queue.reported + queue.unreported.len() as u64;
        queue.unreported.push_back((Box::new(report), None));
        let shared = self.0.clone();
        move |result| shared.lock().finish(number, result)
    }

    /// Returns whether every write has been reported as durable, and if so frees the queue's memory.
    pub fn shrink_if_durable(&self) -> bool {
        let mut queue = self.0.lock();
        let is_durable = queue.unreported.is_empty() && queue.failure.is_none();
        if is_durable {
            queue.unreported.shrink_to_fit();
        }
        is_durable
    }

    /// Returns once every write that was registered before the call has been reported.
    pub fn drained(&self) -> impl Future<Output = io::Result<()>> + 'static {
        let (report, reported) = tokio::sync::oneshot::channel();
        self.register(move |result| drop(report.send(result)))(Ok(()));
        async move { reported.await.map_err(io::Error::other)? }
    }
}

impl Queue {
    fn finish(&mut self, number: u64, result: io::Result<()>) {
        self.unreported[(number - self.reported) as usize].1 = Some(result);
        while let Some((report, Some(result))) =
            self.unreported.pop_front_if(|(_, result)| result.is_some())
        {
            self.reported += 1;
            if let Err(error) = result {
                self.failure.get_or_insert(error.to_string());
            }
            report(self.failure.clone().map_or(Ok(()), |failure| Err(io::Error::other(failure))));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_write_is_reported_after_earlier_ones_and_fails_with_them() {
        let (flushes, (sender, reports)) = (Flushes::default(), mpsc::channel());
        let [first, second, third] = [1, 2, 3].map(|number| {
            let sender = sender.clone();
            flushes.register(move |result| sender.send((number, result.is_ok())).unwrap())
        });
        let mut drained = Box::pin(flushes.drained());
        third(Ok(()));
        assert_eq!(reports.try_iter().count(), 0);
        first(Ok(()));
        assert_eq!(Vec::from_iter(reports.try_iter()), [(1, true)]);
        assert!((&mut drained).now_or_never().is_none());
        second(Err(io::Error::other("the sync has failed")));
        assert_eq!(Vec::from_iter(reports.try_iter()), [(2, false), (3, false)]);
        assert!(drained.now_or_never().unwrap().is_err());
    }
}
