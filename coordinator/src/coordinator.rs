//! The leader of a shard. It routes requests to groups, transactions and queues, and wakes them when
//! their deadlines come.

use std::collections::BTreeSet;

use esker_metadata::catalog::Catalog;
use kafka_protocol::ResponseError;

use crate::admin;
use crate::groups::table::Groups;
use crate::groups::{
    consumers, deleted_topics, describe, join, markers, offset_fetch, offsets, session,
};
use crate::limits::Limits;
use crate::message::request::{Request, Response};
use crate::message::transaction::TransactionResponse;
use crate::offsets_topic::stamper::Stamper;
use crate::queues::members;
use crate::queues::table::Queues;
use crate::rewind::rewind;
use crate::step::{Call, Context, Now, Step};
use crate::topics::ReadableTopics;
use crate::transactions::table::Transactions;
use esker_coordinator_state::shard::CoordinatorState;
use esker_coordinator_state::transaction::Ending;

#[derive(Debug)]
pub struct Coordinator {
    limits: Limits,
    state: CoordinatorState,
    groups: Groups,
    transactions: Transactions,
    queues: Queues,
    stamper: Stamper,
    /// The catalog whose deleted and recovered topics were last acted on.
    followed: Option<Catalog>,
}

impl Coordinator {
    /// `state` is a copy of the replicated state, with the changes of every earlier term applied.
    /// `leader_epoch` is that of the shard's partition of `__consumer_offsets`.
    pub fn new(
        mut state: CoordinatorState,
        catalog: &Catalog,
        limits: Limits,
        leader_epoch: i32,
        now: Now,
    ) -> Self {
        // Records are read only from the replicated state, so this copy does not number them.
        let stamper = Stamper::resume(state.offsets_log.take().as_ref(), leader_epoch);
        let groups = Groups::resume(&state, &limits, now);
        let transactions = Transactions::resume(&state, now);
        let queues = Queues::resume(&state, catalog, now);
        Self { limits, state, groups, transactions, queues, stamper, followed: None }
    }

    /// The decided transactions whose markers have yet to reach every participant. The driver asks
    /// a new coordinator for these.
    pub fn endings(&self) -> Vec<Ending> {
        self.state.transactions.iter().filter_map(|(id, it)| it.ending(id)).collect()
    }

    pub fn handle(&mut self, now: Now, catalog: &Catalog, call: Call, request: &Request) -> Step {
        self.step(now, catalog, |groups, transactions, queues, context| {
            match serve(groups, transactions, queues, context, call, request) {
                Ok(Some(response)) => context.reply(call.ticket, response),
                Ok(None) => {}
                Err(error) => {
                    context.reply(call.ticket, request.error_response(call.version, error))
                }
            }
        })
    }

    /// The monotonic time at which to call [`Coordinator::tick`]. Any step may change it.
    pub fn next_deadline(&self) -> Option<u64> {
        [
            self.groups.next_deadline(),
            self.transactions.next_deadline(),
            self.queues.next_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn tick(&mut self, now: Now, catalog: &Catalog) -> Step {
        self.step(now, catalog, |groups, transactions, queues, context| {
            transactions.tick(context);
            queues.tick(context);
            groups.tick(context);
        })
    }

    /// Brings `__consumer_offsets` up to date with the catalog's feature level and its deleted
    /// topics. Every other step does that too.
    pub fn follow_catalog(&mut self, now: Now, catalog: &Catalog) -> Step {
        self.step(now, catalog, |_, _, _, _| {})
    }

    /// Frees the offsets of deleted topics now, by scanning every offset. Without this call they
    /// are still hidden from clients, and are freed at their group's next expiry check.
    pub fn drop_deleted_topics(&mut self, now: Now, catalog: &Catalog) -> Step {
        self.step(now, catalog, |_, _, _, context| {
            let partitions = context.state.groups.values().flat_map(|record| record.offsets.keys());
            let topics = partitions.map(|partition| partition.topic);
            let gone: BTreeSet<_> =
                topics.filter(|id| catalog.readable_by_id(*id).is_none()).collect();
            if context.check_catalog().is_ok() {
                deleted_topics::remove_offsets(context, gone);
            }
        })
    }

    fn step(
        &mut self,
        now: Now,
        catalog: &Catalog,
        act: impl FnOnce(&mut Groups, &mut Transactions, &mut Queues, &mut Context),
    ) -> Step {
        let Self { limits, state, groups, transactions, queues, stamper, followed } = self;
        let mut context = Context { now, limits, catalog, state, step: Step::default() };
        let is_new = followed.as_ref().is_none_or(|old| old.version != catalog.version);
        if is_new && context.check_catalog().is_ok() {
            if followed.as_ref().is_none_or(|old| deleted_topics::any_since(catalog, old)) {
                deleted_topics::remove_offsets(&mut context, stamper.take_deleted_topics(catalog));
                deleted_topics::follow_set_aside(groups, &mut context);
            }
            *followed = Some(catalog.clone());
        }
        act(groups, transactions, queues, &mut context);
        stamper.stamp(&mut context);
        context.step
    }
}

fn serve(
    groups: &mut Groups,
    transactions: &mut Transactions,
    queues: &mut Queues,
    context: &mut Context,
    call: Call,
    request: &Request,
) -> Result<Option<Response>, ResponseError> {
    let version = call.version;
    Ok(Some(match request {
        Request::JoinGroup(it) => return Ok(join::join(groups, context, call, it)?.map(Into::into)),
        Request::SyncGroup(it) => {
            return Ok(session::sync(groups, context, call, it)?.map(Into::into));
        }
        Request::Heartbeat(it) => session::heartbeat(groups, context, it)?.into(),
        Request::LeaveGroup(it) => session::leave(groups, context, version, it)?.into(),
        Request::OffsetCommit(it) => offsets::commit(groups, context, version, it)?.into(),
        Request::Stage(it) => offsets::stage(groups, context, it)?.into(),
        Request::Mark(group, marker) => {
            markers::mark(context, group, *marker);
            Response::Transaction(Ok(TransactionResponse::Done))
        }
        Request::Rewind(partition, end) => {
            rewind(queues, context, *partition, *end)?;
            Response::Transaction(Ok(TransactionResponse::Done))
        }
        Request::Transaction(request) => {
            transactions.handle(context, call.ticket, request);
            return Ok(None);
        }
        Request::Queue(request) => {
            let answer =
                queues.handle(&|name| groups.get(name).is_some(), context, call.ticket, request)?;
            return Ok(answer.map(|answer| Response::Queue(Ok(answer))));
        }
        Request::ShareGroupHeartbeat(it) => {
            queues.heartbeat(&|name| groups.get(name).is_some(), context, call, it)?.into()
        }
        Request::ShareGroupDescribe(it) => {
            members::describe(Ok((&context.state.queues, context.catalog)), it).into()
        }
        Request::OffsetFetch(it) => offset_fetch::fetch(groups, context, version, it)?.into(),
        Request::OffsetDelete(it) => offsets::delete(groups, context, it)?.into(),
        Request::ListGroups(it) => admin::list(groups, context, it).into(),
        Request::DescribeGroups(it) => describe::describe(groups, version, it).into(),
        Request::DeleteGroups(it) => admin::delete(groups, queues, context, it).into(),
        Request::ConsumerGroupHeartbeat(it) => {
            consumers::heartbeat::heartbeat(groups, context, call, it)?.into()
        }
        Request::ConsumerGroupDescribe(it) => {
            consumers::describe::describe(groups, context.catalog, it).into()
        }
    }))
}
