//! The consumer-group APIs.

use esker_access::CLUSTER;
use esker_access::Operation::{Delete, Describe, Read};
use esker_access::ResourceType::{Cluster, Group, Topic};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::offset_delete_response::*;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseGroup;
use kafka_protocol::messages::*;

use crate::api::find_coordinator::TRANSACTION;
use crate::api::groups::refusal;
use crate::guard::{Authorization, Check, Guarded, amend, append, whole, whole_at_shard, withhold};

macro_rules! of_members {
    ($($request:ty),*) => {$(
        impl Guarded for $request {
            fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
                whole_at_shard(self, check, check.group(Read, &self.group_id))
            }
        }
    )*};
}

of_members!(JoinGroupRequest, SyncGroupRequest, HeartbeatRequest, LeaveGroupRequest);

/// The coordinator limits a subscription pattern to the topics that the member may describe.
impl Guarded for ConsumerGroupHeartbeatRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let mut topics = self.subscribed_topic_names.iter().flatten();
        let allowed = check.group(Read, &self.group_id);
        let allowed = allowed.and_then(|()| topics.try_for_each(|it| check.topic(Describe, it)));
        whole_at_shard(self, check, allowed)
    }
}

impl Guarded for FindCoordinatorRequest {
    fn guard(&mut self, check: &Check) -> Authorization<FindCoordinatorResponse> {
        let may_find = |key: &str| match self.key_type {
            TRANSACTION => check.transaction(Describe, key),
            _ => check.group(Describe, key),
        };
        if check.version < 4 {
            let nobody =
                FindCoordinatorResponse::default().with_node_id(BrokerId(-1)).with_port(-1);
            return whole(may_find(&self.key), |code| nobody.with_error_code(code));
        }
        let nobody = Coordinator::default().with_node_id(BrokerId(-1)).with_port(-1);
        let refused = withhold(
            &mut self.coordinator_keys,
            |key| may_find(key),
            |key, code| nobody.clone().with_key(key.clone()).with_error_code(code),
        );
        append(refused, |answer| &mut answer.coordinators)
    }
}

impl Guarded for OffsetCommitRequest {
    fn guard(&mut self, check: &Check) -> Authorization<OffsetCommitResponse> {
        whole_at_shard(self, check, check.group(Read, &self.group_id))?;
        let denied =
            withhold(&mut self.topics, |it| check.topic(Read, &it.name), |it, _| it.clone());
        let denied = OffsetCommitRequest::default().with_topics(denied);
        let refused = refusal(denied, check.version, ResponseError::TopicAuthorizationFailed);
        match self.topics.is_empty() && !refused.topics.is_empty() {
            true => Err(refused),
            false => append(refused.topics, |answer| &mut answer.topics),
        }
    }
}

/// The response has twin types for the same fields, before and from version 8.
macro_rules! hide_offsets {
    ($authorizer:expr, $topics:expr, $asked_for_all:expr) => {
        $topics.retain_mut(|topic| {
            if $asked_for_all {
                return $authorizer.shows(Topic, &topic.name);
            }
            if let Err(error) = $authorizer.topic(Describe, &topic.name) {
                for it in &mut topic.partitions {
                    (it.committed_offset, it.committed_leader_epoch) = (-1, -1);
                    (it.metadata, it.error_code) = (Some("".into()), error.code());
                }
            }
            true
        })
    };
}

impl Guarded for OffsetFetchRequest {
    fn guard(&mut self, check: &Check) -> Authorization<OffsetFetchResponse> {
        let authorizer = check.authorizer.clone();
        if check.version < 8 {
            let allowed = check.group(Describe, &self.group_id);
            // Version 1 has no error code but those of its partitions.
            if allowed.is_err() && check.version >= 2 {
                self.topics = None;
            }
            whole_at_shard(self, check, allowed)?;
            let all = self.topics.is_none();
            return amend(move |it: &mut OffsetFetchResponse| {
                hide_offsets!(authorizer, it.topics, all)
            });
        }
        let refused = withhold(
            &mut self.groups,
            |it| check.group(Describe, &it.group_id),
            |it, code| {
                let answer = OffsetFetchResponseGroup::default().with_group_id(it.group_id.clone());
                answer.with_error_code(code)
            },
        );
        let whole = self.groups.iter().filter(|it| it.topics.is_none());
        let whole: std::collections::BTreeSet<_> = whole.map(|it| it.group_id.clone()).collect();
        amend(move |answer: &mut OffsetFetchResponse| {
            for group in &mut answer.groups {
                hide_offsets!(authorizer, group.topics, whole.contains(&group.group_id));
            }
            answer.groups.extend(refused);
        })
    }
}

impl Guarded for OffsetDeleteRequest {
    fn guard(&mut self, check: &Check) -> Authorization<OffsetDeleteResponse> {
        whole_at_shard(self, check, check.group(Delete, &self.group_id))?;
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Read, &it.name),
            |topic, code| {
                let answer = OffsetDeleteResponsePartition::default().with_error_code(code);
                let partitions = topic
                    .partitions
                    .iter()
                    .map(|it| answer.clone().with_partition_index(it.partition_index));
                let answer = OffsetDeleteResponseTopic::default().with_name(topic.name.clone());
                answer.with_partitions(partitions.collect())
            },
        );
        append(refused, |answer| &mut answer.topics)
    }
}

impl Guarded for ListGroupsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<ListGroupsResponse> {
        let (authorizer, sees_all) = (check.authorizer.clone(), check.shows(Cluster, CLUSTER));
        amend(move |answer: &mut ListGroupsResponse| {
            answer.groups.retain(|it| sees_all || authorizer.shows(Group, &it.group_id));
        })
    }
}

impl Guarded for DescribeGroupsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<DescribeGroupsResponse> {
        let denied = withhold(&mut self.groups, |id| check.group(Describe, id), |id, _| id.clone());
        let denied = DescribeGroupsRequest::default().with_groups(denied);
        let refused = refusal(denied, check.version, ResponseError::GroupAuthorizationFailed);
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut DescribeGroupsResponse| {
            for group in &mut answer.groups {
                authorizer.narrow(&mut group.authorized_operations, Group, &group.group_id);
            }
            answer.groups.extend(refused.groups);
        })
    }
}

impl Guarded for ConsumerGroupDescribeRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let row = |id: &GroupId, code| {
            let group = consumer_group_describe_response::DescribedGroup::default();
            group.with_group_id(id.clone()).with_error_code(code)
        };
        let refused = withhold(&mut self.group_ids, |id| check.group(Describe, id), row);
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut Self::Response| {
            for group in &mut answer.groups {
                authorizer.narrow(&mut group.authorized_operations, Group, &group.group_id);
                let shares =
                    group.members.iter().flat_map(|it| [&it.assignment, &it.target_assignment]);
                let topics = shares.flat_map(|share| &share.topic_partitions);
                let allowed =
                    { topics }.try_for_each(|it| authorizer.topic(Describe, &it.topic_name));
                if let Err(error) = allowed {
                    *group = row(&group.group_id, error.code());
                }
            }
            answer.groups.extend(refused);
        })
    }
}

impl Guarded for DeleteGroupsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<DeleteGroupsResponse> {
        let refused = withhold(
            &mut self.groups_names,
            |id| check.group(Delete, id),
            |id, code| {
                DeletableGroupResult::default().with_group_id(id.clone()).with_error_code(code)
            },
        );
        append(refused, |answer| &mut answer.results)
    }
}
