//! Which replica serves a consumer.

use esker_kafka_control::Broker;
use esker_metadata::catalog::Catalog;
use esker_partition::{Partition, check_epoch};
use esker_types::{NodeId, RaftGroup};
use kafka_protocol::ResponseError;

/// The first version whose clients may read from a follower.
const FOLLOWER_VERSION: i16 = 11;

/// Checks that this replica may serve the fetch. Returns whether it is the leader, and the follower
/// that the client should read from instead.
pub fn choose_replica(
    broker: &Broker,
    partition: &Partition,
    version: i16,
    epoch: i32,
    rack: &str,
) -> Result<(bool, Option<NodeId>), ResponseError> {
    // Compacted topics are read only from the leader. Otherwise a follower that lags could serve an
    // old value, and the tombstone that deletes it could be compacted away before the consumer
    // reaches it. The consumer would then keep the value for ever.
    let may_follow = || version >= FOLLOWER_VERSION && !partition.settings().compacts;
    match partition.check_leader(epoch) {
        Ok(()) if !rack.is_empty() && may_follow() => {
            Ok((true, nearest(broker, &broker.cluster.catalog(), partition, rack)))
        }
        Ok(()) => Ok((true, None)),
        Err(ResponseError::NotLeaderOrFollower) if may_follow() => {
            check_follower(broker, partition, epoch).map(|()| (false, None))
        }
        Err(error) => Err(error),
    }
}

/// A follower serves only while a leader counts it as in sync, and its settings are current.
fn check_follower(broker: &Broker, partition: &Partition, epoch: i32) -> Result<(), ResponseError> {
    // A new leader counts every live follower as in sync for a moment, however far behind it is.
    if partition.replica().is_some_and(|replica| replica.is_state_ahead()) {
        return Err(ResponseError::NotLeaderOrFollower);
    }
    let leader = broker
        .cluster
        .leader(partition.id)
        .filter(|it| it.node != broker.cluster.id() && it.in_sync.contains(&broker.cluster.id()));
    let is_open =
        broker.cluster.placed_version().is_some() && broker.partitions.get(partition.id).is_some();
    check_epoch(leader.filter(|_| is_open).ok_or(ResponseError::NotLeaderOrFollower)?.term, epoch)
}

/// An in-sync follower in the consumer's rack, unless the leader is there too.
fn nearest(
    broker: &Broker,
    catalog: &Catalog,
    partition: &Partition,
    rack: &str,
) -> Option<NodeId> {
    let is_near =
        |id: &NodeId| catalog.nodes.get(id).is_some_and(|it| it.rack.as_deref() == Some(rack));
    // A client follows a redirection only to one of the replicas that it knows.
    let replicas = &catalog.placement(RaftGroup::Partition(partition.id))?.replicas;
    let leader = broker.cluster.leader(partition.id).filter(|leader| !is_near(&leader.node))?;
    leader.in_sync.into_iter().find(|id| is_near(id) && replicas.contains(id))
}
