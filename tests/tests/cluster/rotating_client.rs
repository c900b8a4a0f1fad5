//! A client that gives up on a node quickly, and tries the next node.
//!
//! A node that is paused or cut off never blocks the client for long. The client keeps coming back
//! to such nodes, so it catches a node that answers when it should not.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use esker_client::{Client, Error};
use tokio::time::timeout;

use crate::wait::until;

const ATTEMPT_TIME_MAX: Duration = Duration::from_secs(3);

pub struct RotatingClient {
    addresses: Vec<String>,
    address_index: Cell<usize>,
    client: RefCell<Option<Client>>,
}

impl RotatingClient {
    pub fn new(addresses: &[String]) -> RotatingClient {
        RotatingClient {
            addresses: addresses.to_vec(),
            address_index: Cell::new(0),
            client: RefCell::new(None),
        }
    }

    /// Repeats `attempt` until it succeeds. An error that a client would not retry fails the test.
    pub async fn retry<T>(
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
        let address = &self.addresses[self.address_index.get() % self.addresses.len()];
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
            Ok(Err(error)) => {
                panic!("via {address}, waiting until {what}: {error:?} is not retriable")
            }
            Err(_) => format!("no answer within {ATTEMPT_TIME_MAX:?}"),
        };
        self.address_index.set(self.address_index.get() + 1);
        Err(format!("{failure}, via {address}"))
    }
}
