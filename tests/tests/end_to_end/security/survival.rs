//! Users, ACLs and quotas outlive nodes and clusters.

use esker_client::{Client, NewTopic};
use esker_tests::{Esker, Process};
use kafka_protocol::ResponseError;
use tempfile::TempDir;

use super::{PASSWORD, client, enrol, with_sasl};

async fn check_rights(node: &Esker) {
    let ann: Client = client(node, "ann").await;
    let names = ann.metadata(None).await.unwrap().topics.into_iter().map(|topic| topic.name);
    assert_eq!(names.collect::<Vec<_>>(), ["shop.orders"]);
    let refused = ann.create_topic("shop.more", &NewTopic::default()).await.unwrap_err();
    assert_eq!(refused.code(), Some(ResponseError::TopicAuthorizationFailed));
    assert!(node.run(&["quota", "list"]).await.contains("2.0 MiB"));
}

#[tokio::test]
async fn they_survive_the_loss_of_each_node_and_then_of_all() {
    let store = TempDir::new().unwrap();
    let url = format!("file://{}", store.path().display());
    let mut nodes =
        Esker::start_cluster(3, |node| with_sasl(node).flag("--object-store", &url)).await;
    enrol(&nodes[0], "ann", "subscriber").await;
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

    // Neither is given the first password, so all that they know is from the bucket.
    let bare = || {
        with_sasl(Esker::new()).variable("ESKER_ADMIN_PASSWORD", "").flag("--object-store", &url)
    };
    check_rights(&bare().variable("ESKER_READ_ONLY", "true").start().await).await;
    let heir = bare();
    let mut restore =
        heir.command(&["restore", "--take-over", "--object-store", &url, "--data-dir"]);
    Process::run(restore.arg(heir.data_directory()), "").await;
    let mut heir = heir.start().await;
    check_rights(&heir).await;

    // A later start does not put the first password back.
    let change = ["user", "password", "admin", "--bootstrap", &heir.bootstrap()];
    Process::run(&mut heir.command(&change), "another").await;
    heir.terminate().await;
    let heir =
        heir.variable("ESKER_ADMIN_PASSWORD", PASSWORD).variable("ESKER_SASL_PASSWORD", "another");
    check_rights(&heir.start().await).await;
}
