//! This node's view of the others: who is live, who leads what, and the connections to them.
//!
//! A node dials each peer three times, for pings, for control and for bulk data, however many groups
//! they share. A peer is live only while this node's own pings come back, so it is reachable both ways.

mod dialer;
mod inbound;
mod line;
mod message;
mod peer;
mod progress;
mod pulse;
mod version;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use esker_host::network::{Buffers, Network};
use esker_segment::{ClusterId, NodeId, Term};
use futures::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::{GroupId, Replica, ReplicaId};
use line::Line;
use message::Request;
use peer::{Peer, Session};
use pulse::{Pulse, Untold};
use version::VersionCheck;

pub use dialer::Dialer;
pub use message::{Claim, Hello};
pub(crate) use message::{RaftRequest, Response};
pub use progress::Progress;

/// The largest message: an append that ends with the largest batch, or a snapshot.
const MESSAGE_BYTES_MAX: usize = 256 << 20;
const INBOUND_BYTES_MAX: usize = 128 << 20;
/// A peer that takes longer to connect or to answer a ping is taken for gone.
const SILENCE_MAX: Duration = Duration::from_millis(1500);
/// A call to an address has no pings beside it, and a host that loses power says nothing.
const CALL_TIME_MAX: Duration = Duration::from_secs(15);
/// A leader counts only on answers to pings younger than this. It is less than [`SILENCE_MAX`], so
/// a leader that was paused has stopped serving before the others miss it.
const FRESH: Duration = Duration::from_millis(1400);

/// Answers what the layer above sends between nodes. It is called for strangers too, which is how
/// they join.
pub trait Service: Send + Sync + 'static {
    fn call(self: Arc<Self>, from: Hello, request: Bytes) -> BoxFuture<'static, Bytes>;
}

/// The live node with the highest claim to a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    pub node: NodeId,
    pub term: Term,
    pub in_sync: Vec<NodeId>,
}

pub struct Mesh {
    network: Arc<dyn Network>,
    buffers: Arc<Buffers>,
    pulse: Pulse,
    versions: VersionCheck,
    me: ReplicaId,
    address: String,
    cluster: OnceLock<ClusterId>,
    service: OnceLock<Weak<dyn Service>>,
    leaving: AtomicBool,
    full: AtomicBool,
    catalog_is_held: AtomicBool,
    progress: Mutex<progress::Tracker>,
    pub(crate) elections: std::sync::atomic::AtomicU64,
    peers: RwLock<BTreeMap<NodeId, Peer>>,
    replicas: RwLock<BTreeMap<GroupId, Arc<Replica>>>,
    claims: Mutex<Claims>,
    /// Fires when a peer comes or goes, or a node starts to leave.
    changes: watch::Sender<()>,
    /// Fires when any claim changes.
    claim_changes: Notify,
}

/// This node's claims, and what each peer that pings it has yet to hear.
#[derive(Default)]
struct Claims {
    own: BTreeMap<GroupId, Claim>,
    listeners: Vec<Weak<Untold>>,
}

impl Mesh {
    /// `address` is where peers reach this node. It is empty for a node that takes none. Pings run
    /// on `pulse`, where nothing may block.
    pub fn new(
        network: Arc<dyn Network>,
        pulse: Handle,
        me: ReplicaId,
        address: String,
    ) -> Arc<Mesh> {
        Arc::new(Mesh {
            network,
            buffers: Buffers::new(MESSAGE_BYTES_MAX, INBOUND_BYTES_MAX),
            pulse: Pulse::new(pulse),
            versions: VersionCheck::default(),
            me,
            address,
            cluster: OnceLock::new(),
            service: OnceLock::new(),
            leaving: AtomicBool::new(false),
            full: AtomicBool::new(false),
            catalog_is_held: AtomicBool::new(false),
            progress: Mutex::default(),
            elections: 0.into(),
            peers: RwLock::default(),
            replicas: RwLock::default(),
            claims: Mutex::default(),
            changes: watch::Sender::new(()),
            claim_changes: Notify::new(),
        })
    }

