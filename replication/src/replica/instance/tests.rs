use std::io;

use bytes::Bytes;
use esker_host::Threads;
use esker_host::network::Tcp;
use esker_segment::batch::Builder;
use esker_types::{Offset, Term};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::*;
use crate::marker::EntryId;
use crate::message::{RaftRequest, Response};
use crate::raft::Ballot;
use crate::replica::testing::open_partition;
use crate::transport::LocalReplica;
use crate::{Outcome, ReplicaId};

/// A partition's only replica, once it leads.
async fn open() -> (Arc<Replica>, Term) {
    let me = ReplicaId::from(1u64);
    let transport = Transport::new(
        Arc::new(Tcp),
        Threads::only_current(),
        Handle::current(),
        me,
        String::new(),
    );
    let replica = open_partition(&transport, &[me]).await;
    replica.watch_leading().wait_for(Option::is_some).await.unwrap();
    let term = replica.leading().unwrap();
    (replica, term)
}

async fn append(replica: &Arc<Replica>, term: Term, offset: i64) {
    let mut batch = Builder::new();
    batch.push(42, None, None, &[]);
    let outcome = replica.propose_batch(term, batch.finish()).await;
    assert_eq!(outcome, Ok(Outcome::Stored(Offset(offset))));
}

/// Returns how many tasks are left.
async fn await_dormancy(replica: &Replica) -> usize {
    sleep(Duration::from_secs(30)).await;
    assert!(replica.is_dormant() && !replica.has_stopped());
    assert_eq!(replica.transport.dormant_replicas(), 1);
    Handle::current().metrics().num_alive_tasks()
}

#[tokio::test(start_paused = true)]
async fn an_idle_leader_gives_up_its_tasks_and_goes_on_in_its_term() {
    let (replica, term) = open().await;
    for offset in 0..3 {
        assert_eq!(await_dormancy(&replica).await, 2, "only the driver and the journal's task run");
        replica.confirm().await.unwrap();
        assert!(replica.is_dormant());
        assert_eq!(replica.leading(), Some(term));
        append(&replica, term, offset).await;
        replica.propose_command(term, Bytes::from_static(b"command")).await.unwrap();
    }
    assert_eq!(replica.transport.wakes(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_dormant_replica_evicts_its_whole_log_and_stops_without_waking() {
    let (replica, term) = open().await;
    for offset in 0..20 {
        append(&replica, term, offset).await;
    }
    await_dormancy(&replica).await;
    let end = replica.log().end();
    replica.log().roll().unwrap();
    replica.evict(end).await.unwrap();
    let start = replica.log().start();
    assert_eq!((start, replica.transport.wakes()), (end, 0));

    append(&replica, term, 20).await;
    await_dormancy(&replica).await;
    replica.close(true).await.unwrap();
    assert!(replica.has_stopped());
    assert_eq!((replica.transport.dormant_replicas(), replica.transport.wakes()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_dormant_follower_is_elected_at_its_first_attempt() {
    let (replica, term) = open().await;
    let slots = &replica.transport.backlog.campaigns;
    let all_slots = slots.acquire_many(slots.available_permits() as u32).await.unwrap();
    let vote = Ballot(Term(term.0 + 1), ReplicaId::from(2u64), true);
    let last = EntryId::before(replica.log().end());
    let heartbeat = RaftRequest::Append { vote, after: last, commit: last, entries: Vec::new() };
    let answer = replica.answer(heartbeat, Bytes::new()).await;
    assert!(matches!(answer, Ok(Response::Appended)));
    await_dormancy(&replica).await;
    assert_eq!(replica.leading(), None);

    drop(all_slots);
    // A second attempt would begin after 200 ms.
    sleep(Duration::from_millis(150)).await;
    assert_eq!(replica.leading(), Some(Term(term.0 + 2)));
}

#[tokio::test(start_paused = true)]
async fn a_replica_keeps_its_instance_after_a_failed_sync() {
    let (replica, _) = open().await;
    replica.core.flushes.register(drop)(Err(io::Error::other("the sync has failed")));
    sleep(Duration::from_secs(30)).await;
    assert!(!replica.is_dormant());
}
