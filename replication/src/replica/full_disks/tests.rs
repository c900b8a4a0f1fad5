//! A follower whose state is ahead of its log, as after a leader's state or a snapshot.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_host::disk::MemoryDisk;
use esker_host::network::{Network, Tcp};
use esker_host::{Random, SystemClock, Threads};
use esker_log::Journal;
use esker_segment::Position;
use esker_segment::batch::Builder;
use esker_types::{ClusterId, NodeId, Offset, PartitionId, RaftGroup, Term};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

use super::has_released_more;
use crate::marker::{EntryId, Marker, SnapshotState};
use crate::message::{RaftRequest, Response};
use crate::raft::Ballot;
use crate::transport::LocalReplica;
use crate::{
    FlushLimits, InitialState, Replica, ReplicaId, StateMachine, TargetMembership, Transport,
    WritePolicy,
};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Tells a hang from a busy machine.
const WAIT_MAX: Duration = Duration::from_secs(50);

struct Stateless;

impl StateMachine for Stateless {
    fn apply_command(&self, _: &[u8]) -> io::Result<Bytes> {
        Ok(Bytes::new())
    }

    fn encode(&self) -> Vec<u8> {
        Vec::new()
    }

    fn restore(&self, _: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

fn id(node: i32) -> ReplicaId {
    ReplicaId { node: NodeId(node), incarnation: 1 }
}

async fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + WAIT_MAX;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(POLL_INTERVAL).await;
    }
}

fn new_transport(node: i32, address: String) -> Arc<Transport> {
    Transport::new(Arc::new(Tcp), Threads::only_current(), Handle::current(), id(node), address)
}

/// Opens the node's replica of a new partition, whose voters are the nodes from 1 to `voter_count`.
async fn open(transport: &Arc<Transport>, voter_count: i32, write_caching: bool) -> Arc<Replica> {
    let (disk, root) = (Arc::new(MemoryDisk::default()), Path::new("/data"));
    let journal = Journal::open(disk, Arc::new(SystemClock), Random::seeded(1), root).unwrap();
    let syncing = journal.clone();
    tokio::spawn(async move {
        loop {
            syncing.run_pending();
            sleep(POLL_INTERVAL).await;
        }
    });
    let group = RaftGroup::Partition(PartitionId { topic: Default::default(), index: 0 });
    let flush_limits = FlushLimits::NONE;
    let policy = WritePolicy { segment_bytes: 1 << 20, write_caching, flush_limits };
    let voters = Vec::from_iter((1..=voter_count).map(id));
    let target = TargetMembership { voters: voters.clone(), ..TargetMembership::default() };
    let initial = InitialState { voters, origin: None };
    let opening =
        Replica::open(transport, &journal, group, Arc::new(Stateless), policy, target, initial);
    opening.await.unwrap()
}

/// Three nodes, and a partition with write caching that node 1 leads. Node 3 has yet to open its
/// replica, and the leader has released the entries that it would need.
struct LateFollower {
    leader: Arc<Replica>,
    follower: Arc<Replica>,
    late_node: Arc<Transport>,
    /// The index of a committed batch that no replica has synced.
    cached_index: u64,
}

impl LateFollower {
    async fn new(late_room_bytes: i64) -> LateFollower {
        let (mut nodes, mut addresses) = (Vec::new(), Vec::<String>::new());
        for (node, room_bytes) in [(1, i64::MAX), (2, i64::MAX), (3, late_room_bytes)] {
            let listener = Tcp.listen("127.0.0.1:0").await.unwrap();
            let address = listener.address().unwrap().to_string();
            let transport = new_transport(node, address.clone());
            transport.set_cluster(ClusterId::default());
            transport.set_room(room_bytes, i64::MAX, 0);
            transport.finish_starting();
            tokio::spawn(transport.clone().serve(listener));
            for (earlier, address) in (1..).zip(&addresses) {
                transport.add_peer(NodeId(earlier), address);
            }
            nodes.push(transport);
            addresses.push(address);
        }
        let are_connected = || nodes.iter().all(|node| node.live_peers().len() == 2);
        eventually("the nodes are connected", are_connected).await;
        let leader = open(&nodes[0], 3, true).await;
        let follower = open(&nodes[1], 3, true).await;
        eventually("node 1 leads", || leader.leading().is_some()).await;

        append(&leader).await;
        let base = leader.log().end();
        leader.evict(base).await.unwrap();
        eventually("the leader purges", || leader.core.state.lock().purged == base).await;
        append(&leader).await;
        let late_node = nodes.pop().unwrap();
        let group = LateFollower { leader, follower, late_node, cached_index: base.index };
        assert_eq!(group.synced(), [false, false]);
        group
    }

    /// Whether the leader and its follower have synced the cached batch.
    fn synced(&self) -> [bool; 2] {
        [&self.leader, &self.follower].map(|it| it.log().durable_index() > self.cached_index)
    }

    /// Opens node 3's replica, and waits until its state reflects the cached batch.
    async fn await_state(&self) -> Arc<Replica> {
        let late = open(&self.late_node, 3, true).await;
        let through = || late.core.state.lock().through;
        let has_state = || through().is_some_and(|last| last.1 >= self.cached_index);
        eventually("node 3 has the state", has_state).await;
        late
    }
}

