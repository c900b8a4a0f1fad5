//! The APIs of idempotent and transactional producers.

use esker_access::Operation::{Describe, IdempotentWrite, Read, Write};
use esker_access::ResourceType::{Topic, TransactionalId};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_transactions_response::TransactionState;
use kafka_protocol::messages::txn_offset_commit_response::*;
use kafka_protocol::messages::*;

use crate::api::transactions::partitions_response;
use crate::guard::{Authorization, Check, Guarded, amend, append, whole, withhold};

impl Guarded for InitProducerIdRequest {
    fn guard(&mut self, check: &Check) -> Authorization<InitProducerIdResponse> {
        let allowed = match &self.transactional_id {
            Some(id) => check.transaction(Write, id),
            None if check.allows_some(Write, Topic) => Ok(()),
            None => check.cluster(IdempotentWrite),
        };
        whole(allowed, |code| {
            Self::Response::default().with_producer_epoch(-1).with_error_code(code)
        })
    }
}

impl Guarded for AddPartitionsToTxnRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let allowed = check.transaction(Write, &self.v3_and_below_transactional_id);
        whole(allowed, |code| partitions_response(self, |_, _| code))?;
        if self.v3_and_below_topics.iter().all(|it| check.allows(Write, Topic, &it.name)) {
            return Ok(None);
        }
        Err(partitions_response(self, |topic, _| {
            check.topic(Write, topic).err().unwrap_or(ResponseError::OperationNotAttempted).code()
        }))
    }
}

impl Guarded for AddOffsetsToTxnRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let allowed = check.transaction(Write, &self.transactional_id);
        let allowed = allowed.and_then(|()| check.group(Read, &self.group_id));
        whole(allowed, |code| Self::Response::default().with_error_code(code))
    }
}

impl Guarded for EndTxnRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let allowed = check.transaction(Write, &self.transactional_id);
        whole(allowed, |code| Self::Response::default().with_error_code(code))
    }
}

impl Guarded for TxnOffsetCommitRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let allowed = check.transaction(Write, &self.transactional_id);
        let allowed = allowed.and_then(|()| check.group(Read, &self.group_id));
        let refused = withhold(
            &mut self.topics,
            |it| allowed.and_then(|()| check.topic(Read, &it.name)),
            |topic, code| {
                let answer = TxnOffsetCommitResponsePartition::default().with_error_code(code);
                let partitions = topic
                    .partitions
                    .iter()
                    .map(|it| answer.clone().with_partition_index(it.partition_index));
                let answer = TxnOffsetCommitResponseTopic::default().with_name(topic.name.clone());
                answer.with_partitions(partitions.collect())
            },
        );
        match self.topics.is_empty() {
            true => Err(Self::Response::default().with_topics(refused)),
            false => append(refused, |answer| &mut answer.topics),
        }
    }
}

impl Guarded for DescribeTransactionsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let refused = withhold(
            &mut self.transactional_ids,
            |id| check.transaction(Describe, id),
            |id, code| {
                TransactionState::default().with_transactional_id(id.clone()).with_error_code(code)
            },
        );
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut Self::Response| {
            for state in &mut answer.transaction_states {
                state.topics.retain(|it| authorizer.shows(Topic, &it.topic));
            }
            answer.transaction_states.extend(refused);
        })
    }
}

impl Guarded for ListTransactionsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut Self::Response| {
            answer
                .transaction_states
                .retain(|it| authorizer.shows(TransactionalId, &it.transactional_id));
        })
    }
}
