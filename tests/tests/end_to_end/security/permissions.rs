//! Every API, operation and route is called without a login, and by users with no right, with one
//! right, with all rights but one, and with all rights. Apache Kafka gives the expected answers for
//! its APIs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use esker_access::{
    Binding, CLUSTER, Entry, Filter, Operation, Pattern, PatternType, Permission, ResourceType,
    principal_of,
};
use esker_api_types::operator::{Copy, Operation as EskerOperation};
use esker_api_types::queue::{Position, QueueCommand};
use esker_client::{Client, Connection, Error, check, text};
use esker_protocol::{SERVED, message};
use esker_tests::{Esker, Kafka, KafkaOptions, eventually, http};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use uuid::Uuid;

use super::{PASSWORD, quotas::batch, user, with_sasl};
use crate::log::create_topic;

/// The topic `hidden` exists too, and `absent` does not.
const RESOURCES: [(ResourceType, &str); 4] = [
    (ResourceType::Topic, "t"),
    (ResourceType::Group, "g"),
    (ResourceType::TransactionalId, "x"),
    (ResourceType::Cluster, CLUSTER),
];

/// Creates a user for each combination of rights, and returns their names. The ACLs are prefixed,
/// so that they also cover resources that do not exist.
async fn create_users(admin: &Client) -> Vec<String> {
    let binding =
        |name: &str, (resource_type, resource): (_, &str), operation, permission| Binding {
            principal: principal_of(name),
            pattern: Pattern {
                resource_type,
                pattern_type: if resource == CLUSTER {
                    PatternType::Literal
                } else {
                    PatternType::Prefixed
                },
                name: resource.into(),
            },
            entry: Entry { host: "*".into(), operation, permission },
        };
    let all = |name: &str| RESOURCES.map(|it| binding(name, it, Operation::All, Permission::Allow));
    let (mut names, mut acls) = (vec!["none".to_owned(), "all".to_owned()], all("all").to_vec());
    for resource @ (kind, _) in RESOURCES {
        for &operation in kind.operations() {
            let [only, but] = ["only", "but"].map(|how| format!("{how}-{operation}-{kind}"));
            acls.push(binding(&only, resource, operation, Permission::Allow));
            acls.push(binding(&but, resource, operation, Permission::Deny));
            acls.extend(all(&but));
            names.extend([only, but]);
        }
    }
    for name in &names {
        admin.set_password(name, &PASSWORD.into()).await.unwrap();
    }
    admin.add_acls(&acls).await.unwrap();
    eventually("the ACLs are in force", async || {
        admin.acls(&Filter::default()).await.unwrap().len() >= acls.len()
    })
    .await;
    names
}

/// By API, case and version: the error codes, the rights and the names in the answer.
type Answers = BTreeMap<(i16, &'static str, i16), Vec<String>>;

struct Caller<'a> {
    address: &'a str,
    /// `None` for a client that has not logged in.
    connection: Option<Connection>,
    answers: Answers,
}

impl Caller<'_> {
    /// Sends the request at the oldest and the newest version that can encode it, and records the
    /// answers.
    async fn send<T: Request<Response: Debug> + 'static>(
        &mut self,
        case: &'static str,
        request: T,
    ) {
        let served = SERVED.iter().find(|served| served.key as i16 == T::KEY).unwrap();
        let fits = |version: &i16| request.encode(&mut Vec::new(), *version).is_ok();
        let versions: Vec<_> = (served.min.max(T::VERSIONS.min)..=served.max.min(T::VERSIONS.max))
            .filter(fits)
            .collect();
        for version in BTreeSet::from([versions[0], versions[versions.len() - 1]]) {
            let connection = match &self.connection {
                Some(connection) => connection.clone(),
                None => Connection::open(self.address).await.unwrap(),
            };
            let comparable_fields = match connection.call_at(version, &request).await {
                Ok(answer) => comparable_fields(&format!("{answer:#?}")),
                Err(Error::Disconnected { .. }) if self.connection.is_none() => {
                    vec!["hung up".into()]
                }
                Err(error) => {
                    panic!("{:?} {case} v{version} at {}: {error}", served.key, self.address)
                }
            };
            self.answers.insert((T::KEY, case, version), comparable_fields);
        }
    }
}

