//! The cluster's nodes, partitions, shards and catalog, as this node sees them.

use std::collections::BTreeMap;

use esker_api_types::operator::{self, ClusterStatus};
use esker_cluster::Cluster;
use esker_metadata::catalog::{Catalog, SHARDS};
use esker_types::{NodeId, RaftGroup};

pub fn cluster_status(cluster: &Cluster) -> ClusterStatus {
    let catalog = cluster.catalog();
    let mut status = ClusterStatus { cluster_id: cluster.kafka_id(), ..ClusterStatus::default() };
    let mut leaders = BTreeMap::<NodeId, u64>::new();
    for (group, placement) in catalog.placements() {
        status.moving += u64::from(placement.target.is_some());
        let (RaftGroup::Partition(id), false) = (group, cluster.config.read_only) else { continue };
        if catalog.topics.by_id(id.topic).is_none() {
            continue;
        }
        match cluster.leader(id) {
            Some(leader) => {
                *leaders.entry(leader.node).or_default() += 1;
                status.under_replicated +=
                    u64::from(leader.in_sync.len() < placement.voters().count());
            }
            None => status.leaderless += 1,
        }
    }
    if !cluster.config.read_only {
        check_coordinators(cluster, &catalog, &mut status);
    }
    let nodes = catalog.nodes.iter().map(|(id, entry)| operator::Node {
        id: id.0,
        address: format!("{}:{}", entry.host, entry.port),
        rack: entry.rack.clone(),
        live: cluster.transport.live(*id).is_some(),
        draining: entry.draining,
        replicas: catalog.partitions_held_by(*id) as u64,
        leaders: leaders.get(id).copied().unwrap_or(0),
    });
    ClusterStatus {
        nodes: nodes.collect(),
        feature_level: catalog.feature_level.0,
        feature_level_held_by: catalog.nodes_holding_level_back().iter().map(|id| id.0).collect(),
        ..status
    }
}

fn check_coordinators(cluster: &Cluster, catalog: &Catalog, status: &mut ClusterStatus) {
    for group in [RaftGroup::Catalog].into_iter().chain((0..SHARDS).map(RaftGroup::Shard)) {
        let voter_count = match group {
            RaftGroup::Catalog => cluster.catalog_group.target_membership(catalog).voters.len(),
            _ => catalog.placement(group).map_or(0, |placement| placement.voters().count()),
        };
        match cluster.transport.leader(group) {
            None => status.leaderless_coordinators.push(group.to_string()),
            Some(leader) if leader.in_sync.len() < voter_count => {
                status.under_replicated_coordinators.push(group.to_string());
            }
            Some(_) => {}
        }
    }
}
