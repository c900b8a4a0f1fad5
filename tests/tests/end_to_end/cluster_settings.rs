//! Settings of the whole cluster, through Kafka's tool and Esker's commands.

use std::process::Command;

use esker_client::{Client, Connection, Error, OffsetQuery, text};
use esker_segment::batch::Builder;
use esker_tests::{Authority, Deployment, Esker, Process, Shape, assert_has, eventually};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::InitProducerIdRequest;
use serde_json::{Value, json};

use crate::kafka_tools::{CONFIGS, assert_shows, run};
use crate::log::{Entry, LONG_AGO_MS, batch, create_topic};

async fn connect(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap()
}

/// Whether a Metadata request that allows it has the topic created.
async fn is_auto_created(client: &Client, topic: &str) -> bool {
    match client.topic_or_create(topic).await {
        Err(Error::UnknownTopic(_)) => false,
        created => created.map(|_| true).unwrap(),
    }
}

#[tokio::test]
async fn kafkas_tool_sets_a_default_that_topics_inherit_at_once() {
    let deployment = Deployment::start(Shape::Cluster).await;
    let configs = async |arguments: &str| run(&deployment, CONFIGS, arguments).await;
    let client = deployment.client().await;
    let forever = [("log.retention.ms".to_owned(), Some("-1".to_owned()))];
    client.alter_cluster_settings(&forever, false).await.unwrap();
    create_topic(&client, "inherits", 1, &[]).await;
    create_topic(&client, "overrides", 1, &[("retention.ms", "-1")]).await;
    let old = batch(Builder::new(), &[Entry { timestamp_ms: LONG_AGO_MS, value: b"old".to_vec() }]);
    for topic in ["inherits", "overrides"] {
        let attempt = || async {
            client.leader(topic, 0).await?.produce(topic, 0, -1, old.clone()).await?.await
        };
        client.retry(attempt).await.unwrap();
    }
    let start = async |topic| client.offsets(topic, &[0], OffsetQuery::Earliest).await.unwrap()[&0];

    let defaults = "--entity-type brokers --entity-default";
    configs(&format!("--alter {defaults} --add-config log.retention.ms=60000")).await;
    eventually("the old record has expired", async || start("inherits").await == 1).await;
    assert_eq!(start("overrides").await, 0);

    let inherited = "DYNAMIC_DEFAULT_BROKER_CONFIG:log.retention.ms=60000, \
                     DEFAULT_CONFIG:log.retention.ms=604800000}";
    assert_shows(
        &configs("--describe --all --topic overrides").await,
        &[&format!("synonyms={{DYNAMIC_TOPIC_CONFIG:retention.ms=-1, {inherited}")],
    );
    assert_shows(
        &configs("--describe --all --broker 2").await,
        &[inherited, "transaction.max.timeout.ms=900000", "default.replication.factor=3"],
    );
    deployment.finish_quietly();
}

#[tokio::test]
async fn the_settings_of_topics_and_transactions_apply_and_survive_a_kill() {
    let mut node = Esker::new().start().await;
    let client = connect(&node).await;
    assert!(!is_auto_created(&client, "__transaction_state").await);
    node.run(&["cluster", "set", "num.partitions=3"]).await;
    assert_eq!(client.topic_or_create("made").await.unwrap().partitions.len(), 3);

    node.run(&["cluster", "set", "default.replication.factor=2"]).await;
    let refused = client.topic_or_create("wide").await.unwrap_err();
    assert_eq!(refused.code(), Some(ResponseError::InvalidReplicationFactor));

    let init = InitProducerIdRequest::default()
        .with_transactional_id(Some(text("sink")))
        .with_transaction_timeout_ms(3_600_000);
    let init_error = async |node: &Esker| {
        let broker = Connection::open(&node.bootstrap()).await.unwrap();
        ResponseError::try_from_code(broker.call(&init).await.unwrap().error_code)
    };
    assert_eq!(init_error(&node).await, Some(ResponseError::InvalidTransactionTimeout));

    let set = "cluster set auto.create.topics.enable=FALSE delete.topic.enable=false \
               transaction.max.timeout.ms=3600000";
    node.run(&Vec::from_iter(set.split_whitespace())).await;
    node.kill();
    node.restart().await;
    let client = connect(&node).await;
    assert!(!is_auto_created(&client, "typo").await);
    let refused = client.delete_topic("made").await.unwrap_err();
    assert_eq!(refused.code(), Some(ResponseError::TopicDeletionDisabled));
    eventually("a timeout of an hour is allowed", async || init_error(&node).await.is_none()).await;

    let unset = ["delete.topic.enable", "default.replication.factor", "transaction.max.timeout.ms"];
    node.run(&[&["cluster", "unset"], &unset[..]].concat()).await;
    client.delete_topic("made").await.unwrap();
    let shown: Value =
        serde_json::from_str(&node.run(&["cluster", "settings", "--json"]).await).unwrap();
    assert_eq!(shown, json!({"auto.create.topics.enable": "false", "num.partitions": "3"}));
    assert_has(&node.run(&["cluster", "settings", "--all"]).await, "log.retention.ms");

    let mistyped = ["cluster", "unset", "num.partition", "--bootstrap", &node.bootstrap()];
    let mut mistyped = Process::spawn(&mut node.command(&mistyped));
    assert!(!mistyped.wait().await.success());
    assert_has(&mistyped.stderr(), "Did you mean num.partitions?");
    node.assert_no_crash();
}

