//! Carries a transaction's marker from the coordinator to each participant.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::PeerCall;
use esker_coordinator::transactions::{Ending, Participant, TransactionMarker};
use esker_host::Backoff;
use esker_host::rig::planted;
use esker_types::{PartitionId, RaftGroup};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::coordinators::Coordinators;
use crate::shard::shard_for;
use crate::transactions::requests::{CALL_TIME_MAX, serials};

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(500));

/// A marker from a shard, for participants that the called node leads.
#[derive(Serialize, Deserialize)]
struct WriteMarkers(u16, TransactionMarker, Vec<Participant>);

impl PeerCall for WriteMarkers {
    const NAME: &str = "write-markers";
    /// The participants that still lack the marker.
    type Response = Vec<Participant>;
}

pub fn register_calls(coordinators: &Arc<Coordinators>) {
    coordinators.cluster.peers.register(
        coordinators,
        |coordinators, WriteMarkers(shard, marker, participants)| async move {
            mark(&coordinators, shard, marker, participants).await
        },
    );
}

/// Returns once every participant that still exists has committed its marker.
pub async fn deliver_markers(coordinators: &Arc<Coordinators>, ending: &Ending) {
    let (mut unmarked, mut backoff) = (ending.participants.clone(), BACKOFF);
    loop {
        let catalog = coordinators.cluster.catalog();
        let mut targets = Vec::new();
        for participant in unmarked {
            let group = match &participant {
                Participant::Group(group) => RaftGroup::Shard(shard_for(group)),
                Participant::Partition(id) => {
                    let is_known = catalog.placement(RaftGroup::Partition(*id)).is_some();
                    if !is_known && catalog.version >= ending.catalog_version {
                        continue;
                    }
                    RaftGroup::Partition(*id)
                }
            };
            targets.push((group, participant));
        }
        let request = |participants: &[Participant]| {
            WriteMarkers(shard_for(&ending.id), ending.marker, participants.to_vec())
        };
        let responses = coordinators.cluster.call_leaders(targets, CALL_TIME_MAX, request).await;
        unmarked =
            responses.into_iter().flat_map(|(sent, failed)| failed.unwrap_or(sent)).collect();
        if unmarked.is_empty() || planted("marker-sent-once") {
            return;
        }
        sleep(backoff.next_delay()).await;
    }
}

/// Writes a marker from `shard` to participants that this node leads. Returns the participants that
/// still lack it.
async fn mark(
    coordinators: &Arc<Coordinators>,
    shard: u16,
    marker: TransactionMarker,
    participants: Vec<Participant>,
) -> Vec<Participant> {
    let marks = participants.into_iter().map(async |participant| {
        let marked = match &participant {
            Participant::Partition(id) => mark_partition(coordinators, shard, marker, *id).await,
            Participant::Group(group) => match coordinators.shard(shard_for(group)) {
                Some(shard) => shard.mark(group, marker).await.ok(),
                None => None,
            },
        };
        marked.is_none().then_some(participant)
    });
    join_all(marks).await.into_iter().flatten().collect()
}

async fn mark_partition(
    coordinators: &Arc<Coordinators>,
    shard: u16,
    marker: TransactionMarker,
    id: PartitionId,
) -> Option<()> {
    let (partition, producer_id) = (coordinators.partitions.get(id)?, marker.producer.id);
    let watch = partition.guard_verification(partition.leading()?, producer_id);
    // A mirror has refused the transaction's batches, and its offsets are another cluster's.
    if watch.serial().is_none() && coordinators.cluster.catalog().is_mirrored(id.topic) {
        return Some(());
    }
    // Only the coordinator knows which transaction an earlier leader has left open.
    if watch.serial().is_none() && partition.state.open_transaction(producer_id).is_some() {
        let claim = (producer_id, Participant::Partition(id));
        if serials(coordinators, shard, vec![claim]).await? != [Some(marker.serial)] {
            return Some(());
        }
    }
    watch.close(marker, coordinators.cluster.host.clock.now_ms()).await.ok()
}
