//! The [`Transport`] itself: its fields, and the queries and calls that the layers above use.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use esker_host::Threads;
use esker_host::network::{Buffers, Frames, Network};
use esker_types::{ClusterId, NodeId, RaftGroup, Term};
use futures::future::BoxFuture;
use parking_lot::{Mutex, RwLock};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{Instant, timeout};

use super::backlog::Backlog;
use super::claims::{Claims, Leader};
use super::connection::PeerConnection;
use super::handlers::{LocalReplica, Service};
use super::heartbeat_runtime::HeartbeatRuntime;
use super::progress_record::ProgressTracker;
use super::room::RoomHysteresis;
use super::session::{Peer, Session};
use super::snapshot_chunks::SnapshotChunks;
use super::throttle::Throttle;
use super::version::VersionCheck;
use crate::ReplicaId;
use crate::message::{self, Claim, Hello, RaftRequest, Request, Response};

/// The largest message: an append that ends with the largest batch.
const MESSAGE_BYTES_MAX: usize = 256 << 20;
const INBOUND_BYTES_MAX: usize = 128 << 20;
/// A shard's snapshot can take gigabytes, and is in memory for as long as it is being sent.
const SHARD_SNAPSHOTS_AT_ONCE_MAX: usize = 2;
/// A peer that takes longer to connect or to answer a ping is taken for gone.
pub(super) const PEER_TIMEOUT: Duration = Duration::from_millis(1500);
/// A call by address has no pings to detect a dead peer, and a host that loses power closes no
/// connection.
const CALL_TIME_MAX: Duration = Duration::from_secs(15);
/// A leader counts a peer towards its majority only if the last answered ping is younger than this.
/// It is less than [`PEER_TIMEOUT`], so a leader that was paused stops serving before its peers
/// declare it gone.
const FRESH_PING_AGE_MAX: Duration = Duration::from_millis(1400);

/// This node's connections to its peers, and what it knows about them.
pub struct Transport {
    network: Arc<dyn Network>,
    pub(crate) threads: Threads,
    pub(super) buffers: Arc<Buffers>,
    pub(super) heartbeats: HeartbeatRuntime,
    pub(super) versions: VersionCheck,
    pub(super) me: ReplicaId,
    address: String,
    cluster: OnceLock<ClusterId>,
    pub(super) service: OnceLock<Weak<dyn Service>>,
    pub(super) leaving: AtomicBool,
    pub(super) starting: AtomicBool,
    pub(super) room_bytes: AtomicI64,
    pub(super) usable_bytes: AtomicI64,
    pub(super) room_hysteresis: Mutex<RoomHysteresis>,
    catalog_is_held: AtomicBool,
    pub(super) progress: Mutex<ProgressTracker>,
    pub(crate) elections: AtomicU64,
    pub(crate) backlog: Backlog,
    pub(crate) dormant_replicas: AtomicU64,
    pub(crate) wakes: AtomicU64,
    pub(super) peers: RwLock<BTreeMap<NodeId, Peer>>,
    pub(super) replicas: RwLock<BTreeMap<RaftGroup, Arc<dyn LocalReplica>>>,
    pub(super) claims: Mutex<Claims>,
    /// Fires when a peer comes or goes, or a node has started or begins to leave.
    pub(super) changes: watch::Sender<()>,
    /// Fires when any claim changes.
    pub(super) claim_changes: Notify,
    /// The limits on what this node's leaders send to learners, and on what its learners receive.
    pub leader_throttle: Throttle,
    pub follower_throttle: Throttle,
    pub(crate) snapshot_chunks: Arc<SnapshotChunks>,
    pub(super) shard_snapshots: Semaphore,
}

impl Transport {
    /// `address` is where peers reach this node. It is empty for a node that takes none. Pings run
    /// on `heartbeats`, where nothing may block.
    pub fn new(
        network: Arc<dyn Network>,
        threads: Threads,
        heartbeats: Handle,
        me: ReplicaId,
        address: String,
    ) -> Arc<Transport> {
        Arc::new(Transport {
            network,
            threads,
            buffers: Buffers::new(MESSAGE_BYTES_MAX, INBOUND_BYTES_MAX),
            heartbeats: HeartbeatRuntime::new(heartbeats),
            versions: VersionCheck::default(),
            me,
            address,
            cluster: OnceLock::new(),
            service: OnceLock::new(),
            leaving: AtomicBool::new(false),
            starting: AtomicBool::new(true),
            room_bytes: AtomicI64::new(i64::MAX),
            usable_bytes: AtomicI64::new(i64::MAX),
            room_hysteresis: Mutex::default(),
            catalog_is_held: AtomicBool::new(false),
            progress: Mutex::default(),
            elections: 0.into(),
            backlog: Backlog::new(),
            dormant_replicas: 0.into(),
            wakes: 0.into(),
            peers: RwLock::default(),
            replicas: RwLock::default(),
            claims: Mutex::default(),
            changes: watch::Sender::new(()),
            claim_changes: Notify::new(),
            leader_throttle: Throttle::unlimited(),
            follower_throttle: Throttle::unlimited(),
            snapshot_chunks: Arc::default(),
            shard_snapshots: Semaphore::new(SHARD_SNAPSHOTS_AT_ONCE_MAX),
        })
    }

