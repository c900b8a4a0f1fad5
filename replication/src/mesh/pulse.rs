//! Pings, by which nodes know who is live, who leads what, and what time the others have.
//!
//! They have a line and a thread of their own. The threads that serve requests write files, and a
//! saturated disk holds them up for seconds, which must not pass for a node's death.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use esker_host::Clock;
use esker_host::network::{Buffers, Frames, Reader, Writer};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::line::Line;
use super::message::{self, Request, Response};
use super::peer::Session;
use super::{Mesh, SILENCE_MAX};
use crate::{GroupId, ReplicaId};

/// A ping is held this long when there is no news, which paces the peer's pings.
const PING_HOLD: Duration = Duration::from_millis(100);
/// A pong carries at most this many claims, and the rest follow at once.
const PONG_CLAIMS_MAX: usize = 10_000;
const PONG_BYTES_MAX: usize = 4 << 20;
/// A node whose other threads are held up for longer falls silent, so that its groups move.
const STALL_MAX: Duration = Duration::from_secs(10);

pub struct Pulse {
    pub runtime: Handle,
    buffers: Arc<Buffers>,
    /// When the threads that serve requests last ran.
    awake_at: Mutex<Instant>,
    clock: OnceLock<Arc<dyn Clock>>,
}

/// The claims that one peer has yet to hear.
#[derive(Default)]
pub struct Untold {
    pub groups: Mutex<BTreeSet<GroupId>>,
    pub more: Notify,
}

impl Pulse {
    pub fn new(runtime: Handle) -> Pulse {
        let buffers = Buffers::new(PONG_BYTES_MAX, PONG_BYTES_MAX);
        Pulse { runtime, buffers, awake_at: Mutex::new(Instant::now()), clock: OnceLock::new() }
    }

    /// To be run among the requests.
    pub async fn stay_awake(&self) -> Infallible {
        loop {
            *self.awake_at.lock() = Instant::now();
            sleep(STALL_MAX / 10).await;
        }
    }

    async fn await_awake(&self) {
        while self.awake_at.lock().elapsed() > STALL_MAX {
            sleep(PING_HOLD).await;
        }
    }
}

impl Mesh {
    /// Tells the peers what `clock` shows from now on. It must be the machine's own, or one wrong
    /// clock could be counted twice.
    pub fn share_clock(&self, clock: Arc<dyn Clock>) {
        self.pulse.clock.get_or_init(|| clock);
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
        (control, bulk): (Arc<Line>, Arc<Line>),
    ) -> io::Result<Infallible> {
        let opening = Line::open_as(&self, &address, Request::Pulse, self.pulse.buffers.clone());
        let (line, hello, driver) = timeout(SILENCE_MAX, opening).await??;
        if hello.id != id {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let (since, claims) = (Instant::now(), BTreeMap::new());
        let (leaving, full) = (false, false);
        let mut new = Some(Session {
            id,
            control,
            bulk,
            since,
            asked_at: since,
            leaving,
            full,
            clock: None,
            claims,
        });
        let pings = async {
            loop {
                self.pulse.await_awake().await;
                let asked_at = Instant::now();
                let pong = timeout(SILENCE_MAX, line.ask(&Request::Ping)).await??;
                self.hear(id, new.take(), asked_at, pong)?;
            }
        };
        tokio::select! {
            biased;
            error = driver => Err(error),
            failed = pings => failed,
        }
    }

    fn hear(
        &self,
        from: ReplicaId,
        new: Option<Session>,
        asked_at: Instant,
        pong: Response,
    ) -> io::Result<()> {
        let Response::Pong { counter, claims, leaving, full, wall_ms } = pong else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        self.hear_counter(from, counter);
        let (mut peers, is_new) = (self.peers.write(), new.is_some());
        let session = peers.get_mut(&from.node).and_then(|peer| match new {
            Some(new) => Some(peer.session.insert(new)),
            None => peer.session.as_mut(),
        });
        let session = session.ok_or(io::ErrorKind::NotFound)?;
        let is_news = is_new || session.leaving != leaving;
        (session.asked_at, session.leaving, session.full) = (asked_at, leaving, full);
        session.clock = wall_ms.map(|ms| (ms, Instant::now()));
        for (group, claim) in &claims {
            match claim {
                Some(claim) => session.claims.insert(*group, claim.clone()),
                None => session.claims.remove(group),
            };
        }
        drop(peers);
        let replicas = claims.iter().filter_map(|(group, _)| self.replica(*group));
        replicas.for_each(|replica| replica.call_attention());
        if is_news {
            self.announce_peers();
        } else if !claims.is_empty() {
            self.claim_changes.notify_waiters();
        }
        Ok(())
    }

    /// Takes over a line that a member has opened for its pings.
    pub(super) async fn answer_pings(
        self: Arc<Self>,
        reader: Reader,
        writer: Box<dyn Writer>,
    ) -> io::Result<Infallible> {
        let (reader, mut writer) = writer.relocate(reader)?;
        let mut frames = Frames::new(reader, self.pulse.buffers.clone());
        let untold = self.listen_to_claims();
        loop {
            let (number, Request::Ping, _) = message::decode(frames.next().await?)? else {
                return Err(io::ErrorKind::InvalidData.into());
            };
            timeout(PING_HOLD, untold.more.notified()).await.ok();
            self.pulse.await_awake().await;
            writer.send(&message::encode(number, &self.pong(&untold), vec![])).await?;
        }
    }

    fn listen_to_claims(&self) -> Arc<Untold> {
        let (untold, mut claims) = (Arc::new(Untold::default()), self.claims.lock());
        untold.groups.lock().extend(claims.own.keys());
        untold.more.notify_one();
        claims.listeners.retain(|listener| listener.strong_count() > 0);
        claims.listeners.push(Arc::downgrade(&untold));
        untold
    }

    fn pong(&self, untold: &Untold) -> Response {
        let counter = self.saved_counter();
        let own = &self.claims.lock().own;
        let mut groups = untold.groups.lock();
        let told = std::iter::from_fn(|| groups.pop_first()).take(PONG_CLAIMS_MAX);
        let claims = told.map(|group| (group, own.get(&group).cloned())).collect();
        if !groups.is_empty() {
            untold.more.notify_one();
        }
        Response::Pong {
            claims,
            counter,
            leaving: self.leaving.load(Ordering::SeqCst),
            full: self.full.load(Ordering::Relaxed),
            wall_ms: self.pulse.clock.get().map(|clock| clock.now_ms()),
        }
    }
}
