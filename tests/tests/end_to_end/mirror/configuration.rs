//! ACLs, quotas, and the settings of groups and of the cluster.

use std::collections::BTreeSet;

use esker_access::quota::{Entity, Flow, Scope};
use esker_access::{
    Binding, Entry, Filter, Operation, Pattern, PatternType, Permission, ResourceType,
};
use esker_client::{Client, text};
use esker_tests::{Esker, Process, assert_has, eventually};
use kafka_protocol::messages::AlterClientQuotasRequest;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};

use super::{Migration, assert_refuses, cut_over, spawn_mirror};
use crate::log::create_topic;

const PASSWORD: &str = "a password";

fn acl(permission: Permission, principal: &str, prefix: &str) -> Binding {
    let (resource_type, pattern_type) = (ResourceType::Topic, PatternType::Prefixed);
    Binding {
        principal: principal.to_owned(),
        pattern: Pattern { resource_type, pattern_type, name: prefix.to_owned() },
        entry: Entry { host: "*".to_owned(), operation: Operation::Read, permission },
    }
}

fn portable_acls() -> [Binding; 2] {
    [acl(Permission::Allow, "User:*", "pay"), acl(Permission::Deny, "User:bob", "payments")]
}

fn ann() -> Entity {
    Entity { user: Scope::Named("ann".to_owned()), client_id: Scope::Unnamed }
}

fn changes(pairs: &[(&str, &str)]) -> Vec<(String, Option<String>)> {
    pairs.iter().map(|(name, value)| (name.to_string(), Some(value.to_string()))).collect()
}

async fn acls(client: &Client) -> BTreeSet<Binding> {
    client.acls(&Filter::default()).await.unwrap().into_iter().collect()
}

async fn cluster_setting(client: &Client, name: &str) -> String {
    client.cluster_settings().await.unwrap().remove(name).unwrap().value.unwrap()
}

pub async fn configure_kafka(kafka: &Client) {
    kafka.add_acls(&portable_acls()).await.unwrap();
    kafka.add_acls(&[acl(Permission::Allow, "Group:ops", "pay")]).await.unwrap();
    kafka.set_password("ann", &PASSWORD.into()).await.unwrap();
    let group = [("consumer.session.timeout.ms", "50000"), ("streams.num.standby.replicas", "1")];
    kafka.alter_group_settings("idle", &changes(&group), false).await.unwrap();
    let cluster = changes(&[("message.max.bytes", "2000000"), ("max.connections", "5000")]);
    kafka.alter_cluster_settings(&cluster, false).await.unwrap();
    kafka.set_quotas(&ann(), &[(Flow::Produce, Some(4096))]).await.unwrap();

    let user = EntityData::default().with_entity_type(text("user"));
    let share = OpData::default().with_key(text("request_percentage")).with_value(50.0);
    let entry = EntryData::default().with_entity(vec![user.with_entity_name(Some(text("ann")))]);
    let request =
        AlterClientQuotasRequest::default().with_entries(vec![entry.with_ops(vec![share])]);
    kafka.any_broker().await.unwrap().call(&request).await.unwrap();
    eventually("Kafka has applied the last change", async || {
        kafka.quotas().await.unwrap().get(&ann()).is_some_and(|rates| rates.len() == 2)
    })
    .await;
}

/// A user who may only read a topic can mirror it, and is told what a cut-over would lack.
pub async fn assert_denied_parts_are_named(migration: &Migration, secure_address: &str) {
    let Migration { kafka, node, .. } = migration;
    let mut describe = [acl(Permission::Allow, "User:ann", "pay")];
    describe[0].entry.operation = Operation::DescribeConfigs;
    kafka.add_acls(&describe).await.unwrap();
    eventually("Kafka has the ACL", async || acls(kafka).await.contains(&describe[0])).await;
    let mut command =
        node.command(&["mirror", "--from", secure_address, "--from-sasl-user", "ann"]);
    command.args(["--bootstrap", &node.bootstrap()]).env("ESKER_FROM_SASL_PASSWORD", PASSWORD);
    let mut mirror = Process::spawn(&mut command);
    eventually("the mirror has named the ACLs", async || {
        mirror.assert_running();
        mirror.stderr().contains("ACLs are not copied")
    })
    .await;
    assert_has(&mirror.stderr(), "Quotas are not copied");
    assert_has(&mirror.stderr(), "Cluster settings are not copied");
    mirror.kill();
    kafka.remove_acls(&describe).await.unwrap();
}

pub async fn assert_copied(Migration { esker, .. }: &Migration, notices: &str) {
    assert_eq!(acls(esker).await, portable_acls().into());
    let rates = [("producer_byte_rate".to_owned(), 4096)].into();
    assert_eq!(esker.quotas().await.unwrap(), [(ann(), rates)].into());
    let group = esker.group_settings("idle").await.unwrap();
    assert_eq!(group["consumer.session.timeout.ms"].value.as_deref(), Some("50000"));
    assert_eq!(cluster_setting(esker, "message.max.bytes").await, "2000000");
    assert_eq!(cluster_setting(esker, "log.retention.ms").await, "3600000000");
    for notice in [
        "Skipped the ACL `allow Group:ops from * to read prefixed topic pay`.",
        "create these users: ann.",
        "Quota of user \"ann\": skipped request_percentage=50.",
        "Group \"idle\": skipped streams.num.standby.replicas=1.",
        " max.connections,",
        " super.users,",
    ] {
        assert_has(notices, notice);
    }
}

