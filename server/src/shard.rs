//! One replica of a shard of groups, transactions and queues, and the coordinator that runs on its leader.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::catalog::{SHARDS, shard_of};
use esker_coordinator::groups::queues::ask::{
    Answer as QueueAnswer, Ask as QueueAsk, Errand, Settled,
};
use esker_coordinator::groups::{
    Ask, Call, Change, Coordinator, Ending, Ledger, Limits, Marker, Now, Outcome, Request,
    Response, Step, Ticket, queues,
};
use esker_host::rig::planted;
use esker_replication::{Founding, Goal, GroupId, Machine, Receipt, Replica};
use esker_segment::Term;
use esker_segment::envelope::{pack, unpack};
use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::api::Caller;
use crate::cluster::command_log;
use crate::monitor::lag;
use crate::node::Node;
use crate::queues::keeper;
use crate::rollback::{self, BucketCheck};
use crate::transactions;

const QUEUED_MAX: usize = 256;
const COMMITTING_MAX: usize = 1024;
const RETRY: Duration = Duration::from_millis(50);

/// Of a group, a queue or a transactional id.
pub fn shard_for(name: &str) -> u16 {
    shard_of(name) as u16
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    /// How many commands changed the ledger. It names the copy in the bucket.
    pub version: u64,
    pub ledger: Ledger,
}

struct Replicated(Mutex<State>);

impl Machine for Replicated {
    fn apply_command(&self, command: &[u8]) -> io::Result<Bytes> {
        let changes: Vec<Change> = unpack(command).map_err(io::Error::other)?;
        let mut state = self.0.lock();
        state.version += u64::from(!changes.is_empty());
        changes.into_iter().for_each(|change| state.ledger.apply(change));
        Ok(Bytes::new())
    }

    fn encode(&self) -> Vec<u8> {
        pack(&*self.0.lock())
    }

    fn restore(&self, state: &[u8]) -> io::Result<()> {
        *self.0.lock() = unpack(state).map_err(io::Error::other)?;
        Ok(())
    }
}

pub struct Shard {
    pub replica: Arc<Replica>,
    pub check: BucketCheck,
    pub watch: keeper::Watch,
    state: Arc<Replicated>,
    queue: mpsc::Sender<Asked>,
    closed: CancellationToken,
}

struct Asked {
    caller: Caller,
    request: Arc<Request>,
    reply: oneshot::Sender<Response>,
}

