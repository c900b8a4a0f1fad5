//! How far one replica has come in its comparison with the bucket.

use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Pending,
    /// The store does not answer, and there is other reason to believe that nothing was forgotten.
    Postponed,
    Passed,
}

/// Whether one replica is known to have all that its group has published.
pub struct BucketCheck(pub(crate) watch::Sender<Stage>);

impl BucketCheck {
    pub(crate) fn new(is_needed: bool) -> BucketCheck {
        BucketCheck(watch::Sender::new(if is_needed { Stage::Pending } else { Stage::Passed }))
    }

    pub fn allows_serving(&self) -> bool {
        *self.0.borrow() != Stage::Pending
    }

    pub async fn await_serving(&self) {
        self.0.subscribe().wait_for(|stage| *stage != Stage::Pending).await.ok();
    }

    pub async fn await_passed(&self) {
        self.0.subscribe().wait_for(|stage| *stage == Stage::Passed).await.ok();
    }

    pub fn has_passed(&self) -> bool {
        *self.0.borrow() == Stage::Passed
    }

    pub fn pass(&self) {
        self.set(Stage::Passed);
    }

    pub(crate) fn set(&self, stage: Stage) {
        self.0.send_replace(stage);
    }
}
