//! The APIs about the cluster as a whole, and Esker's own operations.

use esker_access::CLUSTER;
use esker_access::Operation::{Alter, AlterConfigs, Delete, Describe, DescribeConfigs, Write};
use esker_access::ResourceType::Cluster;
use esker_schema::operator::{Copy, Operation};
use kafka_protocol::messages::alter_partition_reassignments_response::*;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::DescribeUserScramCredentialsResult;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::*;

use super::{Check, Guarded, Ruling, amend, whole};
use crate::access::Gate;
use crate::api::quotas;
use crate::queues::orders;

/// The error is a sentence for the operator.
pub fn check_operation(gate: &Gate, operation: &Operation) -> Result<(), String> {
    let needed = match operation {
        // A copy can carry any producer's batches and markers, and move the log start.
        Operation::Copy(Copy { topic, .. }) | Operation::SealCopy { topic, .. } => {
            let verdict =
                [Write, Alter, Delete].into_iter().try_for_each(|it| gate.topic(it, topic));
            return verdict
                .map_err(|_| "this needs the rights to write, alter and delete the topic".into());
        }
        // It lists only what its gate shows.
        Operation::Queues => return Ok(()),
        Operation::Queue { queue, order, .. } => {
            let needed = orders::permission(order.into());
            return gate
                .group(needed, queue)
                .map_err(|_| format!("this needs the right to {needed} the queue"));
        }
        Operation::PreviewRetention { topic, .. } => {
            return gate
                .topic(esker_access::Operation::AlterConfigs, topic)
                .map_err(|_| "this needs the right to alter the topic's settings".into());
        }
        Operation::Lag { name } => {
            return gate
                .group(Describe, name)
                .map_err(|_| "this needs the right to describe the group".into());
        }
        Operation::TierStatus { .. } | Operation::ClusterStatus | Operation::Health => Describe,
        Operation::TierFlush { .. }
        | Operation::TierVerify { .. }
        | Operation::TierGc { .. }
        | Operation::Drain { .. }
        | Operation::Resume { .. }
        | Operation::Remove { .. }
        | Operation::Rebalance => Alter,
    };
    gate.cluster(needed).map_err(|_| format!("this needs the right to {needed} the cluster"))
}

pub(super) fn narrow(gate: &Gate, operations: &mut i32) {
    gate.narrow(operations, Cluster, CLUSTER);
    if !gate.shows(Cluster, CLUSTER) {
        *operations &= i32::MIN;
    }
}

/// A client needs the brokers' addresses before it can do anything.
impl Guarded for DescribeClusterRequest {
    fn guard(&mut self, check: &Check) -> Ruling<Self::Response> {
        let gate = check.gate.clone();
        amend(move |it: &mut Self::Response| narrow(&gate, &mut it.cluster_authorized_operations))
    }
}

/// For requests that pass or fail whole. After the arrow comes the refusal, from its code.
macro_rules! of_cluster {
    ($($request:ty: $operation:ident => $refusal:expr;)*) => {$(
        impl Guarded for $request {
            fn guard(&mut self, check: &Check) -> Ruling<Self::Response> {
                let refusal: fn(&Self, Self::Response, i16) -> Self::Response = $refusal;
                whole(check.cluster($operation), |code| refusal(self, Default::default(), code))
            }
        }
    )*};
}

of_cluster! {
    DescribeLogDirsRequest: Describe => |_, it, code| it.with_error_code(code);
    ListPartitionReassignmentsRequest: Describe => |_, it, code| it.with_error_code(code);
    ListConfigResourcesRequest: DescribeConfigs => |_, it, code| it.with_error_code(code);
    DescribeAclsRequest: Describe => |_, it, code| it.with_error_code(code);
    CreateAclsRequest: Alter => |asked, it, code| {
        let result = AclCreationResult::default().with_error_code(code);
        it.with_results(vec![result; asked.creations.len()])
    };
    DeleteAclsRequest: Alter => |asked, it, code| {
        let result = DeleteAclsFilterResult::default().with_error_code(code);
        it.with_filter_results(vec![result; asked.filters.len()])
    };
    DescribeClientQuotasRequest: DescribeConfigs => |_, it, code| {
        it.with_entries(None).with_error_code(code)
    };
    AlterClientQuotasRequest: AlterConfigs => |asked, _, _| {
        let denied = kafka_protocol::ResponseError::ClusterAuthorizationFailed;
        quotas::response(asked, std::iter::repeat(Err(denied.into())))
    };
    DescribeUserScramCredentialsRequest: Describe => |asked, it, code| {
        let result = DescribeUserScramCredentialsResult::default().with_error_code(code);
        it.with_error_code(code).with_results(vec![result; asked.users.as_ref().map_or(0, Vec::len)])
    };
    AlterUserScramCredentialsRequest: Alter => |asked, it, code| {
        let names = asked.deletions.iter().map(|it| &it.name);
        let names = names.chain(asked.upsertions.iter().map(|it| &it.name));
        let result = AlterUserScramCredentialsResult::default().with_error_code(code);
        it.with_results(names.map(|name| result.clone().with_user(name.clone())).collect())
    };
    AlterPartitionReassignmentsRequest: Alter => |asked, it, code| {
        let result = ReassignablePartitionResponse::default().with_error_code(code);
        let topics = asked.topics.iter().map(|topic| {
            let indexes = topic.partitions.iter().map(|it| it.partition_index);
            let partitions = indexes.map(|index| result.clone().with_partition_index(index));
            let answer = ReassignableTopicResponse::default().with_name(topic.name.clone());
            answer.with_partitions(partitions.collect())
        });
        it.with_error_code(code).with_responses(topics.collect())
    };
}

impl Guarded for ElectLeadersRequest {
    fn guard(&mut self, check: &Check) -> Ruling<Self::Response> {
        whole(check.cluster(Alter), |code| {
            let result = PartitionResult::default().with_error_code(code);
            let topics = self.topic_partitions.iter().flatten().map(|topic| {
                let partitions =
                    topic.partitions.iter().map(|it| result.clone().with_partition_id(*it));
                let answer = ReplicaElectionResult::default().with_topic(topic.topic.clone());
                answer.with_partition_result(partitions.collect())
            });
            let answer = Self::Response::default().with_replica_election_results(topics.collect());
            answer.with_error_code(if check.version >= 1 { code } else { 0 })
        })
    }
}
