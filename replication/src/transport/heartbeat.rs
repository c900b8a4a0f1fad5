//! Pings, by which nodes know who is live, who leads what, and what time the others have.
//!
//! Pings have a connection and a thread of their own. The threads that serve requests write files,
//! and a saturated disk can stall them for seconds. Peers must not mistake that for a dead node.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use esker_host::Clock;
use esker_host::network::{Frames, Reader, Writer};
use tokio::time::{Instant, timeout};

use super::claims::UnsentClaims;
use super::connection::PeerConnection;
use super::heartbeat_runtime::PING_HOLD;
use super::session::Session;
use super::state::{PEER_TIMEOUT, Transport};
use crate::ReplicaId;
use crate::message::{self, Request, Response};

/// A pong carries at most this many claims, and the rest follow at once.
const PONG_CLAIMS_MAX: usize = 10_000;

impl Transport {
    /// Tells the peers what `clock` shows from now on. It must be the machine's own, or one wrong
    /// clock could be counted twice.
    pub fn share_clock(&self, clock: Arc<dyn Clock>) {
        self.heartbeats.clock.get_or_init(|| clock);
    }

    /// For each live peer, a time that its clock has reached.
    pub fn peer_times_ms(&self) -> Vec<i64> {
        let peers = self.peers.read();
        let readings = peers.values().filter_map(|peer| peer.session.as_ref()?.clock);
        readings.map(|(ms, at)| ms.saturating_add(at.elapsed().as_millis() as i64)).collect()
    }

    /// Opens a session with the member `id` at its first pong, and keeps it up to date.
    pub(super) async fn ping(
        self: Arc<Self>,
        id: ReplicaId,
        address: String,
        (control, bulk): (Arc<PeerConnection>, Vec<Arc<PeerConnection>>),
    ) -> io::Result<Infallible> {
        let opening =
            self.connect_as(&address, &Request::Heartbeats, self.heartbeats.buffers.clone());
        let (connection, hello, driver) = timeout(PEER_TIMEOUT, opening).await??;
        if hello.id != id {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let (since, claims) = (Instant::now(), BTreeMap::new());
        let mut new = Some(Session {
            id,
            control,
            bulk,
            since,
            asked_at: since,
            leaving: false,
            starting: true,
            backlog_at: None,
            room_bytes: i64::MAX,
            clock: None,
            claims,
        });
        let pings = async {
            loop {
                self.heartbeats.wait_until_unstalled().await;
                let asked_at = Instant::now();
                let pong = timeout(PEER_TIMEOUT, connection.ask(&Request::Ping)).await??;
                self.handle_pong(id, new.take(), asked_at, pong)?;
            }
        };
        tokio::select! {
            biased;
            error = driver => Err(error),
            failed = pings => failed,
        }
    }

    fn handle_pong(
        &self,
        from: ReplicaId,
        new: Option<Session>,
        asked_at: Instant,
        pong: Response,
    ) -> io::Result<()> {
        let Response::Pong {
            counter,
            claims,
            leaving,
            starting,
            full,
            room_bytes,
            wall_ms,
            has_backlog,
        } = pong
        else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        self.record_peer_counter(from, counter);
        let mut peers = self.peers.write();
        let is_new = new.is_some();
        let session = peers.get_mut(&from.node).and_then(|peer| match new {
            Some(new) => Some(peer.session.insert(new)),
            None => peer.session.as_mut(),
        });
        let session = session.ok_or(io::ErrorKind::NotFound)?;
        let is_news = is_new || (session.leaving, session.starting) != (leaving, starting);
        session.asked_at = asked_at;
        session.leaving = leaving;
        session.starting = starting;
        // A node connects a moment before it begins to open its logs.
        if has_backlog || (is_new && starting) {
            session.backlog_at = Some(Instant::now());
        }
        let was_full = session.room_bytes <= 0;
        session.room_bytes = room_bytes.unwrap_or(if full { 0 } else { i64::MAX });
        let has_room_changed = was_full != (session.room_bytes <= 0);
        session.clock = wall_ms.map(|ms| (ms, Instant::now()));
        for (group, claim) in &claims {
            match claim {
                Some(claim) => session.claims.insert(*group, claim.clone()),
                None => session.claims.remove(group),
            };
        }
        drop(peers);
        self.record_claim_changes(claims.iter().map(|(group, _)| *group));
        let replicas = claims.iter().filter_map(|(group, _)| self.replica(*group));
        replicas.for_each(|replica| replica.on_claim_changed());
        if has_room_changed {
            self.announce_room();
        }
        if is_news {
            self.announce_peers();
        } else if !claims.is_empty() {
            self.claim_changes.notify_waiters();
        }
        Ok(())
    }

    /// Takes over a connection that a member has opened for its pings.
    pub(super) async fn answer_pings(
        self: Arc<Self>,
        reader: Reader,
        writer: Box<dyn Writer>,
    ) -> io::Result<Infallible> {
        let (reader, mut writer) = writer.relocate(reader)?;
        let mut frames = Frames::new(reader, self.heartbeats.buffers.clone());
        let unsent = self.listen_to_claims();
        loop {
            let (number, Request::Ping, _) = message::decode(frames.next().await?)? else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            timeout(PING_HOLD, unsent.more.notified()).await.ok();
            self.heartbeats.wait_until_unstalled().await;
            writer.send(&message::encode(number, &self.pong(&unsent), vec![])).await?;
        }
    }

    fn listen_to_claims(&self) -> Arc<UnsentClaims> {
        let (unsent, mut claims) = (Arc::new(UnsentClaims::default()), self.claims.lock());
        unsent.groups.lock().extend(claims.own.keys());
        unsent.more.notify_one();
        claims.listeners.retain(|listener| listener.strong_count() > 0);
        claims.listeners.push(Arc::downgrade(&unsent));
        unsent
    }

    fn pong(&self, unsent: &UnsentClaims) -> Response {
        let counter = self.saved_counter();
        let own = &self.claims.lock().own;
        let mut groups = unsent.groups.lock();
        let told = std::iter::from_fn(|| groups.pop_first()).take(PONG_CLAIMS_MAX);
        let claims = told.map(|group| (group, own.get(&group).cloned())).collect();
        if !groups.is_empty() {
            unsent.more.notify_one();
        }
        let room_bytes = self.room_bytes.load(Ordering::Relaxed);
        Response::Pong {
            claims,
            counter,
            leaving: self.leaving.load(Ordering::SeqCst),
            starting: self.starting.load(Ordering::SeqCst),
            has_backlog: self.backlog.exists(),
            full: room_bytes <= 0,
            room_bytes: Some(room_bytes),
            wall_ms: self.heartbeats.clock.get().map(|clock| clock.now_ms()),
        }
    }
}