impl Shard {
    pub async fn open(
        node: &Arc<Node>,
        index: u16,
        goal: Goal,
        founding: Founding,
    ) -> io::Result<Arc<Shard>> {
        let (group, state) = (GroupId::Shard(index), Arc::new(Replicated(Mutex::default())));
        let replica = Replica::open(
            &node.mesh,
            &node.journal,
            group,
            state.clone(),
            command_log(),
            goal,
            founding,
        );
        let (queue, queued) = mpsc::channel(QUEUED_MAX);
        let closed = node.stopping.child_token();
        let replica = replica.await?;
        let shard = Arc::new(Shard {
            check: BucketCheck::of(node, Some(&replica)),
            replica,
            watch: Default::default(),
            state,
            queue,
            closed: closed.clone(),
        });
        let (checked, home) = (shard.clone(), node.clone());
        let checking = async move { rollback::check_shard(&home, &checked, index).await };
        tokio::spawn(closed.clone().run_until_cancelled_owned(checking));
        tokio::spawn(closed.run_until_cancelled_owned(run(
            node.clone(),
            shard.clone(),
            index,
            queued,
        )));
        Ok(shard)
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    pub fn version(&self) -> u64 {
        self.state.0.lock().version
    }

    /// The ledger and its version, if that is above `known`.
    pub fn ledger_after(&self, known: Option<u64>) -> Option<(u64, Vec<u8>)> {
        let state = self.state.0.lock();
        (Some(state.version) > known).then(|| (state.version, pack(&state.ledger)))
    }

    pub async fn handle(&self, caller: &Caller, request: Request) -> Response {
        let (request, (reply, response)) = (Arc::new(request), oneshot::channel());
        // These are acted on, and may store nothing, so a deposed leader must not answer them.
        let is_trusted = match &*request {
            Request::OffsetFetch(_) => true,
            Request::Transaction(ask) => ask.only_reads(),
            Request::Queue(QueueAsk::Of(_, Errand::Describe(_)) | QueueAsk::Recall(_)) => true,
            _ => false,
        };
        let serves = self.replica.leading().is_some() && self.check.allows_serving();
        if serves && (!is_trusted || self.replica.confirm().await.is_ok()) {
            let asked = Asked { caller: caller.clone(), request: request.clone(), reply };
            self.queue.send(asked).await.ok();
        } else {
            drop(reply);
        }
        response
            .await
            .unwrap_or_else(|_| request.refusal(caller.version, ResponseError::NotCoordinator))
    }

    pub async fn transact(&self, ask: Ask) -> Outcome {
        self.instruct(Request::Transaction(ask)).await
    }

    pub async fn ask_queues(&self, ask: QueueAsk) -> queues::Outcome {
        if let QueueAsk::Of(queue, Errand::Take(_)) = &ask {
            self.watch.follow(queue);
        }
        match self.handle(&Caller::node(), Request::Queue(ask)).await {
            // A later leader may have given out the leases that this one does not know.
            Response::Queue(Ok(QueueAnswer::Settled(all)))
                if all.iter().any(|it| *it != Settled::Done) =>
            {
                self.replica.confirm().await.or(Err(ResponseError::NotCoordinator))?;
                Ok(QueueAnswer::Settled(all))
            }
            Response::Queue(outcome) => self.vouch(outcome).await,
            _ => Err(ResponseError::NotCoordinator),
        }
    }

    /// Does not wait for the answer, which would wait for earlier changes to commit.
    pub async fn tell_queues(&self, ask: QueueAsk) {
        let (request, reply) = (Arc::new(Request::Queue(ask)), oneshot::channel().0);
        self.queue.send(Asked { caller: Caller::node(), request, reply }).await.ok();
    }

    pub fn with_ledger<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.state.0.lock().ledger)
    }

    pub fn has_queues(&self) -> bool {
        !self.state.0.lock().ledger.queues().is_empty()
    }

    /// Returns once the group has committed or dropped the offsets of the marker's transaction.
    pub async fn mark(&self, group: &str, marker: Marker) -> Result<(), ResponseError> {
        self.instruct(Request::Mark(group.to_owned(), marker)).await.map(drop)
    }

    /// A refusal stores nothing, and yet its client gives up. So a deposed leader must not give one.
    async fn vouch<T>(&self, outcome: Result<T, ResponseError>) -> Result<T, ResponseError> {
        let is_final = |error: &ResponseError| {
            !error.is_retriable() && *error != ResponseError::ConcurrentTransactions
        };
        if outcome.as_ref().is_err_and(is_final) {
            self.replica.confirm().await.or(Err(ResponseError::NotCoordinator))?;
        }
        outcome
    }

    async fn instruct(&self, request: Request) -> Outcome {
        match self.handle(&Caller::node(), request).await {
            Response::Transaction(outcome) => self.vouch(outcome).await,
            _ => Err(ResponseError::NotCoordinator),
        }
    }

    /// The group, producer id and serial of each set of offsets that waits for a marker.
    pub fn staged(&self) -> Vec<(String, i64, u64)> {
        let state = self.state.0.lock();
        state.ledger.staged().map(|(group, id, it)| (group.to_owned(), id, it.serial)).collect()
    }
}

/// A request that is dropped unanswered gets NOT_COORDINATOR.
async fn run(node: Arc<Node>, shard: Arc<Shard>, index: u16, mut queued: mpsc::Receiver<Asked>) {
    let mut leading = shard.replica.watch_leading();
    loop {
        let term = *leading.borrow_and_update();
        let work = async {
            match term {
                Some(term) => tokio::select! {
                    biased;
                    _ = coordinate(&node, &shard, term, &mut queued) => {}
                    () = keeper::run(&node, &shard, index) => {}
                    () = lag::run(&node, &shard, index) => {}
                },
                None => while queued.recv().await.is_some() {},
            }
            tokio::task::yield_now().await;
        };
        tokio::select! {
            biased;
            _ = leading.changed() => {}
            () = work => {}
        }
    }
}

