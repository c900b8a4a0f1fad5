//! Sending a snapshot's machine in chunks, and putting it together again.
//!
//! A chunk is about as large as an append. So a snapshot of any size fits the limit on messages, and
//! other Raft groups' appends pass between its chunks. An attempt that fails starts again from the
//! first chunk. The state that a full follower is sent goes the same way.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use esker_host::rig::scaled;
use esker_types::{RaftGroup, Term};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::connection::PeerConnection;
use super::raft_network::RESPONSE_TIME_MAX;
use super::state::Transport;
use crate::ReplicaId;
use crate::marker::SnapshotState;
use crate::message::{RaftRequest, Request, Response, SentChunks, SnapshotId};

const CHUNK_BYTES: usize = 1 << 20;
const CHUNKS_IN_FLIGHT_MAX: usize = 4;
/// About four times a shard whose offsets all have the most metadata.
const SNAPSHOT_BYTES_MAX: u64 = 16 << 30;
/// The chunks of a snapshot are dropped if no more arrive for this long.
const IDLE_TIME_MAX: Duration = Duration::from_secs(60);
/// A follower gets extra time to decode and store a large snapshot, at this rate.
const INSTALL_BYTES_PER_SECOND_MIN: u64 = 8 << 20;

#[derive(Default)]
pub struct SnapshotChunks {
    next_number: AtomicU64,
    incoming: Mutex<BTreeMap<RaftGroup, Incoming>>,
}

struct Incoming {
    snapshot: SnapshotId,
    bytes: Vec<u8>,
    last_chunk_at: Instant,
}

impl Transport {
    /// Sends `image` to a replica, as the leader of `term`. `request` makes the last message, whose
    /// response is returned. The receiver passes that message's fields to
    /// [`SnapshotChunks::complete`].
    pub(crate) async fn send_image(
        &self,
        (group, to): (RaftGroup, ReplicaId),
        term: Term,
        image: SnapshotState,
        request: impl FnOnce(SnapshotState, Option<SentChunks>) -> RaftRequest,
    ) -> io::Result<Response> {
        let connection = self.session(to, |session| session.bulk_for(group).clone());
        let connection = connection.ok_or(io::ErrorKind::NotConnected)?;
        self.snapshot_chunks.send(&connection, (group, to), term, image, request).await
    }
}

impl SnapshotChunks {
    async fn send(
        &self,
        connection: &PeerConnection,
        (group, to): (RaftGroup, ReplicaId),
        term: Term,
        mut image: SnapshotState,
        request: impl FnOnce(SnapshotState, Option<SentChunks>) -> RaftRequest,
    ) -> io::Result<Response> {
        let install_time =
            Duration::from_secs(image.machine.len() as u64 / INSTALL_BYTES_PER_SECOND_MIN);
        let chunks = self.send_machine(connection, (group, to), term, &mut image).await?;
        let request = Request::Raft(group, to, request(image, chunks));
        timeout(RESPONSE_TIME_MAX + install_time, connection.ask(&request)).await?
    }

    /// If the machine of `image` is too large for one message, takes it out and sends it.
    async fn send_machine(
        &self,
        connection: &PeerConnection,
        (group, to): (RaftGroup, ReplicaId),
        term: Term,
        image: &mut SnapshotState,
    ) -> io::Result<Option<SentChunks>> {
        let chunk_bytes = scaled(CHUNK_BYTES, 512);
        if image.machine.len() <= chunk_bytes {
            return Ok(None);
        }
        let machine = std::mem::take(&mut image.machine);
        let snapshot = SnapshotId(term, self.next_number.fetch_add(1, Relaxed));
        let (mut position, mut unanswered) = (0, VecDeque::new());
        loop {
            while position < machine.len() && unanswered.len() < CHUNKS_IN_FLIGHT_MAX {
                let end = machine.len().min(position + chunk_bytes);
                let chunk = RaftRequest::SnapshotChunk { snapshot, position: position as u64 };
                let request = Request::Raft(group, to, chunk);
                let sending = connection.send(&request, vec![machine.slice(position..end)]);
                unanswered.push_back(timeout(RESPONSE_TIME_MAX, sending).await??);
                position = end;
            }
            let Some(response) = unanswered.pop_front() else { break };
            if !matches!(timeout(RESPONSE_TIME_MAX, response).await??, Response::Appended) {
                return Err(io::Error::other("the replica has refused a chunk of a snapshot"));
            }
        }
        Ok(Some(SentChunks { snapshot, size_bytes: machine.len() as u64 }))
    }

    /// Returns whether the chunk begins a snapshot, or continues the one that was begun last.
    pub fn receive(
        self: &Arc<Self>,
        group: RaftGroup,
        snapshot: SnapshotId,
        position: u64,
        chunk: &[u8],
    ) -> bool {
        let mut all = self.incoming.lock();
        if position == 0 {
            let begun = Incoming { snapshot, bytes: Vec::new(), last_chunk_at: Instant::now() };
            if all.insert(group, begun).is_none() {
                tokio::spawn(self.clone().drop_when_idle(group));
            }
        }
        let Some(incoming) = all.get_mut(&group) else { return false };
        if incoming.snapshot != snapshot
            || incoming.bytes.len() as u64 != position
            || position + chunk.len() as u64 > SNAPSHOT_BYTES_MAX
            || incoming.bytes.try_reserve(chunk.len()).is_err()
        {
            return false;
        }
        incoming.bytes.extend_from_slice(chunk);
        incoming.last_chunk_at = Instant::now();
        true
    }

