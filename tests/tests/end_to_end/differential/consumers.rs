//! The consumer protocol, with classic members among its own, and groups' settings.

use esker_client::text;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest, DescribeConfigsRequest,
    IncrementalAlterConfigsRequest, ListConfigResourcesRequest, OffsetCommitRequest,
    OffsetFetchRequest,
};

use super::groups::{self, Member, OTHER_TOPIC, TOPIC};
use super::probe::Probe;

const GROUP_RESOURCE: i8 = 32;
const SESSION_TIMEOUT: &str = "consumer.session.timeout.ms";
/// Version 0 of an assignment: both partitions of the topic, and no user data.
const EVERYTHING: &str = "\0\0\0\0\0\x01\0\x0asubscribed\0\0\0\x02\0\0\0\0\0\0\0\x01\0\0\0\0";

/// Its epoch is the generation.
#[derive(Clone)]
struct Consumer {
    member: Member,
    owned: Vec<TopicPartitions>,
}

pub async fn script(probe: &mut Probe<'_>) {
    for (number, round) in [0, 9].into_iter().enumerate() {
        probe.round = round;
        refusals(probe).await;
        handover(probe, &format!("consumers-{number}")).await;
        static_member(probe, &format!("instances-{number}")).await;
        conversion(probe, &format!("converted-{number}")).await;
        settings(probe, &format!("configured-{number}")).await;
    }
}

impl Consumer {
    /// Kafka's range assignor goes by the order of a hash table, except for static members.
    fn new(probe: &mut Probe<'_>, group: &str, id: &str) -> Consumer {
        let member = Member { id: text(id), generation: 0, ..Member::outside(group) };
        probe.name(&member.id, id);
        Consumer { member: Member { instance: Some(text(id)), ..member }, owned: Vec::new() }
    }

    fn brief(&self) -> ConsumerGroupHeartbeatRequest {
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(text(&self.member.group))
            .with_member_id(self.member.id.clone())
            .with_instance_id(self.member.instance.clone())
            .with_member_epoch(self.member.generation)
    }

    fn full(&self) -> ConsumerGroupHeartbeatRequest {
        self.brief()
            .with_rebalance_timeout_ms(60_000)
            .with_rack_id(Some(text("rack")))
            .with_server_assignor(Some(text("range")))
            .with_subscribed_topic_names(Some(vec![text(TOPIC)]))
            .with_topic_partitions(Some(self.owned.clone()))
    }

    async fn beat(&mut self, probe: &mut Probe<'_>, what: &str) {
        let response = probe.ask(what, self.full()).await;
        self.member.generation = response.member_epoch;
        let topics = response.assignment.into_iter().flat_map(|it| it.topic_partitions);
        let owned = topics.map(|it| {
            TopicPartitions::default().with_topic_id(it.topic_id).with_partitions(it.partitions)
        });
        self.owned = owned.collect();
    }

    async fn use_offsets(&self, probe: &mut Probe<'_>, what: &str) {
        for partition in [0, 1] {
            let mut commit = self.member.commit(TOPIC, partition, 7, None);
            if probe.version::<OffsetCommitRequest>() < 7 {
                commit.group_instance_id = None;
            }
            probe.ask(what, commit).await;
        }
        if probe.version::<OffsetFetchRequest>() >= 9 {
            let asker = OffsetFetchRequestGroup::default()
                .with_group_id(text(&self.member.group))
                .with_member_id(Some(self.member.id.clone()))
                .with_member_epoch(self.member.generation)
                .with_topics(None);
            probe.ask(what, OffsetFetchRequest::default().with_groups(vec![asker])).await;
        }
    }
}

async fn describe(probe: &mut Probe<'_>, what: &str, group: &str) {
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![text(group)]);
    probe.ask(what, request.with_include_authorized_operations(true)).await;
    groups::describe(probe, what, group).await;
}

async fn refusals(probe: &mut Probe<'_>) {
    let join = Consumer::new(probe, "unjoined", "hopeful").full();
    let owned = Some(vec![TopicPartitions::default()]);
    for (what, request) in [
        ("no group id", join.clone().with_group_id(text(""))),
        ("an empty instance id", join.clone().with_instance_id(Some(text("")))),
        ("an empty rack", join.clone().with_rack_id(Some(text("")))),
        ("no rebalance timeout", join.clone().with_rebalance_timeout_ms(-1)),
        ("no subscription", join.clone().with_subscribed_topic_names(None)),
        ("no list of partitions", join.clone().with_topic_partitions(None)),
        ("partitions from the start", join.clone().with_topic_partitions(owned)),
        ("an unknown assignor", join.clone().with_server_assignor(Some(text("sticky")))),
        ("a wild epoch", join.clone().with_member_epoch(-3)),
        ("away, and not static", join.clone().with_member_epoch(-2).with_instance_id(None)),
        ("no member id", join.clone().with_member_epoch(1).with_member_id(text(""))),
        ("an unknown group", join.clone().with_member_epoch(1)),
        ("leaving an unknown group", join.clone().with_member_epoch(-1)),
    ] {
        probe.ask(what, request).await;
    }
    if probe.version::<ConsumerGroupHeartbeatRequest>() >= 1 {
        probe.ask("joining without an id", join.clone().with_member_id(text(""))).await;
        probe.ask("a bad pattern", join.with_subscribed_topic_regex(Some(text("(")))).await;
    }
    describe(probe, "an unknown group", "unjoined").await;
    describe(probe, "an empty group id", "").await;
}

