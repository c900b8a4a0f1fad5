//! Maintaining the connections to one peer: connect, ping until it stops answering, and reconnect.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_host::on_behalf_of;
use esker_types::NodeId;
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::session::{Peer, Session};
use super::state::{PEER_TIMEOUT, Transport};
use crate::message::{Hello, Request};

const REDIAL_DELAY: Duration = Duration::from_millis(250);
/// All connections to a peer have to be made within [`PEER_TIMEOUT`]. Further threads share these.
const BULK_CONNECTIONS_MAX: u16 = 16;

impl Transport {
    /// Keeps connections to `node` from now on. If the peer is live already, `address` is ignored.
    pub fn add_peer(self: &Arc<Self>, node: NodeId, address: &str) {
        if node == self.me.node || address.is_empty() {
            return;
        }
        let mut peers = self.peers.write();
        let peer = peers.entry(node).or_insert_with(|| {
            let redial = Arc::new(Notify::new());
            let task =
                tokio::spawn(self.clone().maintain_peer(node, redial.clone())).abort_handle();
            Peer { address: String::new(), session: None, redial, task }
        });
        if peer.session.is_none() {
            address.clone_into(&mut peer.address);
            peer.redial.notify_one();
        }
    }

    /// Stops dialling a node that has left the cluster.
    pub fn forget(&self, node: NodeId) {
        let peer = self.peers.write().remove(&node);
        if let Some(peer) = peer {
            peer.task.abort();
            self.record_lost_claims(peer.session.as_ref());
            self.announce_peers();
        }
    }

    async fn maintain_peer(self: Arc<Self>, node: NodeId, redial: Arc<Notify>) {
        loop {
            let Some(address) = self.peers.read().get(&node).map(|peer| peer.address.clone())
            else {
                return;
            };
            let Err(error) = self.run_session(node, &address).await;
            let session = self.peers.write().get_mut(&node).and_then(|peer| peer.session.take());
            self.record_lost_claims(session.as_ref());
            match session {
                None => tracing::debug!(%node, address, %error, "can't reach a peer"),
                Some(Session { leaving: true, .. }) => tracing::info!(%node, "a peer has stopped"),
                Some(_) => tracing::warn!(%node, address, %error, "lost a peer"),
            }
            match session {
                Some(_) => self.announce_peers(),
                None => drop(timeout(REDIAL_DELAY, redial.notified()).await),
            }
        }
    }

    async fn run_session(self: &Arc<Self>, node: NodeId, address: &str) -> io::Result<Infallible> {
        let dial_bulk = async |(thread, runtime)| {
            let greeting = |hello| Request::Hello(Hello { thread, ..hello });
            on_behalf_of(runtime, self.connect_as(address, &greeting, self.buffers.clone())).await
        };
        let dialling =
            Vec::from_iter((0..BULK_CONNECTIONS_MAX).zip(self.threads.all()).map(dial_bulk));
        let all = async { tokio::try_join!(self.connect(address), try_join_all(dialling)) };
        let ((control, hello, control_driver), dialled) = timeout(PEER_TIMEOUT, all).await??;
        // A name can lead to several hosts, so each connection has to reach the same replica.
        let is_one_host =
            dialled.iter().all(|(_, it, _)| (it.id, it.cluster) == (hello.id, hello.cluster));
        if hello.id.node != node || !self.is_member(&hello) || !is_one_host {
            return Err(io::Error::other("another node or another cluster answers there"));
        }
        let (mut tasks, mut bulk) = (JoinSet::new(), Vec::new());
        // Each has a task of its own, so that a vote never waits behind bulk data.
        tasks.spawn(control_driver);
        for ((connection, _, driver), runtime) in dialled.into_iter().zip(self.threads.all()) {
            tasks.spawn_on(driver, runtime);
            bulk.push(connection);
        }
        let pings = self.clone().ping(hello.id, address.to_owned(), (control, bulk));
        tasks.spawn_on(pings.map(|Err(error)| error), &self.heartbeats.runtime);
        let ended = tasks.join_next().await;
        tasks.shutdown().await;
        Err(ended.and_then(Result::ok).unwrap_or(io::ErrorKind::Other.into()))
    }

    /// A peer's claims end with its session.
    fn record_lost_claims(&self, ended: Option<&Session>) {
        if let Some(session) = ended {
            self.record_claim_changes(session.claims.keys().copied());
        }
    }

    pub(super) fn announce_peers(&self) {
        self.changes.send_replace(());
        self.claim_changes.notify_waiters();
    }
}
