//! A driver's place in the queue for one of its node's limited slots.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub struct Slot {
    waiting: Option<BoxFuture<'static, Result<OwnedSemaphorePermit, AcquireError>>>,
    permit: Option<OwnedSemaphorePermit>,
}

impl Slot {
    /// Returns whether a slot is held now. If not, [`Slot::granted`] waits for one.
    pub fn take(&mut self, slots: &Arc<Semaphore>) -> bool {
        if self.permit.is_none() && self.waiting.is_none() {
            match slots.clone().try_acquire_owned() {
                Ok(permit) => self.permit = Some(permit),
                Err(_) => self.waiting = Some(slots.clone().acquire_owned().boxed()),
            }
        }
        self.permit.is_some()
    }

    /// Never returns unless a slot is awaited. Cancelling it keeps the place in the queue.
    pub async fn granted(&mut self) {
        let Some(waiting) = &mut self.waiting else { return std::future::pending().await };
        self.permit = waiting.await.ok();
        self.waiting = None;
    }

    /// Gives up the slot, or the place in the queue.
    pub fn release(&mut self) {
        *self = Slot::default();
    }
}

#[test]
fn slots_are_granted_in_the_order_of_the_waits() {
    let slots = Arc::new(Semaphore::new(1));
    let [mut first, mut second, mut third] = [(); 3].map(|()| Slot::default());
    assert!(first.take(&slots));
    for later in [&mut second, &mut third] {
        assert!(!later.take(&slots) && later.granted().now_or_never().is_none());
    }
    first.release();
    assert!(!first.take(&slots) && third.granted().now_or_never().is_none());
    assert!(second.granted().now_or_never().is_some() && second.take(&slots));
}
