//! Users, ACLs and quotas survive the crash of a node, and a restore from the bucket.

use esker_client::{Client, NewTopic};
use esker_tests::{Esker, Process};
use kafka_protocol::ResponseError;
use tempfile::TempDir;

use super::{PASSWORD, client, create_user, with_sasl};

async fn check_rights(node: &Esker) {
    let ann: Client = client(node, "ann").await;
    let names = ann.metadata(None).await.unwrap().topics.into_iter().map(|topic| topic.name);
    assert_eq!(names.collect::<Vec<_>>(), ["shop.orders"]);
    let refused = ann.create_topic("shop.more", &NewTopic::default()).await.unwrap_err();
    assert_eq!(refused.code(), Some(ResponseError::TopicAuthorizationFailed));
    assert!(node.run(&["quota", "list"]).await.contains("2.0 MiB"));
}

#[tokio::test]
async fn users_acls_and_quotas_survive_the_loss_of_each_node_and_then_of_all_nodes() {
    let store = TempDir::new().unwrap();
    let url = format!("file://{}", store.path().display());
    let mut nodes =
        Esker::start_cluster(3, |node| with_sasl(node).flag("--object-store", &url)).await;
    create_user(&nodes[0], "ann", "subscriber").await;
    for command in [
        "topic create shop.orders",
        "topic create payroll",
        "quota set --user ann --consume 2MiB",
        "tier flush",
    ] {
        nodes[0].run(&command.split(' ').collect::<Vec<_>>()).await;
    }
    for index in 0..3 {
        nodes[index].kill();
        check_rights(&nodes[(index + 1) % 3]).await;
        nodes[index].restart().await;
    }
    drop(nodes);

    // Neither the read-only node nor the restored node is given the initial admin password, so
    // their users can only come from the bucket.
    let without_admin_password = || {
        with_sasl(Esker::new()).variable("ESKER_ADMIN_PASSWORD", "").flag("--object-store", &url)
    };
    check_rights(&without_admin_password().variable("ESKER_READ_ONLY", "true").start().await).await;
    let restored = without_admin_password();
    let mut restore =
        restored.command(&["restore", "--take-over", "--object-store", &url, "--data-dir"]);
    Process::run(restore.arg(restored.data_directory()), "").await;
    let mut restored = restored.start().await;
    check_rights(&restored).await;

    // A restart does not reset the admin's password to the initial password.
    let change = ["user", "password", "admin", "--bootstrap", &restored.bootstrap()];
    Process::run(&mut restored.command(&change), "another").await;
    restored.terminate().await;
    let restored = restored
        .variable("ESKER_ADMIN_PASSWORD", PASSWORD)
        .variable("ESKER_SASL_PASSWORD", "another");
    check_rights(&restored.start().await).await;
}
