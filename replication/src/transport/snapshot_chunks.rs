//! Sending a snapshot's machine in chunks, and putting it together again.
//!
//! A chunk is about as large as an append. So a snapshot of any size fits the limit on messages, and
//! other Raft groups' appends pass between its chunks. An attempt that fails starts again from the
//! first chunk.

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
use crate::ReplicaId;
use crate::marker::SnapshotState;
use crate::message::{RaftRequest, Request, Response, SentChunks, SnapshotId};

const CHUNK_BYTES: usize = 1 << 20;
const CHUNKS_IN_FLIGHT_MAX: usize = 4;
/// About four times a shard whose offsets all have the most metadata.
const SNAPSHOT_BYTES_MAX: u64 = 16 << 30;
/// The chunks of a snapshot are dropped if no more arrive for this long.
const IDLE_TIME_MAX: Duration = Duration::from_secs(60);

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

impl SnapshotChunks {
    /// If the machine of `image` is too large for one message, takes it out and sends it. The
    /// receiver passes the result to [`SnapshotChunks::complete`].
    pub(super) async fn send(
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
    use super::*;

    const GROUP: RaftGroup = RaftGroup::Catalog;
    const OLD: SnapshotId = SnapshotId(Term(1), 0);
    const NEW: SnapshotId = SnapshotId(Term(2), 0);

    fn machine(chunks: &SnapshotChunks, snapshot: SnapshotId, size_bytes: u64) -> Option<Bytes> {
        let sent = Some(SentChunks { snapshot, size_bytes });
        chunks.complete(GROUP, SnapshotState::default(), sent).map(|image| image.machine)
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
