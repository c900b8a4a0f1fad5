//! The classic group protocol, committed offsets, and the admin APIs for groups.

use bytes::{BufMut, Bytes};
use esker_client::{Offsets, text};
use esker_tests::eventually;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DescribeGroupsRequest, FindCoordinatorRequest, HeartbeatRequest,
    JoinGroupRequest, LeaveGroupRequest, ListGroupsRequest, OffsetCommitRequest,
    OffsetDeleteRequest, OffsetFetchRequest, SyncGroupRequest,
};
use kafka_protocol::protocol::StrBytes;

use super::probe::Probe;
use crate::log::create_topic;

pub const TOPIC: &str = "subscribed";
pub const OTHER_TOPIC: &str = "unsubscribed";

#[derive(Clone, Default)]
pub struct Member {
    pub group: String,
    pub id: StrBytes,
    pub instance: Option<StrBytes>,
    pub generation: i32,
}

pub async fn script(probe: &mut Probe<'_>) {
    for topic in [TOPIC, OTHER_TOPIC] {
        create_topic(&probe.client, topic, 2, &[]).await;
    }
    // Kafka sets its coordinator up on first use.
    probe.client.commit("early", TOPIC, &Offsets::from([(0, 0)])).await.unwrap();
    for round in 0..10 {
        probe.round = round;
        find_coordinator(probe).await;
        strangers(probe).await;
        offsets(probe, &format!("standalone-{round}")).await;
        rebalance(probe, &format!("dynamic-{round}")).await;
        if probe.version::<JoinGroupRequest>() >= 5 {
            static_member(probe, &format!("static-{round}")).await;
        }
    }
}

impl Member {
    pub fn outside(group: &str) -> Member {
        Member { group: group.to_owned(), generation: -1, ..Member::default() }
    }

    pub fn join(&self) -> JoinGroupRequest {
        // Version 0 of a consumer's subscription.
        let mut subscription = vec![0, 0, 0, 0, 0, 1];
        subscription.put_i16(TOPIC.len() as i16);
        subscription.put_slice(TOPIC.as_bytes());
        subscription.put_i32(-1);
        let protocol = JoinGroupRequestProtocol::default().with_metadata(subscription.into());
        JoinGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_session_timeout_ms(60_000)
            .with_rebalance_timeout_ms(60_000)
            .with_protocol_type(text("consumer"))
            .with_protocols(
                ["range", "sticky"].map(|name| protocol.clone().with_name(text(name))).into(),
            )
    }

    pub fn sync(&self, shares: &[(&Member, &'static str)]) -> SyncGroupRequest {
        let shares = shares.iter().map(|&(member, share)| {
            let assignment =
                SyncGroupRequestAssignment::default().with_member_id(member.id.clone());
            assignment.with_assignment(Bytes::from(share))
        });
        SyncGroupRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some(text("consumer")))
            .with_protocol_name(Some(text("range")))
            .with_assignments(shares.collect())
    }

    pub fn heartbeat(&self) -> HeartbeatRequest {
        HeartbeatRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id(self.generation)
    }

    pub fn commit(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
        note: Option<&str>,
    ) -> OffsetCommitRequest {
        let offset = OffsetCommitRequestPartition::default()
            .with_partition_index(partition)
            .with_committed_offset(offset)
            .with_committed_leader_epoch(0)
            .with_committed_metadata(note.map(text));
        let topic = OffsetCommitRequestTopic::default().with_name(text(topic));
        OffsetCommitRequest::default()
            .with_group_id(text(&self.group))
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic.with_partitions(vec![offset])])
    }

    pub async fn leave(&self, probe: &mut Probe<'_>, what: &str) {
        let request = LeaveGroupRequest::default().with_group_id(text(&self.group));
        let identity = MemberIdentity::default()
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone());
        match probe.version::<LeaveGroupRequest>() {
            ..3 => probe.ask(what, request.with_member_id(self.id.clone())).await,
            _ => probe.ask(what, request.with_members(vec![identity])).await,
        };
    }

    /// Each request that only a member in good standing may make.
    pub async fn act(&self, probe: &mut Probe<'_>, what: &str) {
        probe.ask(what, self.heartbeat()).await;
        probe.ask(what, self.commit(TOPIC, 0, 5, Some(what))).await;
    }

    /// Gets an id first, where the version has that step.
    pub async fn introduce(probe: &mut Probe<'_>, group: &str) -> Member {
        let mut member = Member::outside(group);
        if probe.version::<JoinGroupRequest>() >= 4 {
            member.id = probe.ask("without an id", member.join()).await.member_id;
        }
        member
    }

    pub async fn enter(&mut self, probe: &mut Probe<'_>, what: &str, name: &str) {
        let joined = probe.ask(what, self.join()).await;
        (self.id, self.generation) = (joined.member_id, joined.generation_id);
        probe.name(&self.id, name);
    }
}