fn comparable_fields(answer: &str) -> Vec<String> {
    let is_comparable = |line: &&str| {
        let names = ["\"t\",", "\"g\",", "\"x\",", "\"hidden\","];
        (line.contains("error_code: ") && !line.ends_with(" 0,"))
            || line.contains("authorized_operations: ")
            || line.starts_with("committed_offset")
            || names.iter().any(|name| line.ends_with(name))
    };
    let mut comparable_fields: Vec<_> =
        answer.lines().map(str::trim).filter(is_comparable).map(str::to_owned).collect();
    comparable_fields.sort();
    comparable_fields
}

/// Sends a request of every API. No request changes state that a later request depends on.
#[rustfmt::skip]
async fn send_every_request(caller: &mut Caller<'_>, ids: [Uuid; 2]) {
    // Builds one entry for the topic `t`, which the ACLs cover, and one for the topic `hidden`.
    macro_rules! both { ($row:path { $name:ident $(, $field:ident: $value:tt)* }) => {
        Vec::from(["t", "hidden"].map(|name| message!($row { $name: (text(name)) $(, $field: $value)* })))
    }}
    macro_rules! send { ($case:literal $($request:tt)*) => { caller.send($case, message!($($request)*)).await } }
    fn pair<T: From<kafka_protocol::protocol::StrBytes>>(name: &str) -> Vec<T> { vec![text(name), text("hidden")] }
    let (g, x, unknown_producer) = (|| text::<GroupId>("g"), || text::<TransactionalId>("x"), ProducerId(1 << 40));

    use produce_request::*;
    let mut topics = both!(TopicProduceData { name, partition_data: [PartitionProduceData { records: (Some(batch(1))) }] });
    topics.iter_mut().zip(ids).for_each(|(topic, id)| topic.topic_id = id);
    send!("" ProduceRequest { acks: 1, timeout_ms: 9000, topic_data: (topics) });
    let mut topics = both!(fetch_request::FetchTopic { topic, partitions: [fetch_request::FetchPartition {}] });
    topics.iter_mut().zip(ids).for_each(|(topic, id)| topic.topic_id = id);
    send!("" FetchRequest { topics: (topics) });
    send!("" ListOffsetsRequest { replica_id: ((-1).into()), topics: (both!(list_offsets_request::ListOffsetsTopic {
        name, partitions: [list_offsets_request::ListOffsetsPartition { timestamp: (-1) }] })) });
    send!("" OffsetForLeaderEpochRequest { topics: (both!(offset_for_leader_epoch_request::OffsetForLeaderTopic {
        topic, partitions: [offset_for_leader_epoch_request::OffsetForLeaderPartition {}] })) });
    send!("" DeleteRecordsRequest { timeout_ms: 9000, topics: (both!(delete_records_request::DeleteRecordsTopic {
        name, partitions: [delete_records_request::DeleteRecordsPartition {}] })) });
    send!("" DescribeProducersRequest { topics: (both!(describe_producers_request::TopicRequest { name, partition_indexes: (vec![0]) })) });

    use metadata_request::MetadataRequestTopic as Named;
    let named = |names: &[&str]| Some(Vec::from_iter(names.iter().map(|name| message!(Named { name: (Some(text(name))) }))));
    send!("all" MetadataRequest { topics: (None), include_topic_authorized_operations: true });
    send!("cluster" MetadataRequest { topics: (named(&[])), include_cluster_authorized_operations: true });
    send!("hidden" MetadataRequest { topics: (named(&["hidden"])) });
    send!("absent" MetadataRequest { topics: (named(&["t", "t-absent", "absent"])), allow_auto_topic_creation: false });
    send!("" DescribeTopicPartitionsRequest {});
    send!("named" DescribeTopicPartitionsRequest { topics: (both!(describe_topic_partitions_request::TopicRequest { name })) });
    send!("" CreateTopicsRequest { validate_only: true, topics: (Vec::from(["t", "t-new", "new"].map(|name| {
        message!(create_topics_request::CreatableTopic { name: (text(name)), num_partitions: 1, replication_factor: 1 }) }))) });
    send!("" CreatePartitionsRequest { validate_only: true, timeout_ms: 9000, topics: (both!(
        create_partitions_request::CreatePartitionsTopic { name, count: 2, assignments: (None) })) });
    send!("" DeleteTopicsRequest { timeout_ms: 9000, topic_names: (vec![text("t-absent"), text("absent")]) });
    macro_rules! resources { ($row:path) => {
        Vec::from([(2, "t"), (2, "hidden"), (32, "g"), (4, "1")].map(|(kind, name)| message!($row { resource_type: (kind), resource_name: (text(name)) })))
    }}
    send!("" DescribeConfigsRequest { resources: (resources!(describe_configs_request::DescribeConfigsResource)) });
    send!("" AlterConfigsRequest { validate_only: true, resources: (resources!(alter_configs_request::AlterConfigsResource)) });
    send!("" IncrementalAlterConfigsRequest { validate_only: true, resources: (resources!(incremental_alter_configs_request::AlterConfigsResource)) });

    send!("group" FindCoordinatorRequest { key: (text("g")) });
    send!("groups" FindCoordinatorRequest { coordinator_keys: (pair("g")) });
    send!("transactions" FindCoordinatorRequest { key_type: 1, coordinator_keys: (pair("x")) });
    send!("" JoinGroupRequest { group_id: (g()) });
    send!("" SyncGroupRequest { group_id: (g()), protocol_type: (Some(text("a"))), protocol_name: (Some(text("a"))) });
    send!("" HeartbeatRequest { group_id: (g()) });
    send!("" LeaveGroupRequest { group_id: (g()), members: [leave_group_request::MemberIdentity { member_id: (text("m")) }] });
    send!("" ConsumerGroupHeartbeatRequest { group_id: (g()), member_id: (text("m")), member_epoch: 1, subscribed_topic_names: (Some(vec![text("t")])) });
    send!("" ConsumerGroupDescribeRequest { group_ids: (pair("g")) });
    send!("" DescribeGroupsRequest { groups: (pair("g")), include_authorized_operations: true });
    send!("" ListGroupsRequest {});
    send!("" DeleteGroupsRequest { groups_names: (vec![text("g-absent"), text("absent")]) });
    send!("" OffsetCommitRequest { group_id: (g()), topics: (both!(offset_commit_request::OffsetCommitRequestTopic {
        name, partitions: [offset_commit_request::OffsetCommitRequestPartition {}] })) });
    send!("" OffsetDeleteRequest { group_id: (g()), topics: (both!(offset_delete_request::OffsetDeleteRequestTopic {
        name, partitions: [offset_delete_request::OffsetDeleteRequestPartition { partition_index: 9 }] })) });
    use offset_fetch_request::*;
    send!("one" OffsetFetchRequest { group_id: (g()), topics: (Some(both!(OffsetFetchRequestTopic { name, partition_indexes: (vec![0]) }))) });
    send!("all" OffsetFetchRequest { groups: [OffsetFetchRequestGroup { group_id: (g()), topics: (None) }] });
    send!("named" OffsetFetchRequest { groups: [OffsetFetchRequestGroup {
        group_id: (g()), topics: (Some(both!(OffsetFetchRequestTopics { name, partition_indexes: (vec![0]) }))) }] });

    // As `g` is a consumer group, none of these finds a queue.
    send!("" ShareGroupHeartbeatRequest { group_id: (g()), member_id: (text("m")), member_epoch: 1, subscribed_topic_names: (Some(vec![text("t")])) });
    send!("" ShareGroupDescribeRequest { group_ids: (pair("g")) });
    let member = || Some(text("AAAAAAAAAAAAAAAAAAAA1A"));
    send!("" ShareFetchRequest { group_id: (Some(g())), member_id: (member()), share_session_epoch: 5 });
    send!("" ShareAcknowledgeRequest { group_id: (Some(g())), member_id: (member()), share_session_epoch: 5 });
    send!("" DescribeShareGroupOffsetsRequest { groups: [describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestGroup {
        group_id: (text("g-absent")), topics: (Some(both!(describe_share_group_offsets_request::DescribeShareGroupOffsetsRequestTopic { topic_name, partitions: (vec![0]) }))) }] });
    send!("" AlterShareGroupOffsetsRequest { group_id: (g()), topics: (both!(alter_share_group_offsets_request::AlterShareGroupOffsetsRequestTopic { topic_name })) });
    send!("" DeleteShareGroupOffsetsRequest { group_id: (g()), topics: (both!(delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic { topic_name })) });

    send!("idempotent" InitProducerIdRequest { transactional_id: (None) });
    send!("" InitProducerIdRequest { transactional_id: (Some(x())), transaction_timeout_ms: 9000 });
    send!("" AddPartitionsToTxnRequest { v3_and_below_transactional_id: (x()), v3_and_below_producer_id: (unknown_producer),
        v3_and_below_topics: (both!(add_partitions_to_txn_request::AddPartitionsToTxnTopic { name, partitions: (vec![0]) })) });
    send!("" AddOffsetsToTxnRequest { transactional_id: (x()), producer_id: (unknown_producer), group_id: (g()) });
    send!("" TxnOffsetCommitRequest { transactional_id: (x()), producer_id: (unknown_producer), group_id: (g()), topics: (both!(
        txn_offset_commit_request::TxnOffsetCommitRequestTopic { name, partitions: [txn_offset_commit_request::TxnOffsetCommitRequestPartition {}] })) });
    send!("" EndTxnRequest { transactional_id: (x()), producer_id: (unknown_producer) });
    send!("" DescribeTransactionsRequest { transactional_ids: (pair("x")) });
    send!("" ListTransactionsRequest {});

    // Connecting has already sent ApiVersions once, and Kafka allows no second one before a login.
    if caller.connection.is_some() {
        send!("" ApiVersionsRequest { client_software_name: (text("a")), client_software_version: (text("1")) });
    }
    send!("" DescribeClusterRequest { include_cluster_authorized_operations: true });
    send!("" DescribeLogDirsRequest { topics: (Some(Vec::new())) });
    send!("" ListConfigResourcesRequest { resource_types: (vec![2]) });
    send!("" ElectLeadersRequest { topic_partitions: (Some(both!(elect_leaders_request::TopicPartitions { topic, partitions: (vec![0]) }))) });
    send!("" ListPartitionReassignmentsRequest {});
    send!("" AlterPartitionReassignmentsRequest { topics: (both!(alter_partition_reassignments_request::ReassignableTopic {
        name, partitions: [alter_partition_reassignments_request::ReassignablePartition {}] })) });
    send!("" DescribeAclsRequest { resource_type_filter: 2, resource_name_filter: (Some(text("t-1"))), pattern_type_filter: 2,
        principal_filter: (None), host_filter: (None), operation: 1, permission_type: 1 });
    send!("" CreateAclsRequest { creations: (Vec::from([2, 4].map(|kind| message!(create_acls_request::AclCreation { resource_type: (kind),
        resource_name: (text("z")), resource_pattern_type: 3, principal: (text("User:z")), host: (text("*")), operation: 3, permission_type: 3 })))) });
    send!("" DeleteAclsRequest { filters: [delete_acls_request::DeleteAclsFilter { resource_type_filter: 1, pattern_type_filter: 1, operation: 1, permission_type: 1 }] });
    send!("" DescribeClientQuotasRequest {});
    use alter_client_quotas_request::*;
    send!("" AlterClientQuotasRequest { validate_only: true, entries: (Vec::from([("x", 1.0), ("y", -1.0), ("z", 1.5)].map(|(name, rate)| message!(EntryData {
        entity: [EntityData { entity_type: (text("user")), entity_name: (Some(text(name))) }], ops: [OpData { key: (text("producer_byte_rate")), value: (rate) }] })))) });
    send!("" DescribeUserScramCredentialsRequest { users: (Some(Vec::from(["all", "absent"].map(|name| {
        message!(describe_user_scram_credentials_request::UserName { name: (text(name)) }) })))) });
    use alter_user_scram_credentials_request::*;
    send!("" AlterUserScramCredentialsRequest { deletions: [ScramCredentialDeletion { name: (text("absent")), mechanism: 1 }],
        upsertions: [ScramCredentialUpsertion { name: (text("x")), mechanism: 1, iterations: 1 }] });
}

