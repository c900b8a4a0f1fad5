//! The threads that serve requests.
//!
//! Each thread is a Tokio runtime of its own, with its own sockets and timers. A task stays on the
//! thread that it began on, so a connection or a Raft group wakes no other thread for its own work.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use tokio::runtime::Handle;

#[derive(Clone)]
pub struct Threads(Arc<[Handle]>);

impl Threads {
    /// There must be at least one runtime.
    pub fn new(runtimes: Vec<Handle>) -> Threads {
        assert!(!runtimes.is_empty(), "a node needs a thread");
        Threads(runtimes.into())
    }

    /// Only the caller's runtime.
    pub fn only_current() -> Threads {
        Threads::new(vec![Handle::current()])
    }

    pub fn all(&self) -> &[Handle] {
        &self.0
    }

    /// Any number names a thread, and consecutive numbers name the threads in turn.
    pub fn get(&self, number: usize) -> &Handle {
        &self.0[number % self.0.len()]
    }

    /// The caller's thread, if it is one of these.
    pub fn current(&self) -> Option<&Handle> {
        let id = Handle::current().id();
        self.0.iter().find(|thread| thread.id() == id)
    }
}

/// Polls `work` here, but gives `thread` the tasks, sockets and timers that it creates.
pub async fn on_behalf_of<T>(thread: &Handle, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    poll_fn(|context| {
        let _entered = thread.enter();
        work.as_mut().poll(context)
    })
    .await
}