async fn find_coordinator(probe: &mut Probe<'_>) {
    let request = FindCoordinatorRequest::default();
    match probe.version::<FindCoordinatorRequest>() {
        ..4 => probe.ask("a group", request.with_key(text("any"))).await,
        _ => {
            probe
                .ask("groups", request.with_coordinator_keys(["any", "", "other"].map(text).into()))
                .await
        }
    };
}

pub async fn describe(probe: &mut Probe<'_>, what: &str, group: &str) {
    probe.ask(what, DescribeGroupsRequest::default().with_groups(vec![text(group)])).await;
    let pending = probe.send(&ListGroupsRequest::default()).await;
    probe
        .receive(what, pending, |all| all.groups.retain(|each| each.group_id.as_str() == group))
        .await;
}

pub async fn delete(probe: &mut Probe<'_>, what: &str, group: &str) {
    probe.ask(what, DeleteGroupsRequest::default().with_groups_names(vec![text(group)])).await;
}

pub async fn delete_offset(probe: &mut Probe<'_>, what: &str, group: &str, topic: &str) {
    let topic = OffsetDeleteRequestTopic::default().with_name(text(topic));
    let topics = vec![topic.with_partitions(vec![OffsetDeleteRequestPartition::default()])];
    probe
        .ask(what, OffsetDeleteRequest::default().with_group_id(text(group)).with_topics(topics))
        .await;
}

async fn fetch_offsets(probe: &mut Probe<'_>, what: &str, group: &str) {
    let version = probe.version::<OffsetFetchRequest>();
    let named = Some([TOPIC, "unknown"]);
    for topics in [named, None].into_iter().filter(|topics| version >= 2 || topics.is_some()) {
        let request = if version < 8 {
            let topic = OffsetFetchRequestTopic::default().with_partition_indexes(vec![0, 1, 9]);
            let topics =
                topics.map(|names| names.map(|name| topic.clone().with_name(text(name))).into());
            OffsetFetchRequest::default().with_group_id(text(group)).with_topics(topics)
        } else {
            let topic = OffsetFetchRequestTopics::default().with_partition_indexes(vec![0, 1, 9]);
            let topics =
                topics.map(|names| names.map(|name| topic.clone().with_name(text(name))).into());
            let group =
                OffsetFetchRequestGroup::default().with_group_id(text(group)).with_topics(topics);
            OffsetFetchRequest::default().with_groups(vec![group])
        };
        probe.ask(what, request).await;
    }
}

async fn strangers(probe: &mut Probe<'_>) {
    for (what, group) in [("an unknown group", "unknown"), ("an empty group id", "")] {
        let stranger = Member { id: text("stranger"), generation: 1, ..Member::outside(group) };
        probe.ask(what, stranger.join()).await;
        probe.ask(what, stranger.sync(&[])).await;
        stranger.act(probe, what).await;
        stranger.leave(probe, what).await;
        describe(probe, what, group).await;
        fetch_offsets(probe, what, group).await;
        delete_offset(probe, what, group, TOPIC).await;
        delete(probe, what, group).await;
    }
    let join = Member::outside("refused").join();
    probe.ask("too short a session", join.clone().with_session_timeout_ms(5_999)).await;
    probe.ask("too long a session", join.clone().with_session_timeout_ms(1_800_001)).await;
    probe.ask("no protocols", join.clone().with_protocols(Vec::new())).await;
    probe.ask("no protocol type", join.with_protocol_type(text(""))).await;
}