async fn transcript(open: &str, secure: &str) -> BTreeMap<String, Answers> {
    let admin = Client::connect(open).await.unwrap();
    for topic in ["t", "hidden"] {
        create_topic(&admin, topic, 1, &[]).await;
        for group in ["g", "hidden"] {
            admin.commit(group, topic, &[(0, 0)].into()).await.unwrap();
        }
    }
    let broker = admin.any_broker().await.unwrap();
    let topics = broker.call(&message!(MetadataRequest { topics: (None) })).await.unwrap().topics;
    let id = |name: &str| topics.iter().find(|it| it.name == Some(text(name))).unwrap().topic_id;
    for id in ["x", "hidden"] {
        let find = message!(FindCoordinatorRequest { key: (text(id)), key_type: 1 });
        let init = message!(InitProducerIdRequest {
            transactional_id: (Some(text(id))),
            transaction_timeout_ms: 9000
        });
        let begin = || async {
            broker.call(&find).await.and(check(broker.call(&init).await?.error_code, None))
        };
        admin.retry(begin).await.unwrap();
    }
    let mut transcript = BTreeMap::new();
    for name in create_users(&admin).await.into_iter().map(Some).chain([None]) {
        let connection = match &name {
            Some(name) => Some(Connection::open_with(secure, user(name)).await.unwrap()),
            None => None,
        };
        let mut caller = Caller { address: secure, connection, answers: Answers::new() };
        send_every_request(&mut caller, ["t", "hidden"].map(id)).await;
        transcript.insert(name.unwrap_or("nobody".into()), caller.answers);
    }
    transcript
}