    /// Puts the machine back into `image`. Returns `None` unless all of its chunks have arrived.
    pub fn complete(
        &self,
        group: RaftGroup,
        image: SnapshotState,
        chunks: Option<SentChunks>,
    ) -> Option<SnapshotState> {
        let Some(SentChunks { snapshot, size_bytes }) = chunks else { return Some(image) };
        let mut all = self.incoming.lock();
        let incoming = all.get(&group)?;
        if incoming.snapshot != snapshot || incoming.bytes.len() as u64 != size_bytes {
            return None;
        }
        Some(SnapshotState { machine: Bytes::from(all.remove(&group)?.bytes), ..image })
    }

    async fn drop_when_idle(self: Arc<Self>, group: RaftGroup) {
        loop {
            sleep(IDLE_TIME_MAX).await;
            let mut all = self.incoming.lock();
            if all.get(&group).is_none_or(|it| it.last_chunk_at.elapsed() >= IDLE_TIME_MAX) {
                all.remove(&group);
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use esker_host::network::{Buffers, Connection, Frames, Network, Tcp};
    use esker_segment::Position;

    use super::*;
    use crate::message;
    use crate::raft::Ballot;

    const GROUP: RaftGroup = RaftGroup::Catalog;
    const OLD: SnapshotId = SnapshotId(Term(1), 0);
    const NEW: SnapshotId = SnapshotId(Term(2), 0);

    fn machine(chunks: &SnapshotChunks, snapshot: SnapshotId, size_bytes: u64) -> Option<Bytes> {
        let sent = Some(SentChunks { snapshot, size_bytes });
        chunks.complete(GROUP, SnapshotState::default(), sent).map(|image| image.machine)
    }

    /// Answers one connection, whose messages may not be much larger than a chunk, until it has a
    /// whole state.
    async fn receive_state(connection: Connection) -> (SnapshotState, Connection) {
        let Connection { reader, mut writer, remote, subject } = connection;
        let mut frames = Frames::new(reader, Buffers::new(2 * CHUNK_BYTES, 16 * CHUNK_BYTES));
        let (received, mut state) = (Arc::new(SnapshotChunks::default()), None);
        while state.is_none() {
            let frame = frames.next().await.unwrap();
            let (number, request, payload) = message::decode::<Request>(frame).unwrap();
            match request {
                Request::Raft(group, _, RaftRequest::SnapshotChunk { snapshot, position }) => {
                    assert!(received.receive(group, snapshot, position, &payload));
                }
                Request::Raft(group, _, RaftRequest::State { image, chunks, .. }) => {
                    state = Some(received.complete(group, image, chunks).unwrap());
                }
                other => panic!("{other:?} was sent"),
            }
            writer.send(&message::encode(number, &Response::Appended, vec![])).await.unwrap();
        }
        (state.unwrap(), Connection { reader: frames.into_reader(), writer, remote, subject })
    }

    #[tokio::test]
    async fn a_state_that_is_larger_than_any_message_arrives_whole() {
        let listener = Tcp.listen("127.0.0.1:0").await.unwrap();
        let dialled = Tcp.connect(&listener.address().unwrap().to_string()).await.unwrap();
        let accepted = listener.accept().await.unwrap();
        let frames = Frames::new(dialled.reader, Buffers::new(CHUNK_BYTES, CHUNK_BYTES));
        let (connection, driver) = PeerConnection::start(dialled.writer, frames);
        tokio::spawn(driver);

        let machine = Vec::from_iter((0..5 * CHUNK_BYTES + 1).map(|byte| (byte % 251) as u8));
        let image = SnapshotState { machine: machine.into(), ..SnapshotState::default() };
        let (to, sender) = (ReplicaId::default(), SnapshotChunks::default());
        let (vote, base) = (Ballot(Term(1), to, true), Position::default());
        let request = |image, chunks| RaftRequest::State { vote, base, image, chunks };
        let sending = sender.send(&connection, (GROUP, to), Term(1), image.clone(), request);
        let (response, (arrived, _still_open)) = tokio::join!(sending, receive_state(accepted));
        assert!(matches!(response, Ok(Response::Appended)), "{response:?}");
        assert!(arrived == image, "another state has arrived");
    }

    #[tokio::test(start_paused = true)]
    async fn chunks_of_two_attempts_never_mix() {
        let chunks = Arc::new(SnapshotChunks::default());
        assert!(!chunks.receive(GROUP, OLD, 2, b"cd"), "its beginning is missing");
        assert!(chunks.receive(GROUP, OLD, 0, b"ab"));
        assert!(chunks.receive(GROUP, NEW, 0, b"AB"));
        assert!(!chunks.receive(GROUP, OLD, 2, b"cd"));
        assert!(!chunks.receive(GROUP, NEW, u64::MAX, b"CD"));
        assert_eq!(machine(&chunks, OLD, 2), None);
        assert_eq!(machine(&chunks, NEW, 4), None);
        assert!(chunks.receive(GROUP, NEW, 2, b"CD"));
        assert_eq!(machine(&chunks, NEW, 4), Some(Bytes::from_static(b"ABCD")));
    }

    #[tokio::test(start_paused = true)]
    async fn an_abandoned_snapshot_is_dropped_and_a_slow_one_is_not() {
        let chunks = Arc::new(SnapshotChunks::default());
        for position in 0..5 {
            assert!(chunks.receive(GROUP, NEW, position, b"a"));
            sleep(IDLE_TIME_MAX * 2 / 3).await;
        }
        sleep(2 * IDLE_TIME_MAX).await;
        assert!(chunks.incoming.lock().is_empty());
    }
}
