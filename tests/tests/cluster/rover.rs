//! A client that soon gives up on a node, and turns to the next.
//!
//! It is never held up for long by a node that is paused or cut off, and it keeps coming back to
//! them, so a node that answers when it should not is caught.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use esker_client::{Client, Error};
use tokio::time::timeout;

use crate::wait::until;

const ATTEMPT_TIME_MAX: Duration = Duration::from_secs(3);

pub struct Rover {
    addresses: Vec<String>,
    turn: Cell<usize>,
    client: RefCell<Option<Client>>,
}

impl Rover {
    pub fn new(addresses: &[String]) -> Rover {
        Rover { addresses: addresses.to_vec(), turn: Cell::new(0), client: RefCell::new(None) }
    }

    /// Repeats `attempt` until it succeeds. An error that a client would not retry is a failure.
    pub async fn insist<T>(
        &self,
        what: &str,
        attempt: impl AsyncFn(&Client) -> Result<T, Error>,
    ) -> T {
        until(what, async || self.try_once(what, &attempt).await).await
    }

    pub async fn try_once<T>(
        &self,
        what: &str,
        attempt: &impl AsyncFn(&Client) -> Result<T, Error>,
    ) -> Result<T, String> {
        let address = &self.addresses[self.turn.get() % self.addresses.len()];
        let attempting = async {
            let client = match self.client.take() {
                Some(client) => client,
                None => Client::connect(address).await?.with_retry_timeout(Duration::ZERO),
            };
            let value = attempt(&client).await?;
            self.client.replace(Some(client));
            Ok(value)
        };
        let failure = match timeout(ATTEMPT_TIME_MAX, attempting).await {
            Ok(Ok(value)) => return Ok(value),
            // A node may not yet have heard of a new topic.
            Ok(Err(error @ Error::UnknownTopic(_))) => error.to_string(),
            Ok(Err(error)) if error.is_retriable() => error.to_string(),
            Ok(Err(error)) => panic!("by way of {address}, before {what}: {error:?} is final"),
            Err(_) => format!("no answer within {ATTEMPT_TIME_MAX:?}"),
        };
        self.turn.set(self.turn.get() + 1);
        Err(format!("{failure}, by way of {address}"))
    }
}