#[tokio::test]
async fn every_api_requires_the_same_rights_as_in_apache_kafka() {
    let options = KafkaOptions { secure: Some("SASL_PLAINTEXT"), ..KafkaOptions::default() };
    let (kafka, mut esker) =
        tokio::join!(Kafka::start(options), Esker::new().secure("SASL_PLAINTEXT").start());
    let addresses =
        [kafka.bootstrap(), kafka.secure_address(), esker.bootstrap(), esker.secure_address()];
    let (expected, actual) = tokio::join!(
        transcript(&addresses[0], &addresses[1]),
        transcript(&addresses[2], &addresses[3])
    );
    drop(kafka);

    let called: BTreeSet<_> = actual["all"].keys().map(|(key, ..)| *key).collect();
    let uncalled = SERVED.iter().map(|it| it.key).filter(|key| !called.contains(&(*key as i16)));
    assert_eq!(uncalled.collect::<Vec<_>>(), [ApiKey::SaslHandshake, ApiKey::SaslAuthenticate]);
    let mut differences = BTreeMap::<_, (String, Vec<&str>)>::new();
    for (name, answers) in &expected {
        for (case @ (key, label, version), expected) in answers {
            let actual = &actual[name][case];
            if actual != expected {
                let case = format!("{:?} {label} v{version}", ApiKey::try_from(*key).unwrap());
                let shown = format!("\n    Kafka: {expected:?}\n    Esker: {actual:?}");
                differences.entry(case).or_insert((shown, Vec::new())).1.push(name);
            }
        }
    }
    let differences = differences.iter().map(|(case, (shown, names))| {
        format!("{case}, for {} and {} more{shown}\n", names[0], names.len() - 1)
    });
    assert_eq!(differences.len(), 0, "\n{}", differences.collect::<String>());
    esker.assert_quiet();
}

