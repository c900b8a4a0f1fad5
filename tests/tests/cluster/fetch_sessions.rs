//! A fetch session hears of changes that bring no records.

use kafka_protocol::ResponseError::NotLeaderOrFollower;

use crate::cluster::{Cluster, others};
use crate::log::create_topic;
use crate::quiet_session::QuietSession;

const TOPIC: &str = "events";

#[tokio::test]
async fn a_quiet_session_hears_that_its_follower_or_leader_is_left_alone() {
    let mut cluster = Cluster::start().await;
    create_topic(&cluster.client(1).await, TOPIC, 1, &[]).await;
    for is_leader in [false, true] {
        let leader = cluster.settled_leaders(TOPIC).await[0];
        let survivor = if is_leader { leader } else { others(leader)[0] };
        let mut session = QuietSession::open(&cluster.nodes[&survivor], TOPIC).await;
        cluster.kill(&others(survivor));
        assert_eq!(session.await_news().await.error_code, NotLeaderOrFollower.code());
        cluster.restart(&others(survivor)).await;
    }
    cluster.finish();
}