/// Ends when a proposal fails.
async fn coordinate(
    node: &Arc<Node>,
    shard: &Shard,
    term: Term,
    queued: &mut mpsc::Receiver<Asked>,
) -> Option<()> {
    let propose = |changes: &[Change]| shard.replica.propose_command(term, pack(&changes).into());
    shard.check.await_serving().await;
    // Once this is applied, so is all that an earlier coordinator left in doubt.
    propose(&[]).await.ok()?;
    let start = Instant::now();
    let now = || Now {
        monotonic_ms: start.elapsed().as_millis() as u64,
        wall_ms: node.host.clock.now_ms(),
        expiry_ms: node.host.clock.expiry_ms(),
    };
    let initial_rebalance_delay_ms = node.config.group_initial_rebalance_delay.as_millis() as u64;
    let limits = Limits {
        initial_rebalance_delay_ms,
        shard_groups_max: node.config.limits.groups_max.div_ceil(SHARDS.into()),
        group_members_max: node.config.limits.group_members_max,
        ..Limits::default()
    };
    let mut coordinator =
        Coordinator::new(shard.state.0.lock().ledger.clone(), &node.catalog(), limits, now());

    let mut open = BTreeMap::<Ticket, oneshot::Sender<Response>>::new();
    let mut committing = VecDeque::<(Receipt, Step)>::new();
    let finish = async |ending: Ending| {
        transactions::deliver(node, &ending).await;
        let finished = Ask::Finished { id: ending.id, serial: ending.marker.serial };
        // A leader that has lost touch for a moment takes no request, and may yet keep its term.
        while shard.transact(finished.clone()).await == Err(ResponseError::NotCoordinator) {
            sleep(RETRY).await;
        }
    };
    let mut finishing: FuturesUnordered<_> =
        coordinator.endings().into_iter().map(finish).collect();
    let (mut catalogs, mut topics) = (node.cluster.watch(), usize::MAX);
    for ticket in 0.. {
        let deadline =
            coordinator.next_deadline().map(|ms| sleep_until(start + Duration::from_millis(ms)));
        let has_room = committing.len() < COMMITTING_MAX;
        let oldest = OptionFuture::from(committing.front_mut().map(|(receipt, _)| receipt));
        let (mut due, mut needs_proof) = (Step::default(), false);
        let Step { changes, replies, endings } = tokio::select! {
            biased;
            Some(committed) = oldest => {
                committed.ok()?;
                due = committing.pop_front()?.1;
                Step::default()
            }
            Some(()) = OptionFuture::from(deadline) => coordinator.tick(now(), &node.catalog()),
            Some(_) = finishing.next() => Step::default(),
            _ = catalogs.changed() => {
                let catalog = node.catalog();
                match catalog.topics.iter().len() < std::mem::replace(&mut topics, catalog.topics.iter().len()) {
                    true => coordinator.drop_deleted_topics(now(), &catalog),
                    false => Step::default(),
                }
            }
            asked = queued.recv(), if has_room => {
                let Asked { caller, request, reply } = asked?;
                open.insert(ticket, reply);
                // A later leader may have offsets staged that this one has not heard of.
                needs_proof = matches!(*request, Request::Mark(..));
                let call = Call {
                    ticket,
                    version: caller.version,
                    client_id: &caller.client_id,
                    client_host: &format!("/{}", caller.visitor.actor.address),
                    restricted: caller.visitor.is_restricted.then_some(&caller.visitor.actor),
                    random: node.host.random.u128(),
                };
                coordinator.handle(now(), &node.catalog(), call, &request)
            }
        };
        if !changes.is_empty() || needs_proof {
            committing.push_back((propose(&changes), Step::default()));
        }
        let newest = committing.back_mut().filter(|_| !planted("answer-before-commit"));
        let held = newest.map_or(&mut due, |(_, held)| held);
        held.replies.extend(replies);
        held.endings.extend(endings);
        finishing.extend(due.endings.into_iter().map(finish));
        for (ticket, response) in due.replies {
            open.remove(&ticket).and_then(|reply| reply.send(response).ok());
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Spelled out from `docs/formats.md`. The coordinator's own tests pin every kind of change.
    #[test]
    fn golden_bytes() {
        let partition = [&b"\x82\xa5topic\xc4\x10"[..], &[7; 16], b"\xa5index\x02"].concat();
        let committed = b"\x84\xa6offset\x2a\xacleader_epoch\x03\xa8metadata\xa1m\xa7wall_ms\x63";
        let commit =
            b"\x91\x81\xa6Commit\x83\xa5group\xa1g\xafcatalog_version\x05\xa7offsets\x91\x92";
        let shard = Replicated(Mutex::default());
        shard.apply_command(&[&commit[..], &partition, committed].concat()).unwrap();
        // An empty list of changes makes no new version.
        shard.apply_command(b"\x90").unwrap();

        let golden = [
            &b"\x82\xa7version\x01\xa6ledger\x83\xa6groups\x81\xa1g\x82"[..],
            b"\xaageneration\x86\xa2id\0\xadprotocol_type\xa0\xa8protocol\xa0\xa6leader\xa0",
            b"\xa7members\x80\xafsettled_wall_ms\0\xa7offsets\x81",
            &partition,
            committed,
            b"\xacoffset_count\x01\xafcatalog_version\x05",
        ]
        .concat();
        assert_eq!(shard.encode(), golden);
        let restored = Replicated(Mutex::default());
        restored.restore(&golden).unwrap();
        assert_eq!(restored.encode(), golden);
    }
}
