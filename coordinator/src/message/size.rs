//! Tells the requests whose step may take long.

use kafka_protocol::messages::{OffsetCommitRequest, OffsetFetchRequest};

use super::queue::{QueueOperation, QueueRequest};
use super::request::Request;
use super::transaction::TransactionRequest;

const SMALL_ENTRIES_MAX: usize = 1024;

impl Request {
    /// Whether the request has very many entries, or lists what the shard stores.
    pub fn is_large(&self) -> bool {
        self.entry_count().is_none_or(|count| count > SMALL_ENTRIES_MAX)
    }

    /// Returns `None` if the work depends on what the shard stores.
    fn entry_count(&self) -> Option<usize> {
        Some(match self {
            Request::JoinGroup(it) => it.protocols.len(),
            Request::SyncGroup(it) => it.assignments.len(),
            Request::LeaveGroup(it) => it.members.len(),
            Request::OffsetCommit(it) => committed_count(it),
            Request::Stage(it) => committed_count(&it.commit),
            Request::OffsetFetch(it) => fetched_count(it)?,
            Request::OffsetDelete(it) => it.topics.iter().map(|it| 1 + it.partitions.len()).sum(),
            Request::DeleteGroups(it) => it.groups_names.len(),
            Request::ConsumerGroupHeartbeat(it) => {
                let owned = it.topic_partitions.iter().flatten().map(|it| 1 + it.partitions.len());
                owned.sum::<usize>() + it.subscribed_topic_names.as_ref().map_or(0, Vec::len)
            }
            Request::ShareGroupHeartbeat(it) => {
                it.subscribed_topic_names.as_ref().map_or(0, Vec::len)
            }
            Request::Transaction(TransactionRequest::Enlist { participants, .. }) => {
                participants.len()
            }
            Request::Queue(QueueRequest::Of(_, QueueOperation::Settle(settlements)))
            | Request::Queue(QueueRequest::Once(_, _, QueueOperation::Settle(settlements))) => {
                settlements.len()
            }
            Request::ListGroups(_)
            | Request::DescribeGroups(_)
            | Request::ConsumerGroupDescribe(_)
            | Request::ShareGroupDescribe(_)
            | Request::Transaction(TransactionRequest::List) => return None,
            Request::Heartbeat(_)
            | Request::Mark(..)
            | Request::Rewind(..)
            | Request::Transaction(_)
            | Request::Queue(_) => 1,
        })
    }
}

fn committed_count(request: &OffsetCommitRequest) -> usize {
    request.topics.iter().map(|it| 1 + it.partitions.len()).sum()
}

/// Returns `None` if the request asks for all the offsets of a group.
fn fetched_count(request: &OffsetFetchRequest) -> Option<usize> {
    let topics = request.topics.as_ref()?;
    let mut count: usize = topics.iter().map(|it| 1 + it.partition_indexes.len()).sum();
    for group in &request.groups {
        let topics = group.topics.as_ref()?;
        count += topics.iter().map(|it| 1 + it.partition_indexes.len()).sum::<usize>();
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::LeaveGroupRequest;
    use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestTopic;

    use super::*;

    #[test]
    fn a_request_is_large_by_its_entries_or_by_asking_for_everything() {
        for (count, is_large) in [(100, false), (2000, true)] {
            let topic = OffsetCommitRequestTopic::default()
                .with_partitions(vec![Default::default(); count]);
            let commit = OffsetCommitRequest::default().with_topics(vec![topic]);
            assert_eq!(Request::OffsetCommit(commit).is_large(), is_large);
            let leave = LeaveGroupRequest::default().with_members(vec![Default::default(); count]);
            assert_eq!(Request::LeaveGroup(leave).is_large(), is_large);
        }
        assert!(!Request::OffsetFetch(OffsetFetchRequest::default()).is_large());
        assert!(Request::OffsetFetch(OffsetFetchRequest::default().with_topics(None)).is_large());
    }
}