    pub fn me(&self) -> ReplicaId {
        self.me
    }

    /// Whether other nodes can reach this one. If not, it is alone in every group.
    pub fn takes_peers(&self) -> bool {
        !self.address.is_empty()
    }

    /// Names this node's cluster. From then on, only its members are peers.
    pub fn enter(&self, cluster: ClusterId) {
        self.cluster.get_or_init(|| cluster);
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster.get().copied()
    }

    pub fn set_service(&self, service: Weak<dyn Service>) {
        self.service.get_or_init(|| service);
    }

    /// Has every leader here hand over, and keeps the lead away from this node from now on.
    pub fn leave(&self) {
        self.leaving.store(true, Ordering::SeqCst);
        self.changes.send_replace(());
    }

    /// Tells the peers whether this node's disk is full. Returns what they were told before.
    pub fn set_full(&self, full: bool) -> bool {
        self.full.swap(full, Ordering::Relaxed)
    }

    /// While the catalog is held, this node's replica of it takes no proposals, even if it leads.
    pub fn hold_catalog(&self, is_held: bool) {
        self.catalog_is_held.store(is_held, Ordering::SeqCst);
    }

    pub(crate) fn is_held(&self, group: GroupId) -> bool {
        group == GroupId::Catalog && self.catalog_is_held.load(Ordering::SeqCst)
    }

    /// How often this node has become a group's leader, first terms aside.
    pub fn elections(&self) -> u64 {
        self.elections.load(Ordering::Relaxed)
    }

    /// The live peers whose disks are full.
    pub fn full_peers(&self) -> Vec<NodeId> {
        let peers = self.peers.read();
        let full = peers.iter().filter(|(_, peer)| peer.session.as_ref().is_some_and(|it| it.full));
        full.map(|(node, _)| *node).collect()
    }

    pub fn leader(&self, group: GroupId) -> Option<Leader> {
        let (peers, claims) = (self.peers.read(), self.claims.lock());
        let theirs = peers
            .iter()
            .filter_map(|(&node, peer)| Some((node, peer.session.as_ref()?.claims.get(&group)?)));
        let own = claims.own.get(&group).map(|claim| (self.me.node, claim));
        let (node, claim) = theirs.chain(own).max_by_key(|(_, claim)| claim.term)?;
        Some(Leader { node, term: claim.term, in_sync: claim.in_sync.clone() })
    }

    /// Whether a live peer claims the group in a later term.
    pub(crate) fn is_outranked(&self, group: GroupId, term: Term) -> bool {
        let peers = self.peers.read();
        let mut claims =
            peers.values().filter_map(|peer| peer.session.as_ref()?.claims.get(&group));
        claims.any(|claim| claim.term > term)
    }

    /// Returns once `holds` is true of the group's leader.
    pub async fn wait_for_leader(&self, group: GroupId, holds: impl Fn(&Leader) -> bool) -> Leader {
        loop {
            let changed = self.claim_changes.notified();
            if let Some(leader) = self.leader(group).filter(&holds) {
                return leader;
            }
            changed.await;
        }
    }

    /// The groups that this node claims.
    pub fn led(&self) -> Vec<GroupId> {
        self.claims.lock().own.keys().copied().collect()
    }

    /// The member that is live as `node`.
    pub fn live(&self, node: NodeId) -> Option<ReplicaId> {
        if node == self.me.node {
            return Some(self.me);
        }
        Some(self.peers.read().get(&node)?.session.as_ref()?.id)
    }

    pub fn is_live(&self, id: ReplicaId) -> bool {
        id == self.me || self.session(id, |_| ()).is_some()
    }

    pub fn is_leaving(&self, id: ReplicaId) -> bool {
        match id == self.me {
            true => self.leaving.load(Ordering::SeqCst),
            false => self.session(id, |session| session.leaving) == Some(true),
        }
    }