#[tokio::test]
async fn eskers_own_topics_do_not_inherit_a_default_that_would_break_them() {
    let node = Esker::new().start().await;
    let esker = async |line: &str| node.run(&Vec::from_iter(line.split(' '))).await;
    esker("cluster set log.cleanup.policy=compact log.retention.bytes=1 delete.topic.enable=false")
        .await;
    esker("queue create q --topic jobs").await;
    let client = connect(&node).await;
    let value =
        async |topic, name| client.settings(topic).await.unwrap().remove(name).unwrap().value;
    for topic in ["jobs", "q.dead"] {
        assert_eq!(value(topic, "cleanup.policy").await.unwrap(), "delete");
    }
    assert_eq!(value("q.dead", "retention.bytes").await.unwrap(), "-1");

    esker("cluster unset log.retention.bytes").await;
    assert_has(&esker("bench --size 1MiB").await, "MiB");
}

#[tokio::test]
async fn a_certificates_subject_is_mapped_to_its_user() {
    let authority = Authority::new().await;
    let ca = authority.path("ca.pem");
    let node = authority.serve(Esker::new(), "node").flag("--tls-client-ca", &ca);
    let mut node = node.flag("--super-users", "CN=user").start().await;
    for name in ["Shop", "stranger"] {
        authority.issue(name, "DNS:client", 1).await;
    }
    let files = |name: &str| ["pem", "key"].map(|end| authority.path(&format!("{name}.{end}")));
    let esker_as = async |name: &str, line: &str| {
        let [certificate, key] = files(name);
        let mut command = node.command(&Vec::from_iter(line.split(' ')));
        command.args(["--bootstrap", &node.bootstrap(), "--tls-ca", &ca]);
        command.args(["--tls-client-cert", &certificate, "--tls-client-key", &key]);
        let mut process = Process::spawn(&mut command);
        let succeeded = process.wait().await.success();
        (succeeded, process.stdout() + &process.stderr())
    };
    let rules = "ssl.principal.mapping.rules=RULE:^CN=(S.*)$/$1/L,RULE:CN=user/$0/";
    for line in [
        "topic create events",
        "acl grant shop viewer --topic events",
        "acl allow shop alter-configs --cluster",
        &format!("cluster set {rules}"),
    ] {
        let (succeeded, output) = esker_as("user", line).await;
        assert!(succeeded, "{line}: {output}");
    }
    assert_has(&esker_as("Shop", "topic list").await.1, "events");

    // Whoever may alter settings must not thereby become a super user.
    let promotion = "cluster set ssl.principal.mapping.rules=RULE:.*/CN=user/";
    assert_has(&esker_as("Shop", promotion).await.1, "needs the right to alter the cluster");

    let [certificate, key] = files("stranger");
    let mut curl = Command::new("curl");
    curl.args([
        "--silent",
        "--noproxy",
        "*",
        "--cacert",
        &ca,
        "--cert",
        &certificate,
        "--key",
        &key,
    ]);
    let answer =
        Process::run(curl.arg(format!("https://{}/v1/topics", node.http_address())), "").await;
    assert_has(&answer, "gives a user for CN=stranger");
    node.assert_no_crash();
}