    pub fn me(&self) -> ReplicaId {
        self.me
    }

    /// Whether other nodes can reach this one. If not, it is alone in every Raft group.
    pub fn takes_peers(&self) -> bool {
        !self.address.is_empty()
    }

    /// Names this node's cluster. From then on, only its members are peers.
    pub fn set_cluster(&self, cluster: ClusterId) {
        self.cluster.get_or_init(|| cluster);
    }

    pub fn cluster(&self) -> Option<ClusterId> {
        self.cluster.get().copied()
    }

    pub fn set_service(&self, service: Weak<dyn Service>) {
        self.service.get_or_init(|| service);
    }

    /// Makes every leader on this node transfer its leadership, and keeps this node from leading
    /// again.
    pub fn leave(&self) {
        self.leaving.store(true, Ordering::SeqCst);
        self.changes.send_replace(());
    }

    /// Says that this node can now serve what it leads. Until then its peers hand no Raft group over
    /// to it, and it hands over those that it is elected to lead.
    pub fn finish_starting(&self) {
        if self.starting.swap(false, Ordering::SeqCst) {
            self.changes.send_replace(());
        }
    }

    /// While the catalog is held, this node's replica of it takes no proposals, even if it leads.
    pub fn hold_catalog(&self, is_held: bool) {
        self.catalog_is_held.store(is_held, Ordering::SeqCst);
    }

    pub(crate) fn is_held(&self, group: RaftGroup) -> bool {
        group == RaftGroup::Catalog && self.catalog_is_held.load(Ordering::SeqCst)
    }

    /// How many elections this node has won, not counting each Raft group's first term.
    pub fn elections(&self) -> u64 {
        self.elections.load(Ordering::Relaxed)
    }

    /// How many of this node's replicas have given up their Raft instances.
    pub fn dormant_replicas(&self) -> u64 {
        self.dormant_replicas.load(Ordering::Relaxed)
    }

    /// How many times a dormant replica has woken.
    pub fn wakes(&self) -> u64 {
        self.wakes.load(Ordering::Relaxed)
    }

    pub fn leader(&self, group: RaftGroup) -> Option<Leader> {
        let (peers, claims) = (self.peers.read(), self.claims.lock());
        let theirs = peers
            .iter()
            .filter_map(|(&node, peer)| Some((node, peer.session.as_ref()?.claims.get(&group)?)));
        let own = claims.own.get(&group).map(|claim| (self.me.node, claim));
        let (node, claim) = theirs.chain(own).max_by_key(|(_, claim)| claim.term)?;
        Some(Leader { node, term: claim.term, in_sync: claim.in_sync.clone() })
    }

    /// Whether a live peer claims the Raft group in a later term.
    pub(crate) fn is_outranked(&self, group: RaftGroup, term: Term) -> bool {
        let peers = self.peers.read();
        let mut claims =
            peers.values().filter_map(|peer| peer.session.as_ref()?.claims.get(&group));
        claims.any(|claim| claim.term > term)
    }

    /// Returns once `holds` is true of the Raft group's leader.
    pub async fn wait_for_leader(
        &self,
        group: RaftGroup,
        holds: impl Fn(&Leader) -> bool,
    ) -> Leader {
        loop {
            let changed = self.claim_changes.notified();
            if let Some(leader) = self.leader(group).filter(&holds) {
                return leader;
            }
            changed.await;
        }
    }

    /// The Raft groups that this node claims.
    pub fn led(&self) -> Vec<RaftGroup> {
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

    pub(crate) fn is_starting(&self, id: ReplicaId) -> bool {
        match id == self.me {
            true => self.starting.load(Ordering::SeqCst),
            false => self.session(id, |session| session.starting) == Some(true),
        }
    }

    /// Sends `request` to the [`Service`] of a live peer.
    pub fn call(&self, node: NodeId, request: Bytes) -> BoxFuture<'_, io::Result<Bytes>> {
        Box::pin(async move {
            let connection =
                self.live(node).and_then(|id| self.session(id, |session| session.control.clone()));
            called(
                connection.ok_or(io::ErrorKind::NotConnected)?.ask(&Request::Call(request)).await?,
            )
        })
    }

    /// Asks who is at `address`.
    pub fn probe<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Hello>> {
        Box::pin(async move { Ok(timeout(PEER_TIMEOUT, self.connect(address)).await??.1) })
    }

