//! A node's background tasks, and the error that stops the node.

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::NodeError;

pub struct Tasks {
    background: Handle,
    stopping: CancellationToken,
    tracker: TaskTracker,
    failure: watch::Sender<Option<NodeError>>,
}

impl Tasks {
    pub(crate) fn new(background: Handle) -> Tasks {
        Tasks {
            background,
            stopping: CancellationToken::new(),
            tracker: TaskTracker::new(),
            failure: watch::Sender::new(None),
        }
    }

    /// Runs `task` until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }

    /// Like [`Tasks::spawn`], but off the threads that serve requests.
    pub fn spawn_in_background(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn_on(&self.background, task);
    }

    /// Like [`Tasks::spawn`], on the given thread.
    pub fn spawn_on(&self, thread: &Handle, task: impl Future<Output = ()> + Send + 'static) {
        self.tracker.spawn_on(self.stopping.clone().run_until_cancelled_owned(task), thread);
    }

    /// A token that is cancelled when the node stops, and can also be cancelled by itself.
    pub fn child_token(&self) -> CancellationToken {
        self.stopping.child_token()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_cancelled()
    }

    /// Returns once every task has ended. A cancelled task still runs until it next waits, and could
    /// otherwise mistake a replica that is closing for one that has failed.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }

    /// Makes the node exit. Only the first error is kept.
    pub fn fail(&self, error: NodeError) {
        self.failure.send_modify(|failure| _ = failure.get_or_insert(error));
    }

    /// Returns once [`Tasks::fail`] has been called.
    pub async fn failed(&self) -> NodeError {
        let mut failure = self.failure.subscribe();
        let failed = failure.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        failed.expect("the sender lives as long as `self`")
    }
}