    /// Sends `request` to the [`Service`] of a live peer.
    pub async fn call(&self, node: NodeId, request: Bytes) -> io::Result<Bytes> {
        let line =
            self.live(node).and_then(|id| self.session(id, |session| session.control.clone()));
        called(line.ok_or(io::ErrorKind::NotConnected)?.ask(&Request::Call(request)).await?)
    }

    /// Asks who is at `address`.
    pub async fn probe(&self, address: &str) -> io::Result<Hello> {
        Ok(timeout(SILENCE_MAX, Line::open(self, address)).await??.1)
    }

    /// Like [`Mesh::call`], for a node that is not a member yet.
    pub async fn call_at(&self, address: &str, request: Bytes) -> io::Result<Bytes> {
        let (line, _, driver) = timeout(SILENCE_MAX, Line::open(self, address)).await??;
        let request = Request::Call(request);
        tokio::select! {
            biased;
            response = timeout(CALL_TIME_MAX, line.ask(&request)) => called(response??),
            error = driver => Err(error),
        }
    }

    pub(crate) fn live_peers(&self) -> Vec<ReplicaId> {
        self.peers.read().values().filter_map(|peer| Some(peer.session.as_ref()?.id)).collect()
    }

    /// Asks by the bulk line, since the answer may be large.
    pub(crate) async fn ask_replica(
        &self,
        group: GroupId,
        to: ReplicaId,
        request: RaftRequest,
    ) -> io::Result<Response> {
        let line = self.session(to, |session| session.bulk.clone());
        line.ok_or(io::ErrorKind::NotConnected)?.ask(&Request::Raft(group, to, request)).await
    }

    pub(crate) fn is_fresh(&self, id: ReplicaId) -> bool {
        id == self.me
            || self.session(id, |session| session.asked_at.elapsed() < FRESH) == Some(true)
    }

    pub(crate) fn live_since(&self, id: ReplicaId) -> Option<Instant> {
        self.session(id, |session| session.since)
    }

    /// Fires when a peer comes or goes.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) fn register(&self, group: GroupId, replica: Arc<Replica>) {
        self.replicas.write().insert(group, replica);
    }

    pub(crate) fn unregister(&self, group: GroupId) {
        self.replicas.write().remove(&group);
        self.set_claim(group, None);
    }

    /// Sets this node's claim to `group`, unless `replica` has been closed.
    pub(crate) fn claim(&self, replica: &Arc<Replica>, group: GroupId, claim: Option<Claim>) {
        if self.replicas.read().get(&group).is_some_and(|open| Arc::ptr_eq(open, replica)) {
            self.set_claim(group, claim);
        }
    }

    fn set_claim(&self, group: GroupId, claim: Option<Claim>) {
        let mut claims = self.claims.lock();
        if claims.own.get(&group) == claim.as_ref() {
            return;
        }
        match claim {
            Some(claim) => claims.own.insert(group, claim),
            None => claims.own.remove(&group),
        };
        for untold in claims.listeners.iter().filter_map(Weak::upgrade) {
            untold.groups.lock().insert(group);
            untold.more.notify_one();
        }
        self.claim_changes.notify_waiters();
    }

    fn replica(&self, group: GroupId) -> Option<Arc<Replica>> {
        self.replicas.read().get(&group).cloned()
    }

    fn session<T>(&self, id: ReplicaId, read: impl FnOnce(&Session) -> T) -> Option<T> {
        self.peers
            .read()
            .get(&id.node)?
            .session
            .as_ref()
            .filter(|session| session.id == id)
            .map(read)
    }

    fn hello(&self) -> Hello {
        let (cluster, address) = (self.cluster.get().copied(), self.address.clone());
        Hello {
            version: message::VERSION,
            version_min: message::VERSION_MIN,
            id: self.me,
            cluster,
            address,
            counters: self.counters_heard(),
        }
    }

    fn is_member(&self, hello: &Hello) -> bool {
        hello.cluster.is_some() && hello.cluster.as_ref() == self.cluster.get()
    }
}

fn called(response: Response) -> io::Result<Bytes> {
    match response {
        Response::Called(answer) => Ok(answer),
        _ => Err(io::ErrorKind::NotConnected.into()),
    }
}