#[tokio::test]
async fn a_cut_over_widens_no_access_and_replaces_no_setting() {
    let secured = || Esker::new().secure("SASL_PLAINTEXT").start();
    let (source, node, open_node) = tokio::join!(secured(), secured(), Esker::new().start());
    let from = source.bootstrap();
    let source = Client::connect(&from).await.unwrap();
    let target = Client::connect(&node.bootstrap()).await.unwrap();
    for (side, topic) in [
        (&source, "payments"),
        (&source, "__left"),
        (&target, "payments"),
        (&target, "__esker_mirror"),
    ] {
        create_topic(side, topic, 1, &[]).await;
    }
    source.add_acls(&portable_acls()).await.unwrap();
    source.set_quotas(&ann(), &[(Flow::Produce, Some(4096))]).await.unwrap();
    let settings = [
        ("log.retention.ms", "60000"),
        ("num.partitions", "4"),
        ("min.insync.replicas", "2"),
        ("auto.create.topics.enable", "false"),
        ("leader.replication.throttled.rate", "1000000"),
    ];
    source.alter_cluster_settings(&changes(&settings), false).await.unwrap();

    let attempt = |node| spawn_mirror(node, &from, &["--cut-over"]);
    assert_refuses(attempt(&open_node), "Esker authenticates nobody").await;
    cut_over(&open_node, &from, &["--skip", "acls,quotas"]).await;
    assert!(!open_node.run(&["quota", "list"]).await.contains("ann"));

    let denial = [acl(Permission::Deny, "Group:interns", "pay")];
    source.add_acls(&denial).await.unwrap();
    assert_refuses(attempt(&node), "can't enforce `deny Group:interns").await;
    source.remove_acls(&denial).await.unwrap();
    create_topic(&target, "payroll", 1, &[]).await;
    assert_refuses(attempt(&node), "would open topic payroll").await;
    assert!(acls(&target).await.is_empty());
    target.delete_topic("payroll").await.unwrap();

    let mapping = |rules| changes(&[("ssl.principal.mapping.rules", rules)]);
    source.alter_cluster_settings(&mapping("RULE:^CN=(.*)$/$1/"), false).await.unwrap();
    assert_refuses(attempt(&node), "ssl.principal.mapping.rules differs here").await;
    source.alter_cluster_settings(&mapping("DEFAULT"), false).await.unwrap();

    let mut underscores = [acl(Permission::Allow, "User:ann", "__")];
    underscores[0].entry.operation = Operation::Write;
    source.add_acls(&underscores).await.unwrap();
    create_topic(&target, "__own", 1, &[]).await;
    assert_refuses(attempt(&node), "would open topic __own").await;
    target.delete_topic("__own").await.unwrap();

    create_topic(&target, "archive", 1, &[]).await;
    target.alter_cluster_settings(&changes(&[("num.partitions", "2")]), false).await.unwrap();
    target.set_quotas(&ann(), &[(Flow::Produce, Some(1024))]).await.unwrap();
    let notices = cut_over(&node, &from, &[]).await.stderr();
    for notice in [
        "skipped log.retention.ms=60000. It would apply to topic archive too",
        "skipped num.partitions=4. It is already set to 2 here.",
        "skipped min.insync.replicas=2. This cluster has fewer nodes.",
        "skipped producer_byte_rate=4096. It is already set to 1024 here.",
        "skipped leader.replication.throttled.rate=1000000.",
        "allows writes to __esker_mirror",
        "Topic __left starts with __",
        "Cluster: copied auto.create.topics.enable=false.",
    ] {
        assert_has(&notices, notice);
    }
    assert_eq!(cluster_setting(&target, "log.retention.ms").await, "604800000");
    assert_eq!(cluster_setting(&target, "num.partitions").await, "2");
    // Topics that were there before get their own settings too, even those that equal a default.
    assert!(target.settings("payments").await.unwrap()["retention.bytes"].overridden);
    let journal = target.settings("__esker_mirror").await.unwrap();
    assert_eq!(journal["cleanup.policy"].value.as_deref(), Some("compact"));
    for side in [&source, &target] {
        side.remove_acls(&underscores).await.unwrap();
    }
    assert_eq!(acls(&target).await, portable_acls().into());

    // An ACL that is revoked after the cut-over stays revoked.
    target.remove_acls(&portable_acls()).await.unwrap();
    cut_over(&node, &from, &[]).await;
    assert!(acls(&target).await.is_empty());
    let bounded = [("cleanup.policy", "compact,delete"), ("retention.bytes", "5000000")];
    create_topic(&source, "balances", 1, &bounded).await;
    let notices = cut_over(&node, &from, &[]).await.stderr();
    assert_has(&notices, "It covers topic payments, which is cut over already");
    assert!(acls(&target).await.iter().all(|it| it.entry.permission == Permission::Deny));

    // A size limit would take live keys from a copy that is not compacted yet.
    assert_has(&notices, "Topic balances: skipped retention.bytes=5000000.");
    let balances = target.settings("balances").await.unwrap();
    assert_eq!(balances["retention.bytes"].value.as_deref(), Some("-1"));
}
