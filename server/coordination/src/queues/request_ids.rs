//! Which attempts are one request. A queue's coordinator carries out each request once.
//!
//! A node sends a request again when the coordinator moves, and a client does when an answer is lost.
//! The client's attempts may reach different nodes, so each node derives the id from what it was sent.

use aws_lc_rs::digest::{SHA256, digest};
use bytes::Buf;
use esker_api_types::queue::QueueCommand;
use esker_cluster::Cluster;
use esker_coordinator::queues::{Once, RequestId, Source};
use esker_security::Authorizer;
use uuid::Uuid;

/// Makes an id for a request that only this node may repeat.
pub fn new_id(cluster: &Cluster) -> RequestId {
    RequestId(Uuid::from_u128(cluster.host.random.u128()))
}

/// Like [`new_id`].
pub fn new_request(cluster: &Cluster, source: Source) -> Once {
    Once { request: new_id(cluster), source }
}

/// A command repeats another if the principal, the queue, the fields and the client's key are the
/// same.
pub fn identify(
    cluster: &Cluster,
    authorizer: &Authorizer,
    queue: &str,
    command: &QueueCommand,
    key: Option<&str>,
) -> Once {
    let derive = |key: Option<&str>| {
        let identity = (&authorizer.principal.actor.principal, queue, command, key);
        let json = serde_json::to_vec(&identity).expect("a command holds no map");
        RequestId(Uuid::from_u128(digest(&SHA256, &json).as_ref().get_u128()))
    };
    let by_key = || if key.is_some() { derive(key) } else { new_id(cluster) };
    match command {
        // A lease can end only once, so these need no key.
        QueueCommand::Ack { .. } | QueueCommand::Nack { .. } | QueueCommand::Release { .. } => {
            Once { request: derive(None), source: Source::Worker }
        }
        QueueCommand::Pull { .. } | QueueCommand::Extend { .. } => {
            Once { request: by_key(), source: Source::Worker }
        }
        _ => Once { request: by_key(), source: Source::Operator },
    }
}
