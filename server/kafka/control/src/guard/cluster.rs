//! The APIs about the cluster as a whole.

use esker_access::CLUSTER;
use esker_access::Operation::{Alter, AlterConfigs, Describe, DescribeConfigs};
use esker_access::ResourceType::Cluster;
use esker_security::Authorizer;
use kafka_protocol::messages::alter_partition_reassignments_response::*;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::DeleteAclsFilterResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::DescribeUserScramCredentialsResult;
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::*;

use crate::api::quotas;
use crate::guard::{Authorization, Check, Guarded, amend, whole};

pub(crate) fn narrow(authorizer: &Authorizer, operations: &mut i32) {
    authorizer.narrow(operations, Cluster, CLUSTER);
    if !authorizer.shows(Cluster, CLUSTER) {
        *operations &= i32::MIN;
    }
}

/// A client needs the brokers' addresses before it can do anything.
impl Guarded for DescribeClusterRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let authorizer = check.authorizer.clone();
        amend(move |it: &mut Self::Response| {
            narrow(&authorizer, &mut it.cluster_authorized_operations)
        })
    }
}

/// Guards requests that pass or fail as a whole. The expression after the arrow builds the error
/// response from its code.
macro_rules! of_cluster {
    ($($request:ty: $operation:ident => $refusal:expr;)*) => {$(
        impl Guarded for $request {
            fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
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
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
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
