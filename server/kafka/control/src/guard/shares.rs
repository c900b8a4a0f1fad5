//! The share-group APIs.

use esker_access::Operation::{Delete, Describe, Read};
use esker_access::ResourceType::{Group, Topic};
use kafka_protocol::messages::alter_share_group_offsets_response::*;
use kafka_protocol::messages::delete_share_group_offsets_response::*;
use kafka_protocol::messages::describe_share_group_offsets_response::*;
use kafka_protocol::messages::share_group_describe_response::DescribedGroup;
use kafka_protocol::messages::*;

use crate::guard::{Authorization, Check, Guarded, amend, whole, whole_at_shard, withhold};

macro_rules! of_sessions {
    ($($request:ty),*) => {$(
        /// The handler checks each partition of the session.
        impl Guarded for $request {
            fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
                let allowed = self.group_id.iter().try_for_each(|group| check.group(Read, group));
                whole(allowed, |code| Self::Response::default().with_error_code(code))
            }
        }
    )*};
}

of_sessions!(ShareFetchRequest, ShareAcknowledgeRequest);

impl Guarded for ShareGroupHeartbeatRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let mut topics = self.subscribed_topic_names.iter().flatten();
        let allowed = check.group(Read, &self.group_id);
        let allowed = allowed.and_then(|()| topics.try_for_each(|it| check.topic(Describe, it)));
        whole_at_shard(self, check, allowed)
    }
}

impl Guarded for ShareGroupDescribeRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let row = |id: &GroupId, code| {
            DescribedGroup::default().with_group_id(id.clone()).with_error_code(code)
        };
        let refused = withhold(&mut self.group_ids, |id| check.group(Describe, id), row);
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut Self::Response| {
            for group in &mut answer.groups {
                authorizer.narrow(&mut group.authorized_operations, Group, &group.group_id);
                let topics = group.members.iter().flat_map(|it| &it.assignment.topic_partitions);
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

impl Guarded for DescribeShareGroupOffsetsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let refused = withhold(
            &mut self.groups,
            |it| check.group(Describe, &it.group_id),
            |it, code| {
                DescribeShareGroupOffsetsResponseGroup::default()
                    .with_group_id(it.group_id.clone())
                    .with_error_code(code)
            },
        );
        let whole =
            self.groups.iter().filter(|it| it.topics.is_none()).map(|it| it.group_id.clone());
        let (whole, authorizer): (std::collections::BTreeSet<_>, _) =
            (whole.collect(), check.authorizer.clone());
        amend(move |answer: &mut Self::Response| {
            for group in &mut answer.groups {
                group.topics.retain(|it| {
                    !whole.contains(&group.group_id) || authorizer.shows(Topic, &it.topic_name)
                });
                for topic in &mut group.topics {
                    let Err(error) = authorizer.topic(Describe, &topic.topic_name) else {
                        continue;
                    };
                    topic.topic_id = Default::default();
                    topic
                        .partitions
                        .iter_mut()
                        .for_each(|it| (it.start_offset, it.error_code) = (-1, error.code()));
                }
            }
            answer.groups.extend(refused);
        })
    }
}

impl Guarded for AlterShareGroupOffsetsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        whole(check.group(Read, &self.group_id), |code| {
            Self::Response::default().with_error_code(code)
        })?;
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Read, &it.topic_name),
            |topic, code| {
                let answer =
                    AlterShareGroupOffsetsResponsePartition::default().with_error_code(code);
                let partitions = topic
                    .partitions
                    .iter()
                    .map(|it| answer.clone().with_partition_index(it.partition_index));
                let answer = AlterShareGroupOffsetsResponseTopic::default()
                    .with_topic_name(topic.topic_name.clone());
                answer.with_partitions(partitions.collect())
            },
        );
        amend(|answer: &mut Self::Response| {
            answer.responses.extend(refused.into_iter().filter(|_| answer.error_code == 0));
        })
    }
}

impl Guarded for DeleteShareGroupOffsetsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        whole(check.group(Delete, &self.group_id), |code| {
            Self::Response::default().with_error_code(code)
        })?;
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Read, &it.topic_name),
            |it, code| {
                DeleteShareGroupOffsetsResponseTopic::default()
                    .with_topic_name(it.topic_name.clone())
                    .with_error_code(code)
            },
        );
        amend(|answer: &mut Self::Response| {
            answer.responses.extend(refused.into_iter().filter(|_| answer.error_code == 0));
        })
    }
}
