//! Opens a shard, and runs its coordinator while this node leads it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_archive::{BucketCheck, HistoryEnd, compare_with_bucket};
use esker_cluster::{Cluster, command_log};
use esker_coordinator::transactions::{Ending, TransactionRequest};
use esker_coordinator::{Call, Change, Coordinator, Limits, Now, Request, Response, Step, Ticket};
use esker_host::hand_over_if;
use esker_host::rig::planted;
use esker_metadata::catalog::SHARDS;
use esker_replication::{InitialState, PendingProposal, Replica, TargetMembership};
use esker_types::envelope::pack;
use esker_types::{RaftGroup, Term};
use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use crate::coordinators::Coordinators;
use crate::queues::maintenance;
use crate::shard::{QueuedRequest, Replicated, Requester, Shard};
use crate::transactions::markers::deliver_markers;

/// The most requests that wait for the coordinator.
const QUEUED_MAX: usize = 256;

/// No request is taken while this many proposals wait for their commits.
const COMMITTING_MAX: usize = 1024;

const RETRY: Duration = Duration::from_millis(50);

/// The results of steps that must not be seen before the steps' changes are committed.
#[derive(Default)]
struct Effects {
    replies: Vec<(Ticket, Response)>,
    /// The transactions whose markers are to be written.
    endings: Vec<Ending>,
    /// Whether `__consumer_offsets` may have new records.
    has_records: bool,
}

impl Coordinators {
    /// Opens this node's replica of a shard, and starts its background work. `target` is the
    /// members that the Raft group should have. `initial_state` is used only if the log has no
    /// entry yet.
    pub async fn open_shard(
        self: &Arc<Self>,
        index: u16,
        target: TargetMembership,
        initial_state: InitialState,
    ) -> io::Result<()> {
        let Cluster { transport, journal, tasks, .. } = &*self.cluster;
        let state = Arc::new(Replicated::default());
        let group = RaftGroup::Shard(index);
        let replica = Replica::open(
            transport,
            journal,
            group,
            state.clone(),
            command_log(),
            target,
            initial_state,
        )
        .await?;
        let (queue, queued) = mpsc::channel(QUEUED_MAX);
        let closed = tasks.child_token();
        let check = BucketCheck::of(self.archive.as_deref(), Some(&replica));
        let shard = Arc::new(Shard {
            index,
            replica,
            check,
            watch: Default::default(),
            waiting_fetches: Default::default(),
            state,
            publisher: Default::default(),
            queue,
            closed: closed.clone(),
        });
        tokio::spawn(
            closed.clone().run_until_cancelled_owned(check_shard(self.clone(), shard.clone())),
        );
        tokio::spawn(closed.run_until_cancelled_owned(run(
            self.clone(),
            shard.clone(),
            index,
            queued,
        )));
        self.shards.write().insert(index, shard);
        Ok(())
    }
}

/// Stops the node if it leads the shard and its state is older than the bucket's copy.
async fn check_shard(coordinators: Arc<Coordinators>, shard: Arc<Shard>) {
    let Some(archive) = &coordinators.archive else { return };
    let group = RaftGroup::Shard(shard.index);
    let (replica, local) = (|| shard.replica.clone(), || HistoryEnd::at_version(shard.version()));
    match compare_with_bucket(archive, group, &shard.check, replica, local).await {
        Ok(()) => shard.check.pass(),
        Err(behind) => {
            // The current catalog may have moved the shard elsewhere. Closing the shard then
            // cancels this task while it waits here, and the node keeps running.
            coordinators.cluster.await_current_placement().await;
            coordinators
                .cluster
                .tasks
                .fail(behind.refusal(&coordinators.cluster, &format!("the groups in {group}")));
        }
    }
}

/// Runs a new coordinator for each term in which this node leads the shard, and again if a proposal
/// fails.
async fn run(
    coordinators: Arc<Coordinators>,
    shard: Arc<Shard>,
    index: u16,
    mut queued: mpsc::Receiver<QueuedRequest>,
) {
    let mut leading = shard.replica.watch_leading();
    loop {
        let term = *leading.borrow_and_update();
        shard.waiting_fetches.wake();
        let work = async {
            match term {
                Some(term) => tokio::select! {
                    biased;
                    _ = coordinate(&coordinators, &shard, term, &mut queued) => {}
                    () = maintenance::run(&coordinators, &shard, index) => {}
                },
                None => refuse_all(&mut queued).await,
            }
            // A replica whose log has failed refuses proposals at once, and still leads for a moment.
            sleep(RETRY).await;
        };
        tokio::select! {
            biased;
            _ = leading.changed() => {}
            () = work => {}
        }
    }
}

/// A request that is dropped unanswered gets NOT_COORDINATOR.
async fn refuse_all(queued: &mut mpsc::Receiver<QueuedRequest>) {
    while queued.recv().await.is_some() {}
}

