//! A member of a classic consumer group, subscribed to one topic.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId,
};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, SyncGroupRequest,
};
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};

use crate::assignment::{self, Assignment, PROTOCOL_NAME, PROTOCOL_TYPE};
use crate::{Client, Error, Offsets, Result, check, text};

const SESSION_TIMEOUT_MS: i32 = 10_000;
const REBALANCE_TIMEOUT_MS: i32 = 60_000;
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A join waits for the group's slowest member, and Java's are allowed five minutes.
const JOIN_TIMEOUT: Duration = Duration::from_secs(310);

/// Heartbeats in the background. When [`Member::must_rejoin`] says so, commit and then
/// [`Member::rejoin`].
pub struct Member {
    client: Client,
    group: String,
    topic: String,
    id: String,
    generation: i32,
    partitions: Vec<i32>,
    /// Holds one task, which ends when the generation does.
    heartbeats: JoinSet<()>,
}

impl Member {
    pub async fn join(client: &Client, group: &str, topic: &str) -> Result<Member> {
        let mut member = Member {
            client: client.with_own_connections(),
            group: group.to_owned(),
            topic: topic.to_owned(),
            id: String::new(),
            generation: -1,
            partitions: Vec::new(),
            heartbeats: JoinSet::new(),
        };
        member.rejoin().await.map(|()| member)
    }

    /// This member's share of the topic.
    pub fn partitions(&self) -> &[i32] {
        &self.partitions
    }

    pub fn must_rejoin(&mut self) -> bool {
        self.heartbeats.try_join_next();
        self.heartbeats.is_empty()
    }

    pub async fn rejoin(&mut self) -> Result<()> {
        self.heartbeats = JoinSet::new();
        let mut retries = self.client.retries();
        while let Err(error) = self.join_and_sync().await {
            match error.code() {
                Some(UnknownMemberId) => self.id.clear(),
                Some(MemberIdRequired | RebalanceInProgress | IllegalGeneration) => {}
                _ => sleep_until(self.client.failed(&mut retries, error)?).await,
            }
        }
        let (client, group) = (self.client.clone(), self.group.clone());
        let request = HeartbeatRequest::default()
            .with_group_id(text(&group))
            .with_member_id(text(&self.id))
            .with_generation_id(self.generation);
        self.heartbeats.spawn(async move {
            let beat = || async {
                sleep(HEARTBEAT_INTERVAL).await;
                check(client.coordinator(&group).await?.call(&request).await?.error_code, None)
            };
            while client.retry(beat).await.is_ok() {}
        });
        Ok(())
    }

    /// What the group has committed for this member's partitions.
    pub async fn committed(&self) -> Result<Offsets> {
        let mut committed = self.client.committed(&self.group).await?;
        let mut offsets = committed.remove(&self.topic).unwrap_or_default();
        offsets.retain(|partition, _| self.partitions.contains(partition));
        Ok(offsets)
    }

    /// `false` means that the group has moved on, and that these records will be read again.
    pub async fn commit(&mut self, offsets: &Offsets) -> Result<bool> {
        let member = (self.id.as_str(), self.generation);
        match self.client.commit_as(&self.group, member, &self.topic, offsets).await {
            Err(Error::Kafka {
                code: RebalanceInProgress | IllegalGeneration | UnknownMemberId,
                ..
            }) => {
                self.heartbeats = JoinSet::new();
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    /// Hands this member's partitions on now, rather than when its session runs out.
    pub async fn leave(self) -> Result<()> {
        let Member { client, group, id, heartbeats, .. } = self;
        drop(heartbeats);
        let request =
            LeaveGroupRequest::default().with_group_id(text(&group)).with_member_id(text(&id));
        let leave = || async {
            check(client.coordinator(&group).await?.call(&request).await?.error_code, None)
        };
        match client.retry(leave).await {
            Err(Error::Kafka { code: UnknownMemberId, .. }) => Ok(()),
            result => result,
        }
    }

    async fn join_and_sync(&mut self) -> Result<()> {
        let coordinator = self.client.coordinator(&self.group).await?.with_timeout(JOIN_TIMEOUT);
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(text(PROTOCOL_NAME))
            .with_metadata(assignment::encode_subscription(&self.topic));
        let request = JoinGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&self.id))
            .with_session_timeout_ms(SESSION_TIMEOUT_MS)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT_MS)
            .with_protocol_type(text(PROTOCOL_TYPE))
            .with_protocols(vec![protocol]);
        let joined = coordinator.call(&request).await?;
        if !joined.member_id.is_empty() {
            self.id = joined.member_id.to_string();
        }
        check(joined.error_code, None)?;
        self.generation = joined.generation_id;

        // Only the leader is told of the members, so the others assign nothing.
        let assignments = self.assign(joined.members).await?.into_iter().map(|(member, bytes)| {
            SyncGroupRequestAssignment::default()
                .with_member_id(text(&member))
                .with_assignment(bytes)
        });
        let request = SyncGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(text(&self.id))
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text(PROTOCOL_TYPE)))
            .with_protocol_name(Some(text(PROTOCOL_NAME)))
            .with_assignments(assignments.collect());
        let synced = coordinator.call(&request).await?;
        check(synced.error_code, None)?;
        let mut assigned = assignment::decode_assignment(synced.assignment)?;
        self.partitions = assigned.remove(&self.topic).unwrap_or_default();
        Ok(())
    }

    async fn assign(&self, members: Vec<JoinGroupResponseMember>) -> Result<Vec<(String, Bytes)>> {
        let mut subscriptions = BTreeMap::new();
        for member in members {
            let topics = assignment::decode_subscription(member.metadata)?;
            subscriptions.insert(member.member_id.to_string(), topics);
        }
        let mut partitions = Assignment::new();
        for name in subscriptions.values().flatten().collect::<BTreeSet<_>>() {
            match self.client.topic(name).await {
                // Another member may be waiting for a topic that is yet to be made.
                Err(Error::UnknownTopic(_)) => {}
                topic => partitions.extend([(name.clone(), topic?.indexes())]),
            }
        }
        let assignments = assignment::assign_ranges(&subscriptions, &partitions).into_iter();
        Ok(assignments.map(|(id, share)| (id, assignment::encode_assignment(&share))).collect())
    }
}