#[tokio::test]
async fn every_operation_and_route_requires_its_right() {
    let mut node = with_sasl(Esker::new()).start().await;
    let admin = super::client(&node, "admin").await;
    create_topic(&admin, "t", 1, &[]).await;
    create_topic(&admin, "hidden", 1, &[]).await;
    create_users(&admin).await;

    let (topic, absent) = (|| "t".to_owned(), 9);
    let unknown_id = || Uuid::from_u128(9).to_string();
    let copy = Copy { topic: topic(), partition: 0, from: 0, until: 0, log_start: None };
    let queue = |command| EskerOperation::Queue {
        queue: "g".into(),
        order: command,
        idempotency_key: None,
    };
    let operations = [
        (EskerOperation::TierStatus { topic: None }, "describe-cluster"),
        (EskerOperation::TierFlush { topic: None }, "alter-cluster"),
        (EskerOperation::TierVerify { topic: None }, "alter-cluster"),
        (EskerOperation::TierGc { topic: None, dry_run: true }, "alter-cluster"),
        (EskerOperation::ClusterStatus, "describe-cluster"),
        (EskerOperation::Drain { node: absent }, "alter-cluster"),
        (EskerOperation::Resume { node: absent }, "alter-cluster"),
        (EskerOperation::Remove { node: absent }, "alter-cluster"),
        (EskerOperation::Rebalance, "alter-cluster"),
        (EskerOperation::Copy(copy), "write-topic"),
        (EskerOperation::SealCopy { topic: topic(), partition: 0 }, "alter-topic"),
        (
            EskerOperation::PreviewRetention { topic: topic(), changes: vec![] },
            "alter-configs-topic",
        ),
        (EskerOperation::UndoPeriod { topic: topic() }, "describe-topic"),
        (EskerOperation::DeletedTopics, "describe-cluster"),
        (EskerOperation::RecoverTopic { id: unknown_id(), name: topic() }, "alter-cluster"),
        (EskerOperation::PurgeTopic { id: unknown_id() }, "alter-cluster"),
        (EskerOperation::RecoverRecords { topic: topic(), dry_run: true }, "alter-cluster"),
        (EskerOperation::PurgeRecords { topic: topic() }, "alter-cluster"),
        (
            EskerOperation::RestartPartitions {
                topic: topic(),
                partitions: vec![0],
                dry_run: true,
                confirmed_ends: Vec::new(),
            },
            "alter-cluster",
        ),
        (EskerOperation::Health, "describe-cluster"),
        (EskerOperation::Lag { name: "g".into() }, "describe-group"),
        (queue(QueueCommand::Describe {}), "describe-group"),
        (queue(QueueCommand::Peek { limit: None, dead: false }), "read-group"),
        (queue(QueueCommand::Pause {}), "alter-configs-group"),
        (queue(QueueCommand::Delete {}), "delete-group"),
    ];
    let names = operations.iter().map(|(it, _)| it.name()).chain([EskerOperation::Queues.name()]);
    assert_eq!(
        BTreeSet::from_iter(names),
        BTreeSet::from_iter(EskerOperation::NAMES.iter().copied())
    );
    admin
        .order("hidden", QueueCommand::Seek { to: Position::Earliest, topics: vec![topic()] })
        .await
        .unwrap();
    assert_eq!(admin.queues().await.unwrap().len(), 1);
    assert_eq!(super::client(&node, "all").await.queues().await.unwrap(), []);
    for (operation, right) in operations {
        let anonymous = Connection::open(&node.bootstrap()).await.unwrap();
        assert!(matches!(anonymous.operate(&operation).await, Err(Error::Disconnected { .. })));
        for (name, is_allowed) in [("none", false), (&format!("but-{right}"), false), ("all", true)]
        {
            let connection = Connection::open_with(&node.bootstrap(), user(name)).await.unwrap();
            let refusal = connection.operate(&operation).await.err().map(|it| it.to_string());
            assert_eq!(
                !refusal.is_some_and(|it| it.contains("needs the right")),
                is_allowed,
                "{operation:?} {name}"
            );
        }
    }

    let user = super::client(&node, "all").await;
    let set = async |key: &str, value: &str| {
        user.alter_group_settings("g2", &[(key.into(), Some(value.into()))], false).await
    };
    for key in ["queue.topics", "errors.deadletterqueue.topic.name"] {
        assert_eq!(
            set(key, "hidden").await.unwrap_err().code(),
            Some(ResponseError::TopicAuthorizationFailed)
        );
    }
    set("queue.topics", "t").await.unwrap();
    set("consumer.session.timeout.ms", "9000").await.unwrap();
    assert_eq!(
        user.group_settings("g2").await.unwrap().values().filter(|it| it.overridden).count(),
        2
    );

    let address = node.http_address();
    let call = async |method: &str, path: &str, name: Option<&str>| {
        let login = name
            .map(|name| format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{PASSWORD}"))));
        let headers = Vec::from_iter(login.as_deref().map(|login| ("Authorization", login)));
        let path = path
            .replace("{topic}", "t")
            .replace("{queue}", "g")
            .replace("{group}", "g")
            .replace("{partition}", "0");
        http::send(&address, &method.to_uppercase(), &path, &headers, b"").await.unwrap()
    };
    // A test in the server checks that `openapi.json` matches the table of routes.
    let described = call("get", "/v1/openapi.json", None).await.json();
    for (path, methods) in described["paths"].as_object().unwrap() {
        for (method, route) in methods.as_object().unwrap() {
            let right = route["x-permission"].as_str().unwrap();
            let is_on_resource = !["nothing", "login"].contains(&right);
            let (anonymous, without_rights) =
                (call(method, path, None).await, call(method, path, Some("none")).await);
            assert_eq!(anonymous.status == 401, right != "nothing", "{method} {path}");
            assert_eq!(without_rights.status == 403, is_on_resource, "{method} {path}");
            assert!(!without_rights.body.contains("\"hidden\""), "{method} {path}");
            if is_on_resource {
                assert_eq!(
                    call(method, path, Some(&format!("but-{right}"))).await.status,
                    403,
                    "{method} {path}"
                );
            }
            let with_all_rights = call(method, path, Some("all")).await;
            assert!(
                ![401, 403, 405].contains(&with_all_rights.status),
                "{method} {path}: {with_all_rights:?}"
            );
        }
    }
    assert_eq!(call("get", "/v1/topics", Some("only-describe-topic")).await.json()[0]["name"], "t");
    node.assert_quiet();
}