/// Feeds requests and timers to the coordinator, and replicates the changes that it decides on. A
/// reply is held until every change that was proposed before it is committed. Ends when a proposal
/// fails.
async fn coordinate(
    coordinators: &Arc<Coordinators>,
    shard: &Shard,
    term: Term,
    queued: &mut mpsc::Receiver<QueuedRequest>,
) -> Option<()> {
    let propose = |changes: &[Change]| shard.replica.propose_command(term, pack(&changes).into());
    // An old catalog may have a shorter retention for offsets, or a lower limit on a queue's tries.
    tokio::select! {
        biased;
        () = coordinators.cluster.await_current_placement() => {}
        () = refuse_all(queued) => return None,
    }
    shard.check.await_serving().await;
    // Once this empty proposal is applied, so is everything that an earlier coordinator left in
    // doubt.
    propose(&[]).await.ok()?;
    shard.waiting_fetches.wake();
    let start = Instant::now();
    let now = || Now {
        monotonic_ms: start.elapsed().as_millis() as u64,
        wall_ms: coordinators.cluster.host.clock.now_ms(),
        expiry_ms: coordinators.cluster.host.clock.expiry_ms(),
    };
    let mut coordinator = Coordinator::new(
        shard.state.0.lock().coordinator.clone(),
        &coordinators.cluster.catalog(),
        limits(coordinators),
        coordinators.offsets_topic_epoch(term),
        now(),
    );

    let mut reply_senders = BTreeMap::<Ticket, oneshot::Sender<Response>>::new();
    let mut committing = VecDeque::<(PendingProposal, Effects)>::new();
    let finish = |ending| finish_transaction(coordinators, shard, ending);
    let mut finishing: FuturesUnordered<_> =
        coordinator.endings().into_iter().map(finish).collect();
    let (mut catalogs, mut topic_count) = (coordinators.cluster.catalog_group.watch(), usize::MAX);
    // The catalog may have changed while the shard had no coordinator.
    catalogs.mark_changed();
    for ticket in 0.. {
        let deadline =
            coordinator.next_deadline().map(|ms| sleep_until(start + Duration::from_millis(ms)));
        let has_room = committing.len() < COMMITTING_MAX;
        let oldest_proposal =
            OptionFuture::from(committing.front_mut().map(|(receipt, _)| receipt));
        let (mut released, mut must_confirm_leadership) = (Effects::default(), false);
        // The shard's other requests wait for a large step, but the thread's other tasks need not.
        let mut is_large = false;
        let Step { changes, replies, endings } = tokio::select! {
            biased;
            Some(committed) = oldest_proposal => {
                committed.ok()?;
                released = committing.pop_front()?.1;
                Step::default()
            }
            Some(()) = OptionFuture::from(deadline) => coordinator.tick(now(), &coordinators.cluster.catalog()),
            Some(_) = finishing.next() => Step::default(),
            _ = catalogs.changed() => {
                let catalog = coordinators.cluster.catalog();
                // Looking for deleted topics reads every offset, so it is done only when the number
                // of topics falls. The count starts at its maximum, so that the first change always
                // looks.
                let has_fewer_topics = catalog.topics.iter().len() < topic_count;
                topic_count = catalog.topics.iter().len();
                match has_fewer_topics {
                    true => coordinator.drop_deleted_topics(now(), &catalog),
                    false => coordinator.follow_catalog(now(), &catalog),
                }
            }
            asked = queued.recv(), if has_room => {
                let QueuedRequest { requester, request, reply } = asked?;
                reply_senders.insert(ticket, reply);
                // A newer leader may have staged offsets that this one has not heard of. So a marker
                // is answered only after a proposal has shown that this node still leads. So is a
                // rewind, since a newer leader may have taken commits.
                must_confirm_leadership =
                    matches!(*request, Request::Mark(..) | Request::Rewind(..));
                is_large = request.is_large();
                hand_over_if(is_large, || {
                    handle_request(coordinators, &mut coordinator, now(), ticket, &requester, &request)
                })
            }
        };
        if !changes.is_empty() || must_confirm_leadership {
            for command in Change::split_step(&changes) {
                let proposal = hand_over_if(is_large, || propose(command));
                committing.push_back((proposal, Effects::default()));
            }
        }
        // This step saw the changes of every uncommitted proposal, so its effects wait for the
        // newest of those. If there is none, they are released now.
        let newest_proposal = committing.back_mut().filter(|_| !planted("answer-before-commit"));
        let effects = newest_proposal.map_or(&mut released, |(_, effects)| effects);
        effects.replies.extend(replies);
        effects.endings.extend(endings);
        effects.has_records |= changes.iter().any(Change::concerns_groups);
        if released.has_records {
            shard.waiting_fetches.wake();
        }
        finishing.extend(released.endings.into_iter().map(finish));
        for (ticket, response) in released.replies {
            reply_senders.remove(&ticket).and_then(|reply| reply.send(response).ok());
        }
    }
    None
}

fn handle_request(
    coordinators: &Coordinators,
    coordinator: &mut Coordinator,
    now: Now,
    ticket: Ticket,
    requester: &Requester,
    request: &Request,
) -> Step {
    let principal = &requester.principal;
    let call = Call {
        ticket,
        version: requester.version,
        client_id: &requester.client_id,
        client_host: &format!("/{}", principal.actor.address),
        restricted: principal.is_restricted.then_some(&principal.actor),
        random: coordinators.cluster.host.random.u128(),
    };
    coordinator.handle(now, &coordinators.cluster.catalog(), call, request)
}

fn limits(coordinators: &Coordinators) -> Limits {
    let initial_rebalance_delay_ms =
        coordinators.config.group_initial_rebalance_delay.as_millis() as u64;
    Limits {
        initial_rebalance_delay_ms,
        shard_groups_max: coordinators.config.groups_max.div_ceil(SHARDS.into()),
        group_members_max: coordinators.config.group_members_max,
        ..Limits::default()
    }
}

/// Writes a transaction's markers, and then tells the coordinator that the transaction is complete.
async fn finish_transaction(coordinators: &Arc<Coordinators>, shard: &Shard, ending: Ending) {
    deliver_markers(coordinators, &ending).await;
    let finished = TransactionRequest::Finished { id: ending.id, serial: ending.marker.serial };
    // A leader that has briefly lost contact with its followers takes no requests, but may still
    // keep its term. No new coordinator would then finish the transaction, so this one retries its
    // request to itself.
    while shard.transact(finished.clone()).await == Err(ResponseError::NotCoordinator) {
        sleep(RETRY).await;
    }
}