async fn offsets(probe: &mut Probe<'_>, group: &str) {
    let (outsider, offset) = (Member::outside(group), probe.rng.i64(0..1000));
    for (what, topic, partition, note) in [
        ("with a note", TOPIC, 0, Some("note")),
        ("without a note", TOPIC, 1, None),
        ("another topic", OTHER_TOPIC, 0, Some("")),
        ("too long a note", TOPIC, 0, Some(&"x".repeat(4097))),
        ("an unknown topic", "unknown", 0, None),
        ("an unknown partition", TOPIC, 9, None),
    ] {
        probe.ask(what, outsider.commit(topic, partition, offset, note)).await;
    }
    fetch_offsets(probe, "a group without members", group).await;
    describe(probe, "a group without members", group).await;
    delete_offset(probe, "an offset", group, TOPIC).await;
    delete_offset(probe, "an unknown topic", group, "unknown").await;
    fetch_offsets(probe, "after an offset's deletion", group).await;
    delete(probe, "a group without members", group).await;
    fetch_offsets(probe, "a deleted group", group).await;
    describe(probe, "a deleted group", group).await;
}

async fn rebalance(probe: &mut Probe<'_>, group: &str) {
    let mut first = Member::introduce(probe, group).await;
    first.enter(probe, "the first member", "first").await;
    describe(probe, "awaiting its assignment", group).await;
    first.act(probe, "before the assignment").await;
    probe.ask("the only member", first.sync(&[(&first, "all")])).await;
    probe.ask("once more", first.sync(&[])).await;
    first.act(probe, "in a stable group").await;

    for (what, impostor) in [
        ("a wrong generation", Member { generation: 9, ..first.clone() }),
        ("an unknown member", Member { id: text("stranger"), ..first.clone() }),
        ("no member", Member::outside(group)),
    ] {
        impostor.act(probe, what).await;
        probe.ask(what, impostor.sync(&[])).await;
    }
    let mut misfit = Member::outside(group).join();
    probe.ask("another protocol type", misfit.clone().with_protocol_type(text("connect"))).await;
    misfit.protocols.iter_mut().for_each(|protocol| protocol.name = text("other"));
    probe.ask("no protocol in common", misfit).await;
    probe.ask("another protocol", first.sync(&[]).with_protocol_name(Some(text("sticky")))).await;
    delete(probe, "a group with members", group).await;
    delete_offset(probe, "a subscribed topic", group, TOPIC).await;
    delete_offset(probe, "an unsubscribed topic", group, OTHER_TOPIC).await;

    let mut second = Member::introduce(probe, group).await;
    let joining = probe.send(&second.join()).await;
    eventually("a rebalance starts", async || {
        probe.client.groups().await.unwrap()[group] == "PreparingRebalance"
    })
    .await;
    first.act(probe, "during a rebalance").await;
    probe.ask("during a rebalance", first.sync(&[])).await;
    describe(probe, "rebalancing", group).await;
    first.enter(probe, "the leader, again", "first").await;
    let joined = probe.receive("a second member", joining, |_| ()).await;
    (second.id, second.generation) = (joined.member_id, joined.generation_id);
    probe.name(&second.id, "second");

    let syncing = probe.send(&second.sync(&[])).await;
    probe.ask("the leader", first.sync(&[(&first, "left"), (&second, "right")])).await;
    probe.receive("a follower", syncing, |_| ()).await;
    probe.ask("a follower, unchanged", second.join()).await;
    describe(probe, "stable", group).await;
    if probe.version::<ListGroupsRequest>() >= 4 {
        let stable = ListGroupsRequest::default().with_states_filter(vec![text("stable")]);
        probe.ask("by state", stable).await;
    }

    second.leave(probe, "a member").await;
    second.leave(probe, "a member that has left").await;
    first.act(probe, "after another has left").await;
    first.leave(probe, "the last member").await;
    describe(probe, "left by all", group).await;
    fetch_offsets(probe, "left by all", group).await;
}

async fn static_member(probe: &mut Probe<'_>, group: &str) {
    let unborn = Member { instance: Some(text("instance")), ..Member::outside(group) };
    let (mut old, mut new) = (unborn.clone(), unborn.clone());
    old.enter(probe, "a static member", "old").await;
    probe.ask("a static member", old.sync(&[(&old, "all")])).await;
    new.enter(probe, "a static member, restarted", "new").await;
    probe.ask("a static member, restarted", new.sync(&[])).await;
    new.act(probe, "a static member, restarted").await;
    describe(probe, "with a static member", group).await;

    let fenced = "a fenced member";
    old.act(probe, fenced).await;
    probe.ask(fenced, old.join()).await;
    probe.ask(fenced, old.sync(&[])).await;
    old.leave(probe, fenced).await;
    unborn.leave(probe, "by instance id").await;
    describe(probe, "after a removal", group).await;
}
