//! Clusters with more partitions than a node runs campaigns for at once.

use esker_client::{Client, OffsetQuery};
use esker_tests::{Esker, Minio};
use kafka_protocol::messages::MetadataRequest;

use crate::log::create_topic;
use crate::wait::{expect, until};

const TOPIC: &str = "wide";

async fn client(nodes: &[Esker]) -> Client {
    let client = Client::connect(&nodes[0].bootstrap()).await.unwrap();
    client.with_retry_timeout(esker_tests::WAIT_LIMIT)
}

/// Each partition's leader epoch, once all are in sync and led from their preferred nodes.
async fn settled_epochs(client: &Client) -> Vec<i32> {
    let everything = MetadataRequest::default().with_topics(None);
    until("every partition is led from its preferred node", async || {
        let metadata =
            client.retry(|| async { client.any_broker().await?.call(&everything).await });
        let topics = metadata.await.unwrap().topics;
        let topic =
            topics.iter().find(|it| it.name.as_ref().is_some_and(|it| it.as_str() == TOPIC));
        let partitions = &topic.ok_or("no such topic")?.partitions;
        let unsettled = partitions.iter().filter(|it| {
            it.replica_nodes.first() != Some(&it.leader_id)
                || it.isr_nodes.len() < it.replica_nodes.len()
        });
        expect(unsettled.count(), |count| *count == 0)?;
        Ok(Vec::from_iter(partitions.iter().map(|it| it.leader_epoch)))
    })
    .await
}

#[tokio::test]
async fn a_restart_of_every_node_takes_about_one_election_for_each_partition() {
    const PARTITIONS: i32 = 1200;
    let minio = Minio::start().await;
    let mut nodes = Esker::start_cluster(3, |node| node.on(&minio)).await;
    let first_client = client(&nodes).await;
    create_topic(&first_client, TOPIC, PARTITIONS, &[("remote.storage.enable", "false")]).await;
    let before: i32 = settled_epochs(&first_client).await.iter().sum();

    nodes.iter_mut().for_each(Esker::kill);
    nodes.iter_mut().for_each(Esker::spawn);
    for node in &mut nodes {
        node.ready().await;
    }
    let (client, partitions) = (client(&nodes).await, Vec::from_iter(0..PARTITIONS));
    let ends = client.offsets(TOPIC, &partitions, OffsetQuery::Latest).await.unwrap();
    assert_eq!(ends.len(), partitions.len());
    let elections = settled_epochs(&client).await.iter().sum::<i32>() - before;
    assert!((PARTITIONS..=PARTITIONS * 6 / 5).contains(&elections), "{elections} elections");
    nodes.iter_mut().for_each(Esker::assert_no_crash);
}
