//! DescribeTransactions and ListTransactions.

use std::collections::{BTreeMap, BTreeSet};

use esker_coordination::shard_for;
use esker_coordination::transactions::requests::ask_here;
use esker_coordinator::groups::Pattern;
use esker_coordinator::transactions::{
    Participant, Summary, Transaction, TransactionRequest, TransactionResponse,
};
use esker_metadata::catalog::{Catalog, SHARDS};
use esker_types::RaftGroup;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use kafka_protocol::messages::{
    DescribeTransactionsRequest, DescribeTransactionsResponse, ListTransactionsRequest,
    ListTransactionsResponse, list_transactions_response,
};

use crate::broker::Broker;
use crate::responses::text;
use crate::session::Caller;

/// Kafka's transaction states. Esker does not use the last two.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "PrepareEpochFence",
    "Dead",
];

pub async fn describe(
    broker: &Broker,
    _: &Caller,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let (mut states, mut seen) = (Vec::new(), BTreeSet::new());
    for id in request.transactional_ids.iter().filter(|id| seen.insert(*id)) {
        let state = match ask_here(
            &broker.coordinators,
            shard_for(id),
            TransactionRequest::Describe { id: id.to_string() },
        )
        .await
        {
            Ok(TransactionResponse::Described(transaction)) => {
                description(&broker.cluster.catalog(), &transaction)
            }
            other => {
                let error = other.err().unwrap_or(ResponseError::CoordinatorNotAvailable);
                TransactionState::default().with_error_code(error.code())
            }
        };
        states.push(state.with_transactional_id(id.clone()));
    }
    DescribeTransactionsResponse::default().with_transaction_states(states)
}

fn description(catalog: &Catalog, transaction: &Transaction) -> TransactionState {
    let mut topics = BTreeMap::<&str, Vec<i32>>::new();
    for participant in &transaction.participants {
        if let Participant::Partition(id) = participant
            && let Some(topic) = catalog.topics.by_id(id.topic)
        {
            topics.entry(&topic.name).or_default().push(id.index);
        }
    }
    let topics = topics.into_iter().map(|(name, indexes)| {
        TopicData::default().with_topic(text(name)).with_partitions(indexes)
    });
    TransactionState::default()
        .with_transaction_state(text(transaction.progress.name()))
        .with_transaction_timeout_ms(transaction.timeout_ms as i32)
        .with_transaction_start_time_ms(transaction.begun_wall_ms)
        .with_producer_id(transaction.producer.id.into())
        .with_producer_epoch(transaction.producer.epoch)
        .with_topics(topics.collect())
}

/// Clients ask every node, so a shard without a leader must not be reported as empty.
pub async fn list(
    broker: &Broker,
    _: &Caller,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let refusal =
        |error: ResponseError| ListTransactionsResponse::default().with_error_code(error.code());
    let pattern = request.transactional_id_pattern.as_deref().filter(|it| !it.is_empty());
    let Ok(pattern) = pattern.map(Pattern::new).transpose() else {
        return refusal(ResponseError::InvalidRegularExpression);
    };
    let states: BTreeSet<_> = request.state_filters.iter().map(|it| it.as_str()).collect();
    let producers: BTreeSet<_> = request.producer_id_filters.iter().map(|it| it.0).collect();
    let now_ms = broker.cluster.host.clock.now_ms();
    let is_wanted = |it: &Summary| {
        (states.is_empty() || states.contains(it.progress.name()))
            && (producers.is_empty() || producers.contains(&it.producer_id))
            && (request.duration_filter < 0
                || now_ms.saturating_sub(it.begun_wall_ms) > request.duration_filter)
            && pattern.as_ref().is_none_or(|pattern| pattern.matches(&it.id))
    };
    let mut listed = Vec::new();
    for index in 0..SHARDS {
        if broker
            .cluster
            .transport
            .leader(RaftGroup::Shard(index))
            .is_none_or(|leader| leader.node == broker.cluster.id())
        {
            let Ok(TransactionResponse::Listed(all)) =
                ask_here(&broker.coordinators, index, TransactionRequest::List).await
            else {
                return refusal(ResponseError::CoordinatorLoadInProgress);
            };
            listed.extend(all.into_iter().filter(is_wanted).map(|it| {
                list_transactions_response::TransactionState::default()
                    .with_transactional_id(text(&it.id))
                    .with_producer_id(it.producer_id.into())
                    .with_transaction_state(text(it.progress.name()))
            }));
        }
    }
    let unknown = states.iter().filter(|state| !STATES.contains(state)).map(|state| text(state));
    ListTransactionsResponse::default()
        .with_unknown_state_filters(unknown.collect())
        .with_transaction_states(listed)
}
