//! Any node answers OffsetFetch, because librdkafka does not ask again after NOT_COORDINATOR.

use esker_client::{Offsets, text};
use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;

use crate::cluster::{Cluster, INITIAL_NODES};
use crate::log::create_topic;

/// The error code and the offsets that a node answers, in the oldest and the newest form.
async fn ask(cluster: &Cluster, id: i32) -> [(i16, Vec<i64>); 2] {
    let node = cluster.connection(id).await;
    let old = OffsetFetchRequest::default().with_group_id(text("readers")).with_topics(None);
    let old = node.send_at(7, &old).await.unwrap().await.unwrap();
    let group = OffsetFetchRequestGroup::default().with_group_id(text("readers")).with_topics(None);
    let new = OffsetFetchRequest::default().with_groups(vec![group]);
    let new = node.send_at(9, &new).await.unwrap().await.unwrap().groups.remove(0);
    let old_offsets = old.topics.iter().flat_map(|it| &it.partitions).map(|it| it.committed_offset);
    let new_offsets = new.topics.iter().flat_map(|it| &it.partitions).map(|it| it.committed_offset);
    [(old.error_code, old_offsets.collect()), (new.error_code, new_offsets.collect())]
}

#[tokio::test]
async fn a_node_that_is_not_the_coordinator_passes_the_request_on() {
    let cluster = Cluster::start().await;
    let client = cluster.client(1).await;
    create_topic(&client, "events", 2, &[]).await;
    client.commit("readers", "events", &Offsets::from([(0, 7), (1, 9)])).await.unwrap();
    for id in INITIAL_NODES {
        assert_eq!(ask(&cluster, id).await, [(0, vec![7, 9]), (0, vec![7, 9])], "node {id}");
    }
    cluster.finish();
}
