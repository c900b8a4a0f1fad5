//! A proxy in front of an S3 server, which records requests, slows them down and makes them fail.

mod conditions;
mod paced;
mod record;
mod relay;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::{oneshot, watch};

pub use conditions::StoreFault;
pub use record::StoreRequest;

use crate::Port;
use conditions::Conditions;
use relay::Relay;

#[derive(Debug)]
pub struct StoreProxy {
    conditions: watch::Sender<Conditions>,
    requests: Arc<Mutex<Vec<Arc<Mutex<StoreRequest>>>>>,
    /// Dropping it ends the proxy's thread, and every connection.
    _stop: oneshot::Sender<()>,
    port: Port,
}

impl StoreProxy {
    /// `upstream_endpoint` is a URL such as `http://127.0.0.1:9000`.
    pub async fn start(upstream_endpoint: &str) -> StoreProxy {
        let port = Port::reserve();
        let listener = TcpListener::bind(port.address()).await.unwrap().into_std().unwrap();
        let (conditions, requests) = (watch::Sender::default(), Arc::default());
        let relay = Relay::new(upstream_endpoint, conditions.subscribe(), Arc::clone(&requests));
        let (stop, stopped) = oneshot::channel();
        // A runtime of its own, so that a busy or blocked caller does not distort its timing.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        std::thread::spawn(move || {
            runtime.block_on(async {
                tokio::spawn(relay.accept(TcpListener::from_std(listener).unwrap()));
                stopped.await.unwrap_err();
            })
        });
        StoreProxy { conditions, requests, _stop: stop, port }
    }

    /// For `AWS_ENDPOINT_URL`.
    pub fn endpoint(&self) -> String {
        format!("http://{}", self.port)
    }

    /// Delays each later request by `first_byte`, and limits each connection in both directions.
    pub fn shape(&self, first_byte: Duration, bytes_per_second: Option<u64>) {
        self.conditions
            .send_modify(|now| *now = Conditions { first_byte, bytes_per_second, ..*now });
    }

    /// Requests that are under way go on as they began, unless the fault is [`StoreFault::Down`].
    pub fn set(&self, fault: StoreFault) {
        self.conditions.send_modify(|now| now.fault = fault);
    }

    /// Every request since the last [`StoreProxy::clear`], in order of arrival.
    pub fn requests(&self) -> Vec<StoreRequest> {
        self.requests.lock().unwrap().iter().map(|each| each.lock().unwrap().clone()).collect()
    }

    pub fn clear(&self) {
        self.requests.lock().unwrap().clear();
    }
}
