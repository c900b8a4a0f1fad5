//! Stock clients and Kafka's own tools, with their usual settings.

use std::fs;

use esker_access::sasl::Mechanism;
use esker_tests::{Authority, Esker, Issuer, Process, assert_has, eventually, tools};

use super::{PASSWORD, audit_log, create_user, with_sasl};
use crate::program::Program;

#[tokio::test]
async fn each_client_connects_with_each_mechanism_and_logs_in_again() {
    let (files, issuer) = tokio::join!(Authority::new(), Issuer::new("one"));
    fs::write(files.path("keys"), issuer.key_set()).unwrap();
    fs::write(files.path("token"), issuer.sign(&Issuer::claims("ann", 3600))).unwrap();
    let node = files
        .serve(with_sasl(Esker::new()), "node")
        .variable("ESKER_TLS_CA", &files.path("ca.pem"));
    let node = node.flag("--oauth-jwks", &files.path("keys")).flag("--oauth-audience", "esker");
    let mut node = node.flag("--reauthenticate-after", "4s").start().await;
    create_user(&node, "ann", "editor").await;
    node.run(&["topic", "create", "shop.orders"]).await;

    let (address, mut expected) = (node.bootstrap(), String::new());
    let command = |program: Program, mechanism, verb, arguments: &[&str]| {
        let secret =
            if mechanism == Mechanism::OauthBearer { &files.path("token") } else { PASSWORD };
        let mut command = program.command(verb, &address, arguments);
        command.env("LOGIN", format!("{mechanism} ann {secret} {}", files.path("ca.pem")));
        command
    };
    for program in [Program::Java, Program::ConfluentKafka, Program::FranzGo] {
        for &mechanism in Mechanism::ALL {
            let mut produce =
                command(program, mechanism, "produce", &["shop.orders", "0", "none", "all", "a=b"]);
            Process::run(&mut produce, &format!("key\t{program:?} {mechanism}\n")).await;
            expected += &format!("{program:?} {mechanism}\n");
        }
    }
    assert_eq!(node.run(&["consume", "shop.orders"]).await, expected);

    // A subscription pattern matches only the topics that its user may see.
    node.run(&["topic", "create", "payroll", "--partitions", "3"]).await;
    let arguments = ["^.*", "shop.readers", "consumer"];
    let mut member =
        Process::spawn(&mut command(Program::Java, Mechanism::ScramSha256, "member", &arguments));
    eventually("the member is assigned its partition", async || {
        member.stdout().contains("assigned 0\n")
    })
    .await;
    assert!(!node.run(&["group", "describe", "shop.readers"]).await.contains("payroll"));
    // The audit log has at most one line per connection in each time window, so a second line shows
    // that the connection logged in again.
    eventually("a connection has logged in again", async || {
        member.assert_running();
        let logins = audit_log(&node).into_iter().filter(|it| it["principal"] == "User:ann");
        let mut seen = std::collections::BTreeSet::new();
        logins.filter(|it| it["event"] == "login").any(|it| !seen.insert(it["detail"].to_string()))
    })
    .await;
    node.assert_quiet();
}

#[tokio::test]
async fn kafkas_tools_manage_users_acls_and_quotas() {
    let mut node = with_sasl(Esker::new()).start().await;
    let properties = node.data_directory().with_file_name("admin.properties");
    let text = format!(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-256\nsasl.jaas.config=\\\n  \
         org.apache.kafka.common.security.scram.ScramLoginModule required \\\n  \
         username=\"admin\" password=\"{}\";\n",
        PASSWORD.replace('ü', "\\u00fc")
    );
    fs::write(&properties, text).unwrap();
    let tool = async |class: &str, arguments: &str| {
        let mut command = tools::java(tools::SMALL_JVM, class);
        command
            .args(["--bootstrap-server", &node.bootstrap(), "--command-config"])
            .arg(&properties);
        Process::run(command.args(arguments.split(' ')), "").await
    };
    let (acls, configs) =
        ("org.apache.kafka.tools.AclCommand", "org.apache.kafka.tools.ConfigCommand");
    let bob = "--entity-type users --entity-name bob";
    tool(configs, &format!("--alter {bob} --add-config SCRAM-SHA-512=[password=secret]")).await;
    tool(configs, &format!("--alter {bob} --add-config producer_byte_rate=1048576")).await;
    let described = tool(configs, &format!("--describe {bob}")).await;
    assert_has(&described, "producer_byte_rate=1048576");
    assert_has(&described, "SCRAM-SHA-512=iterations=4096");
    assert_has(&node.run(&["quota", "list"]).await, "1.0 MiB");

    let grant =
        "--allow-principal User:bob --producer --topic logs --resource-pattern-type prefixed";
    tool(acls, &format!("--add {grant}")).await;
    assert_has(
        &tool(acls, "--list --topic logs-1 --resource-pattern-type match").await,
        "User:bob",
    );
    let as_bob = || {
        let mut command = node.command(&["produce", "logs-1", "--bootstrap", &node.bootstrap()]);
        command.env("ESKER_SASL_USER", "bob").env("ESKER_SASL_PASSWORD", "secret");
        command
    };
    Process::run(&mut as_bob(), "line\n").await;
    tool(acls, &format!("--remove --force {grant}")).await;
    let mut refused = Process::spawn(&mut as_bob());
    refused.finish_input("line\n");
    assert!(!refused.wait().await.success());
    assert_has(&refused.stderr(), "the ACLs do not allow this");
    tool(configs, &format!("--alter {bob} --delete-config SCRAM-SHA-512")).await;
    assert!(!node.run(&["user", "list"]).await.contains("bob"));
    node.assert_quiet();
}
