//! Binds a node's ports, and finds the addresses that others reach them at.

use std::net::SocketAddr;

use esker_cluster::{Host, NodeError};
use esker_host::network::{Listener, Network};
use esker_kafka::Endpoint;
use esker_types::NodeOption;
use tokio::net::TcpListener;

use crate::config::Config;

pub struct KafkaListener {
    pub endpoint: Endpoint,
    pub listener: Box<dyn Listener>,
    pub bound: SocketAddr,
    /// The host and port that clients are told.
    pub advertised: (String, u16),
}

/// The main listener comes first.
pub async fn bind_kafka(config: &Config, host: &Host) -> Result<Vec<KafkaListener>, NodeError> {
    let mut listeners = Vec::new();
    for endpoint in config.endpoints() {
        let (option, advertise_option) = match endpoint.name.is_empty() {
            true => (NodeOption::Listen, NodeOption::Advertise.to_string()),
            false => (NodeOption::Listener, format!("advertise= in its {}", NodeOption::Listener)),
        };
        let network = host.network_under(&endpoint.tls);
        let (listener, bound) = bind(&*network, option, &endpoint.listen).await?;
        let advertised = match endpoint.advertise.clone() {
            Some(advertised) => advertised,
            None => (reachable(bound, advertise_option)?.ip().to_string(), bound.port()),
        };
        listeners.push(KafkaListener { endpoint, listener, bound, advertised });
    }
    Ok(listeners)
}

pub async fn bind_http(address: &str) -> Result<(TcpListener, SocketAddr), NodeError> {
    let refused = |error| NodeError::listen(NodeOption::HttpListen, address, error);
    let listener = TcpListener::bind(address).await.map_err(refused)?;
    let bound = listener.local_addr().map_err(refused)?;
    Ok((listener, bound))
}

/// Also returns the address that other nodes are told. A node that takes no peers has neither.
pub async fn bind_peers(
    config: &Config,
    network: &dyn Network,
) -> Result<(Option<Box<dyn Listener>>, Option<String>), NodeError> {
    let Some(address) = &config.peer_listen else {
        return Ok((None, config.peer_advertise.clone()));
    };
    let (listener, bound) = bind(network, NodeOption::PeerListen, address).await?;
    let advertised = match &config.peer_advertise {
        Some(advertised) => advertised.clone(),
        None => reachable(bound, NodeOption::PeerAdvertise)?.to_string(),
    };
    Ok((Some(listener), Some(advertised)))
}

async fn bind(
    network: &dyn Network,
    option: NodeOption,
    address: &str,
) -> Result<(Box<dyn Listener>, SocketAddr), NodeError> {
    let bound = network.listen(address).await;
    let bound = bound.and_then(|listener| listener.address().map(|address| (listener, address)));
    bound.map_err(|error| NodeError::listen(option, address, error))
}

/// Returns the address to advertise. A wildcard address is an error, since nobody can connect to
/// it.
fn reachable(bound: SocketAddr, option: impl std::fmt::Display) -> Result<SocketAddr, NodeError> {
    match bound.ip().is_unspecified() {
        true => Err(NodeError(format!(
            "others can't connect to {bound}: say where they can with {option}"
        ))),
        false => Ok(bound),
    }
}
