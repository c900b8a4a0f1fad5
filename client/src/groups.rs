//! Kafka's admin calls on consumer groups and their offsets.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest,
    OffsetCommitRequest, OffsetFetchRequest,
};
use kafka_protocol::protocol::Request;

use crate::assignment::{self, Assignment, PROTOCOL_TYPE};
use crate::error::only;
use crate::{Client, Offsets, Result, check, text};

/// The member id and generation with which a client commits from outside the group.
const NON_MEMBER: (&str, i32) = ("", -1);

/// A group's offsets and their metadata, by topic and partition.
pub type Positions = BTreeMap<(String, i32), (i64, String)>;

#[derive(Clone, Debug)]
pub struct Group {
    /// Kafka's name for the group's state, such as `Stable` or `Empty`.
    pub state: String,
    pub members: Vec<GroupMember>,
}

#[derive(Clone, Debug)]
pub struct GroupMember {
    pub id: String,
    pub client_id: String,
    pub host: String,
    pub assignment: Assignment,
}

impl Client {
    /// Each group's state, by name.
    pub async fn groups(&self) -> Result<BTreeMap<String, String>> {
        self.retry(|| async {
            let mut groups = BTreeMap::new();
            for id in self.look_up(Some(&[]), false).await?.brokers.into_keys() {
                let listed = self.broker(id).await?.call(&ListGroupsRequest::default()).await?;
                check(listed.error_code, None)?;
                for group in listed.groups {
                    groups.insert(group.group_id.to_string(), group.group_state.to_string());
                }
            }
            Ok(groups)
        })
        .await
    }

    /// `None` if there is no such group.
    pub async fn group(&self, group: &str) -> Result<Option<Group>> {
        match self.classic_group(group).await? {
            None => self.consumer_group(group).await,
            classic => Ok(classic),
        }
    }

    async fn consumer_group(&self, group: &str) -> Result<Option<Group>> {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(group)]);
        let found = self.retry(|| async {
            let coordinator = self.coordinator(group).await?;
            if !coordinator.versions().contains_key(&ConsumerGroupDescribeRequest::KEY) {
                return Ok(None);
            }
            let found = only(coordinator.call(&request).await?.groups)?;
            match found.error_code == ResponseError::GroupIdNotFound.code() {
                true => Ok(None),
                false => check(found.error_code, None).map(|()| Some(found)),
            }
        });
        let Some(found) = found.await? else { return Ok(None) };
        let members = found.members.into_iter().map(|member| {
            let topics = member.assignment.topic_partitions.into_iter();
            GroupMember {
                id: member.member_id.to_string(),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                assignment: topics
                    .map(|it| (it.topic_name.to_string(), it.partitions.into_iter().collect()))
                    .collect(),
            }
        });
        Ok(Some(Group { state: found.group_state.to_string(), members: members.collect() }))
    }

    async fn classic_group(&self, group: &str) -> Result<Option<Group>> {
        let request = DescribeGroupsRequest::default().with_groups(vec![text(group)]);
        let found = self.retry(|| async {
            let found = only(self.coordinator(group).await?.call(&request).await?.groups)?;
            check(found.error_code, None).map(|()| found)
        });
        let found = found.await?;
        let consumes = found.protocol_type.as_str() == PROTOCOL_TYPE;
        let members = found.members.into_iter().map(|member| {
            let assigned = if consumes { member.member_assignment } else { Default::default() };
            Ok(GroupMember {
                id: member.member_id.to_string(),
                client_id: member.client_id.to_string(),
                host: member.client_host.to_string(),
                assignment: assignment::decode_assignment(assigned)?,
            })
        });
        let members = members.collect::<Result<_>>()?;
        let state = found.group_state.to_string();
        Ok((state != "Dead").then_some(Group { state, members }))
    }

    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(group)]);
        self.change(ResponseError::GroupIdNotFound, || async {
            let answer = only(self.coordinator(group).await?.call(&request).await?.results)?;
            check(answer.error_code, None)
        })
        .await
    }

    /// All that a group has committed, by topic.
    pub async fn committed(&self, group: &str) -> Result<BTreeMap<String, Offsets>> {
        let mut committed = BTreeMap::<String, Offsets>::new();
        for ((topic, partition), (offset, _)) in self.positions(group).await? {
            committed.entry(topic).or_default().insert(partition, offset);
        }
        Ok(committed)
    }

    pub async fn positions(&self, group: &str) -> Result<Positions> {
        let request = OffsetFetchRequest::default().with_group_id(text(group)).with_topics(None);
        self.retry(|| async {
            let response = self.coordinator(group).await?.call(&request).await?;
            check(response.error_code, None)?;
            let mut positions = Positions::new();
            for topic in response.topics {
                for partition in topic.partitions {
                    check(partition.error_code, None)?;
                    if partition.committed_offset >= 0 {
                        let metadata = partition.metadata.unwrap_or_default().to_string();
                        let place = (topic.name.to_string(), partition.partition_index);
                        positions.insert(place, (partition.committed_offset, metadata));
                    }
                }
            }
            Ok(positions)
        })
        .await
    }

    /// Commits from outside the group, which works only while it has no members.
    pub async fn commit(&self, group: &str, topic: &str, offsets: &Offsets) -> Result<()> {
        self.commit_as(group, NON_MEMBER, topic, offsets).await
    }

    /// Like [`Client::commit`].
    pub async fn commit_positions(&self, group: &str, positions: &Positions) -> Result<()> {
        self.send_commit(group, NON_MEMBER, positions).await
    }

    pub(crate) async fn commit_as(
        &self,
        group: &str,
        member: (&str, i32),
        topic: &str,
        offsets: &Offsets,
    ) -> Result<()> {
        let position =
            |(index, offset): (&i32, &i64)| ((topic.to_owned(), *index), (*offset, String::new()));
        self.send_commit(group, member, &offsets.iter().map(position).collect()).await
    }

    async fn send_commit(
        &self,
        group: &str,
        (member_id, generation): (&str, i32),
        positions: &Positions,
    ) -> Result<()> {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for ((topic, partition), (offset, metadata)) in positions {
            let commit = OffsetCommitRequestPartition::default()
                .with_partition_index(*partition)
                .with_committed_offset(*offset)
                .with_committed_metadata(Some(text(metadata)));
            topics.entry(topic).or_default().push(commit);
        }
        if topics.is_empty() {
            return Ok(());
        }
        let topics = topics.into_iter().map(|(topic, partitions)| {
            OffsetCommitRequestTopic::default().with_name(text(topic)).with_partitions(partitions)
        });
        let request = OffsetCommitRequest::default()
            .with_group_id(text(group))
            .with_member_id(text(member_id))
            .with_generation_id_or_member_epoch(generation)
            .with_topics(topics.collect());
        self.retry(|| async {
            for topic in self.coordinator(group).await?.call(&request).await?.topics {
                for partition in topic.partitions {
                    if partition.error_code == ResponseError::UnknownTopicOrPartition.code() {
                        return Err(crate::Error::UnknownTopic(topic.name.to_string()));
                    }
                    check(partition.error_code, None)?;
                }
            }
            Ok(())
        })
        .await
    }
}