async fn append(leader: &Arc<Replica>) {
    let mut batch = Builder::new();
    batch.push(42, None, None, &[]);
    leader.propose_batch(leader.leading().unwrap(), batch.finish()).await.unwrap();
}

#[tokio::test]
async fn a_full_follower_gets_only_a_state_that_a_majority_has_synced() {
    let group = LateFollower::new(0).await;
    let late = group.await_state().await;
    assert_eq!(group.synced(), [true, true]);
    assert!(late.is_state_ahead(), "the full follower was sent entries");
}

#[tokio::test]
async fn a_snapshot_reflects_only_what_a_majority_has_synced() {
    let group = LateFollower::new(i64::MAX).await;
    group.await_state().await;
    assert_eq!(group.synced(), [true, true]);
}

#[tokio::test]
async fn a_follower_that_the_majority_needs_gets_a_snapshot_that_the_leader_has_synced() {
    let group = LateFollower::new(i64::MAX).await;
    group.follower.close(false).await.unwrap();
    group.leader.transport.forget(NodeId(2));
    let late = group.await_state().await;
    assert_eq!(group.synced(), [true, false]);
    eventually("node 3 syncs too", || late.log().durable_index() > group.cached_index).await;
}

/// A partition's only voter, which would be elected whenever it campaigned. A leader of the returned
/// term has sent it a state that reflects two entries more than its log has.
async fn open_with_state_ahead(write_caching: bool) -> (Arc<Replica>, Term) {
    let replica = open(&new_transport(1, String::new()), 1, write_caching).await;
    eventually("the replica leads", || replica.leading().is_some()).await;
    let base = replica.log().end();
    let term = Term(base.term.0 + 1);
    let through = Some(EntryId(term, base.index + 1));
    let image = SnapshotState { through, ..SnapshotState::default() };
    let state = RaftRequest::State { vote: Ballot(term, id(2), true), base, image, chunks: None };
    let answer = replica.answer(state, Bytes::new()).await;
    assert!(matches!(answer, Ok(Response::Appended)), "{answer:?}");
    (replica, term)
}

/// Sends the replica the next entry as the leader of `term`, and says that the entry is committed.
async fn send_blank(replica: &Replica, term: Term) -> Response {
    let (end, blank) = (replica.log().end(), Marker::Blank.encode());
    let request = RaftRequest::Append {
        vote: Ballot(term, id(2), true),
        after: EntryId::before(end),
        commit: Some(EntryId(term, end.index)),
        entries: vec![(term, false, blank.len() as u32)],
    };
    replica.answer(request, blank).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_replica_campaigns_only_once_its_log_has_caught_up_with_its_state() {
    for write_caching in [false, true] {
        let (replica, term) = open_with_state_ahead(write_caching).await;
        for _ in 0..2 {
            sleep(Duration::from_secs(30)).await;
            assert_eq!((replica.leading(), replica.is_state_ahead()), (None, true));
            assert!(matches!(send_blank(&replica, term).await, Response::Appended));
        }
        eventually("the replica leads again", || replica.leading() > Some(term)).await;
        assert!(!replica.is_state_ahead());
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_stops_if_a_leader_replaces_an_entry_that_its_state_reflects() {
    let (replica, term) = open_with_state_ahead(true).await;
    let answer = send_blank(&replica, Term(term.0 + 1)).await;
    assert!(matches!(answer, Response::Absent), "{answer:?}");
    eventually("the replica stops", || replica.has_stopped()).await;
}

#[tokio::test(start_paused = true)]
async fn the_entries_before_a_conflict_stay_until_a_snapshot_is_saved() {
    let replica = open(&new_transport(1, String::new()), 3, false).await;
    let (start, blank) = (replica.log().end(), Marker::Blank.encode());
    let append = RaftRequest::Append {
        vote: Ballot(Term(5), id(2), true),
        after: EntryId::before(start),
        commit: None,
        entries: vec![(Term(5), false, blank.len() as u32); 3],
    };
    let answer = replica.answer(append, blank.repeat(3).into()).await;
    assert!(matches!(answer, Ok(Response::Appended)), "{answer:?}");

    let _saving = replica.core.checkpointing.lock().await;
    let base = Position { term: Term(6), ..replica.log().end() };
    let (vote, image) = (Ballot(Term(6), id(3), true), SnapshotState::default());
    let snapshot = RaftRequest::Snapshot { vote, base, image, chunks: None };
    let installing = timeout(Duration::from_secs(5), replica.answer(snapshot, Bytes::new()));
    assert!(installing.await.is_err(), "the snapshot was saved");
    assert_eq!(replica.log().end().index, start.index + 2);
}

#[test]
fn a_compaction_pass_that_replaces_only_blocks_is_worth_a_state() {
    let at = |index| Position { index, offset: Offset(100), ..Position::default() };
    assert!(has_released_more(at(21), at(10)));
    assert!(!has_released_more(at(21), at(21)));
}
