//! The whole cluster's health, gathered from its nodes.

use std::sync::Arc;
use std::time::Duration;

use esker_access::ResourceType::{Group, Topic};
use esker_api_types::health::{Health, Lag, Vitals};
use esker_cluster::{ApiError, LeaderCall, PeerCall};
use esker_coordination::shard_for;
use esker_metadata::catalog::SHARDS;
use esker_security::Authorizer;
use esker_types::RaftGroup;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::cluster_status::cluster_status;
use crate::lag::{self, Wanted};
use crate::monitor::Monitor;
use crate::vitals;

/// An operator would rather see the other nodes' figures than wait for a node that hangs.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);

/// Asks a shard's leader how far its groups and queues are behind.
#[derive(Clone, Serialize, Deserialize)]
struct GetLags(u16, Wanted);

impl PeerCall for GetLags {
    const NAME: &str = "get-lags";
    type Response = Option<Vec<Lag>>;
}

impl LeaderCall for GetLags {
    fn group(&self) -> RaftGroup {
        RaftGroup::Shard(self.0)
    }

    fn is_not_leader(response: &Self::Response) -> bool {
        response.is_none()
    }

    fn is_idempotent(&self) -> bool {
        true
    }
}

#[derive(Serialize, Deserialize)]
struct GetVitals;

impl PeerCall for GetVitals {
    const NAME: &str = "get-vitals";
    type Response = Vitals;
}

pub fn register_calls(monitor: &Arc<Monitor>) {
    monitor.cluster.peers.register(monitor, |monitor, GetLags(shard, wanted)| async move {
        lag::answer(&monitor, shard, wanted).await
    });
    monitor
        .cluster
        .peers
        .register(monitor, |monitor, GetVitals| async move { vitals::measure(&monitor) });
}

async fn ask_shard(
    monitor: &Monitor,
    authorizer: &Authorizer,
    shard: u16,
    wanted: Wanted,
) -> Option<Vec<Lag>> {
    let calling = monitor.cluster.call_leader(GetLags(shard, wanted), Duration::ZERO);
    let mut lags = timeout(ANSWER_TIME_MAX, calling).await.ok()?.ok()??;
    lags.retain(|lag| authorizer.shows(Group, &lag.name));
    lags.iter_mut().for_each(|lag| lag.partitions.retain(|it| authorizer.shows(Topic, &it.topic)));
    Some(lags)
}

/// Returns the last measured lags that the principal may see, and whether every shard has answered.
pub async fn reader_lags(
    monitor: &Monitor,
    authorizer: &Authorizer,
    wanted: Wanted,
) -> (Vec<Lag>, bool) {
    let answers =
        join_all((0..SHARDS).map(|shard| ask_shard(monitor, authorizer, shard, wanted.clone())))
            .await;
    let is_complete = answers.iter().all(Option::is_some);
    let mut lags = Vec::from_iter(answers.into_iter().flatten().flatten());
    lags.sort_by(|a, b| a.name.cmp(&b.name));
    (lags, is_complete)
}

/// Measures one reader's lag now.
pub async fn reader_lag(
    monitor: &Monitor,
    authorizer: &Authorizer,
    name: &str,
) -> Result<Option<Lag>, ApiError> {
    let lags = ask_shard(monitor, authorizer, shard_for(name), Wanted::One(name.to_owned())).await;
    Ok(lags.ok_or(ResponseError::CoordinatorNotAvailable)?.pop())
}

pub async fn cluster_health(monitor: &Monitor, authorizer: &Authorizer) -> Health {
    let catalog = monitor.cluster.catalog();
    let ask = async |id| {
        timeout(ANSWER_TIME_MAX, monitor.cluster.peers.call(id, GetVitals)).await.ok()?.ok()
    };
    let vitals =
        join_all(Vec::from_iter(monitor.cluster.live_nodes(&catalog).map(|(id, _)| ask(id))));
    let (vitals, (lags, is_complete)) =
        tokio::join!(vitals, reader_lags(monitor, authorizer, Wanted::Totals));
    let mut leaderless_deleted_topics = Vec::new();
    for deleted in catalog.recoverable.iter().filter(|it| authorizer.shows(Topic, &it.topic.name)) {
        if deleted.topic.partition_ids().any(|id| monitor.cluster.leader(id).is_none()) {
            leaderless_deleted_topics.push(deleted.topic.name.clone());
        }
    }
    Health {
        leaderless_deleted_topics,
        cluster: cluster_status(&monitor.cluster),
        vitals: vitals.into_iter().flatten().collect(),
        lags,
        has_coordinators: is_complete
            && (monitor.cluster.config.read_only
                || monitor.cluster.transport.leader(RaftGroup::Catalog).is_some()),
    }
}
