//! Keeping in touch with one peer: connect, ping until it falls silent, and connect again.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_segment::NodeId;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout};

use super::line::Line;
use super::message::{Claim, Request, Response};
use super::{Mesh, SILENCE_MAX};
use crate::{GroupId, ReplicaId};

const REDIAL: Duration = Duration::from_millis(250);

pub struct Peer {
    address: String,
    /// Present while the peer is live.
    pub session: Option<Session>,
    redial: Arc<Notify>,
    task: AbortHandle,
}

pub struct Session {
    pub id: ReplicaId,
    pub control: Arc<Line>,
    pub bulk: Arc<Line>,
    pub since: Instant,
    /// When the last ping that was answered went out.
    pub asked_at: Instant,
    pub leaving: bool,
    pub full: bool,
    pub claims: BTreeMap<GroupId, Claim>,
}

impl Mesh {
    /// Keeps in touch with `node` from now on. A live peer keeps the address that it is live at.
    pub fn introduce(self: &Arc<Self>, node: NodeId, address: &str) {
        if node == self.me.node || address.is_empty() {
            return;
        }
        let mut peers = self.peers.write();
        let peer = peers.entry(node).or_insert_with(|| {
            let redial = Arc::new(Notify::new());
            let task =
                tokio::spawn(self.clone().keep_in_touch(node, redial.clone())).abort_handle();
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
            self.announce_peers();
        }
    }

    async fn keep_in_touch(self: Arc<Self>, node: NodeId, redial: Arc<Notify>) {
        loop {
            let Some(address) = self.peers.read().get(&node).map(|peer| peer.address.clone())
            else {
                return;
            };
            let Err(error) = self.converse(node, &address).await;
            let session = self.peers.write().get_mut(&node).and_then(|peer| peer.session.take());
            match session {
                None => tracing::debug!(%node, address, %error, "can't reach a peer"),
                Some(Session { leaving: true, .. }) => tracing::info!(%node, "a peer has stopped"),
                Some(_) => tracing::warn!(%node, address, %error, "lost a peer"),
            }
            match session {
                Some(_) => self.announce_peers(),
                None => drop(timeout(REDIAL, redial.notified()).await),
            }
        }
    }

    async fn converse(&self, node: NodeId, address: &str) -> io::Result<Infallible> {
        let both = async { tokio::try_join!(Line::open(self, address), Line::open(self, address)) };
        let ((control, hello, control_driver), (bulk, _, bulk_driver)) =
            timeout(SILENCE_MAX, both).await??;
        if hello.id.node != node || !self.is_member(&hello) {
            return Err(io::Error::other("another node or another cluster answers there"));
        }
        // Bulk data has a task of its own, so that a ping never waits behind it.
        let mut bulk_task = tokio::task::JoinSet::new();
        bulk_task.spawn(bulk_driver);
        let pings = async {
            loop {
                let asked_at = Instant::now();
                let Response::Pong { claims, leaving, full } =
                    timeout(SILENCE_MAX, control.ask(&Request::Ping)).await??
                else {
                    return Err(io::ErrorKind::InvalidData.into());
                };
                let mut peers = self.peers.write();
                let peer = peers.get_mut(&node).ok_or(io::ErrorKind::NotFound)?;
                let news = peer.session.as_ref().is_none_or(|session| session.leaving != leaving);
                let session = peer.session.get_or_insert_with(|| {
                    let (control, bulk, claims) = (control.clone(), bulk.clone(), BTreeMap::new());
                    Session {
                        id: hello.id,
                        control,
                        bulk,
                        since: asked_at,
                        asked_at,
                        leaving,
                        full,
                        claims,
                    }
                });
                (session.asked_at, session.leaving, session.full) = (asked_at, leaving, full);
                for (group, claim) in &claims {
                    match claim {
                        Some(claim) => session.claims.insert(*group, claim.clone()),
                        None => session.claims.remove(group),
                    };
                }
                drop(peers);
                claims
                    .iter()
                    .filter_map(|(group, _)| self.replica(*group))
                    .for_each(|it| it.call_attention());
                if news {
                    self.announce_peers();
                } else if !claims.is_empty() {
                    self.claim_changes.notify_waiters();
                }
            }
        };
        tokio::select! {
            biased;
            error = control_driver => Err(error),
            ended = bulk_task.join_next() => Err(ended.and_then(Result::ok).unwrap_or(io::ErrorKind::Other.into())),
            failed = pings => failed,
        }
    }

    fn announce_peers(&self) {
        self.changes.send_replace(());
        self.claim_changes.notify_waiters();
    }
}