    /// Like [`Transport::call`], for a node that is not a member yet.
    pub fn call_at<'a>(
        &'a self,
        address: &'a str,
        request: Bytes,
    ) -> BoxFuture<'a, io::Result<Bytes>> {
        Box::pin(async move {
            let (connection, _, driver) = timeout(PEER_TIMEOUT, self.connect(address)).await??;
            let request = Request::Call(request);
            tokio::select! {
                biased;
                response = timeout(CALL_TIME_MAX, connection.ask(&request)) => called(response??),
                error = driver => Err(error),
            }
        })
    }

    /// Connects and exchanges hellos. The connection works for as long as the returned future is
    /// polled.
    pub(super) async fn connect(
        &self,
        address: &str,
    ) -> io::Result<(Arc<PeerConnection>, Hello, impl Future<Output = io::Error> + use<>)> {
        self.connect_as(address, &Request::Hello, self.buffers.clone()).await
    }

    pub(super) async fn connect_as(
        &self,
        address: &str,
        greeting: &(dyn Fn(Hello) -> Request + Sync),
        buffers: Arc<Buffers>,
    ) -> io::Result<(Arc<PeerConnection>, Hello, impl Future<Output = io::Error> + use<>)> {
        let mut socket = self.network.connect(address).await?;
        let mut frames = Frames::new(socket.reader, buffers);
        socket.writer.send(&message::encode(0, &greeting(self.hello()), vec![])).await?;
        let (_, Response::Hello(hello), _) = message::decode(frames.next().await?)? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        self.versions.check(&hello)?;
        self.check_for_rollback(&hello);
        let (connection, driver) = PeerConnection::start(socket.writer, frames);
        Ok((connection, hello, driver))
    }

    pub(crate) fn live_peers(&self) -> Vec<ReplicaId> {
        self.peers.read().values().filter_map(|peer| Some(peer.session.as_ref()?.id)).collect()
    }

    /// Asks by the bulk connection, since the answer may be large.
    pub(crate) async fn ask_replica(
        &self,
        group: RaftGroup,
        to: ReplicaId,
        request: RaftRequest,
    ) -> io::Result<Response> {
        let connection = self.session(to, |session| session.bulk_for(group).clone());
        connection.ok_or(io::ErrorKind::NotConnected)?.ask(&Request::Raft(group, to, request)).await
    }

    /// Asks by the control connection, where the question does not wait behind entries.
    pub(crate) async fn ask_briefly(
        &self,
        group: RaftGroup,
        to: ReplicaId,
        request: RaftRequest,
    ) -> io::Result<Response> {
        let connection = self.session(to, |session| session.control.clone());
        connection.ok_or(io::ErrorKind::NotConnected)?.ask(&Request::Raft(group, to, request)).await
    }

    pub(crate) fn is_fresh(&self, id: ReplicaId) -> bool {
        id == self.me
            || self.session(id, |session| session.asked_at.elapsed() < FRESH_PING_AGE_MAX)
                == Some(true)
    }

    pub(crate) fn live_since(&self, id: ReplicaId) -> Option<Instant> {
        self.session(id, |session| session.since)
    }

    /// Fires when a peer comes or goes.
    pub fn watch(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub(crate) fn register(&self, group: RaftGroup, replica: Arc<dyn LocalReplica>) {
        self.replicas.write().insert(group, replica);
    }

    pub(crate) fn unregister(&self, group: RaftGroup) {
        self.replicas.write().remove(&group);
        self.set_claim(group, None);
    }

    /// Sets this node's claim to `group`, unless `replica` has been closed.
    pub(crate) fn set_claim_of(
        &self,
        replica: &dyn LocalReplica,
        group: RaftGroup,
        claim: Option<Claim>,
    ) {
        // The lock is held throughout, or a claim could be set just after its replica was closed.
        let replicas = self.replicas.read();
        if replicas.get(&group).is_some_and(|open| std::ptr::addr_eq(Arc::as_ptr(open), replica)) {
            self.set_claim(group, claim);
        }
    }

    fn set_claim(&self, group: RaftGroup, claim: Option<Claim>) {
        let mut claims = self.claims.lock();
        if claims.own.get(&group) == claim.as_ref() {
            return;
        }
        match claim {
            Some(claim) => claims.own.insert(group, claim),
            None => claims.own.remove(&group),
        };
        claims.changes.push(group);
        for unsent in claims.listeners.iter().filter_map(Weak::upgrade) {
            unsent.groups.lock().insert(group);
            unsent.more.notify_one();
        }
        self.claim_changes.notify_waiters();
    }

    pub(super) fn replica(&self, group: RaftGroup) -> Option<Arc<dyn LocalReplica>> {
        self.replicas.read().get(&group).cloned()
    }

    pub(super) fn session<T>(&self, id: ReplicaId, read: impl FnOnce(&Session) -> T) -> Option<T> {
        self.peers
            .read()
            .get(&id.node)?
            .session
            .as_ref()
            .filter(|session| session.id == id)
            .map(read)
    }

    pub(super) fn hello(&self) -> Hello {
        let (cluster, address) = (self.cluster.get().copied(), self.address.clone());
        Hello {
            version: message::VERSION,
            version_min: message::VERSION_MIN,
            id: self.me,
            cluster,
            address,
            counters: self.counters_heard(),
            thread: 0,
        }
    }

    pub(super) fn is_member(&self, hello: &Hello) -> bool {
        hello.cluster.is_some() && hello.cluster.as_ref() == self.cluster.get()
    }
}

fn called(response: Response) -> io::Result<Bytes> {
    match response {
        Response::Called(answer) => Ok(answer),
        _ => Err(io::ErrorKind::NotConnected.into()),
    }
}