async fn handover(probe: &mut Probe<'_>, group: &str) {
    let (mut first, mut second) =
        (Consumer::new(probe, group, "a"), Consumer::new(probe, group, "b"));
    first.beat(probe, "the first member").await;
    probe.ask("nothing new", first.brief()).await;
    first.use_offsets(probe, "a consumer").await;
    describe(probe, "of one consumer", group).await;
    groups::delete(probe, "a group of consumers", group).await;
    groups::delete_offset(probe, "a consumer's topic", group, TOPIC).await;
    groups::delete_offset(probe, "no consumer's topic", group, OTHER_TOPIC).await;
    probe.ask("an outsider", Member::outside(group).commit(TOPIC, 0, 1, None)).await;
    probe
        .ask("a consumer's id", Member { instance: None, ..first.member.clone() }.heartbeat())
        .await;

    second.beat(probe, "a second member").await;
    let unaware = first.clone();
    first.beat(probe, "told to revoke").await;
    probe.ask("not saying what it owns", first.brief()).await;
    probe.ask("still owning it", unaware.full()).await;
    describe(probe, "while a partition is revoked", group).await;
    first.use_offsets(probe, "while revoking").await;
    let before = first.clone();
    first.beat(probe, "having revoked").await;
    probe.ask("after a lost answer", before.full()).await;
    before.use_offsets(probe, "an epoch behind").await;
    probe.ask("an old epoch, with too much", unaware.full()).await;
    probe.ask("a future epoch", first.full().with_member_epoch(99)).await;
    probe.ask("a stranger", first.full().with_member_id(text("x")).with_instance_id(None)).await;
    second.beat(probe, "given a partition").await;
    describe(probe, "of two consumers", group).await;

    probe.ask("leaving", second.brief().with_member_epoch(-1)).await;
    probe.ask("leaving again", second.brief().with_member_epoch(-1)).await;
    second.use_offsets(probe, "a consumer that has left").await;
    describe(probe, "after a consumer has left", group).await;
    first.beat(probe, "alone again").await;
    Member { instance: None, ..first.member }.leave(probe, "a consumer, by an operator").await;
    describe(probe, "left by all consumers", group).await;
    probe.ask("an outsider, now", Member::outside(group).commit(TOPIC, 0, 1, None)).await;
    groups::delete(probe, "a group without consumers", group).await;
    describe(probe, "a deleted group of consumers", group).await;
}

async fn static_member(probe: &mut Probe<'_>, group: &str) {
    let (mut old, mut new) =
        (Consumer::new(probe, group, "old"), Consumer::new(probe, group, "new"));
    new.member.instance = old.member.instance.clone();
    old.beat(probe, "a static member").await;
    probe.ask("an instance in use", new.full()).await;
    probe.ask("away", old.brief().with_member_epoch(-2)).await;
    describe(probe, "with a member away", group).await;
    new.beat(probe, "an instance, restarted").await;
    probe.ask("a fenced instance", old.full()).await;
    describe(probe, "with a member back", group).await;
}

async fn conversion(probe: &mut Probe<'_>, group: &str) {
    let mut classic = Member::introduce(probe, group).await;
    classic.enter(probe, "before a conversion", "classic").await;
    probe.ask("before a conversion", classic.sync(&[(&classic, EVERYTHING)])).await;
    let mut modern = Consumer::new(probe, group, "modern");
    probe.ask("a classic group", modern.full().with_member_epoch(1)).await;
    describe(probe, "a classic group", group).await;

    modern.beat(probe, "converting a group").await;
    describe(probe, "just converted", group).await;
    classic.act(probe, "just converted").await;
    probe.ask("just converted", classic.sync(&[])).await;
    classic.enter(probe, "among consumers", "classic").await;
    probe.ask("among consumers", classic.sync(&[])).await;
    classic.act(probe, "among consumers").await;
    Member { generation: 99, ..classic.clone() }.act(probe, "among consumers, and wrong").await;
    let misfit = Member::outside(group).join().with_protocol_type(text("connect"));
    probe.ask("another protocol type, among consumers", misfit).await;
    modern.beat(probe, "beside a classic member").await;
    describe(probe, "mixed", group).await;

    probe.ask("leaving a classic member", modern.brief().with_member_epoch(-1)).await;
    classic.act(probe, "converted back").await;
    classic.enter(probe, "converted back", "classic").await;
    probe.ask("converted back", classic.sync(&[(&classic, EVERYTHING)])).await;
    describe(probe, "converted back", group).await;
}

async fn settings(probe: &mut Probe<'_>, group: &str) {
    for (what, name, value) in [
        ("a group's setting", SESSION_TIMEOUT, "50000"),
        ("a group's setting, too low", SESSION_TIMEOUT, "1"),
        ("a group's setting, in words", SESSION_TIMEOUT, "long"),
        ("no group's setting", "retention.ms", "1"),
    ] {
        let config = AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)));
        let resource = AlterConfigsResource::default()
            .with_resource_type(GROUP_RESOURCE)
            .with_resource_name(text(group))
            .with_configs(vec![config]);
        probe
            .ask(what, IncrementalAlterConfigsRequest::default().with_resources(vec![resource]))
            .await;
    }
    probe.settle().await;
    let resource = DescribeConfigsResource::default()
        .with_resource_type(GROUP_RESOURCE)
        .with_resource_name(text(group))
        .with_configuration_keys(Some(
            [SESSION_TIMEOUT, "consumer.heartbeat.interval.ms"].map(text).into(),
        ));
    probe.ask("a group", DescribeConfigsRequest::default().with_resources(vec![resource])).await;

    if probe.version::<ListConfigResourcesRequest>() == 0 {
        probe.ask("client metrics", ListConfigResourcesRequest::default()).await;
        return;
    }
    for (what, kind) in [("brokers", 4), ("groups", GROUP_RESOURCE), ("an unknown kind", 3)] {
        let request = ListConfigResourcesRequest::default().with_resource_types(vec![kind]);
        probe.ask(what, request).await;
    }
}
