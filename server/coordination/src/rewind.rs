//! Finds the groups and queues that are beyond a restarting partition's end, and moves them back.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::{LeaderCall, PeerCall};
use esker_metadata::catalog::SHARDS;
use esker_types::{Offset, PartitionId, RaftGroup};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::coordinators::Coordinators;

const CALL_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
struct RewindReaders {
    shard: u16,
    partition: PartitionId,
    end: Offset,
    dry_run: bool,
}

impl PeerCall for RewindReaders {
    const NAME: &str = "rewind-readers";
    type Response = Option<Vec<String>>;
}

impl LeaderCall for RewindReaders {
    fn group(&self) -> RaftGroup {
        RaftGroup::Shard(self.shard)
    }

    fn is_not_leader(response: &Self::Response) -> bool {
        response.is_none()
    }

    fn is_idempotent(&self) -> bool {
        true
    }
}

pub fn register_calls(coordinators: &Arc<Coordinators>) {
    coordinators
        .cluster
        .peers
        .register(coordinators, |coordinators, call: RewindReaders| async move {
            answer(&coordinators, call).await
        });
}

async fn answer(coordinators: &Coordinators, call: RewindReaders) -> Option<Vec<String>> {
    let shard = coordinators.led_shard(call.shard)?;
    let names = shard.with_state(|state| state.readers_beyond(call.partition, call.end));
    if !call.dry_run {
        shard.rewind(call.partition, call.end).await.ok()?;
    }
    Some(names)
}

impl Coordinators {
    /// Returns the names of those that were beyond `end`, or `None` if a shard does not answer.
    pub async fn rewind_readers(
        &self,
        partition: PartitionId,
        end: Offset,
        dry_run: bool,
    ) -> Option<Vec<String>> {
        let mut names = Vec::new();
        for shard in 0..SHARDS {
            let call = RewindReaders { shard, partition, end, dry_run };
            let calling = self.cluster.call_leader(call, CALL_TIME_MAX);
            names.extend(timeout(CALL_TIME_MAX, calling).await.ok()?.ok()??);
        }
        names.sort();
        Some(names)
    }
}
