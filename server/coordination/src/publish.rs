//! Keeps the shards that this node leads published in the bucket.

use std::sync::Arc;

use esker_archive::{
    Archive, BucketCheck, PUBLISH_INTERVAL, PublishResponse, PublishSource, PublishedShard,
};
use esker_cluster::{LeaderCall, PeerCall};
use esker_metadata::catalog::SHARDS;
use esker_types::RaftGroup;
use esker_types::envelope::pack;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::coordinators::Coordinators;
use crate::shard::Shard;

/// Asks a shard's leader to publish the shard now.
#[derive(Clone, Serialize, Deserialize)]
pub struct PublishShard(pub u16);

impl PeerCall for PublishShard {
    const NAME: &str = "publish-shard";
    type Response = PublishResponse;
}

impl LeaderCall for PublishShard {
    fn group(&self) -> RaftGroup {
        RaftGroup::Shard(self.0)
    }

    fn is_not_leader(response: &PublishResponse) -> bool {
        response.is_none()
    }

    fn is_idempotent(&self) -> bool {
        true
    }
}

pub fn register_calls(coordinators: &Arc<Coordinators>) {
    coordinators.cluster.peers.register(
        coordinators,
        |coordinators, PublishShard(index)| async move {
            let shard = coordinators.shard(index)?;
            coordinators.archive.as_ref()?.publish_on_request(PublishSource::Shard(&*shard)).await
        },
    );
}

pub async fn run(coordinators: Arc<Coordinators>, archive: Arc<Archive>) {
    loop {
        sleep(PUBLISH_INTERVAL).await;
        for index in 0..SHARDS {
            if let Some(shard) = coordinators.shard(index) {
                archive.publish_or_pause(PublishSource::Shard(&*shard)).await;
            }
        }
    }
}

impl PublishedShard for Shard {
    fn index(&self) -> u16 {
        self.index
    }

    fn is_leading(&self) -> bool {
        self.replica.leading().is_some()
    }

    fn check(&self) -> &BucketCheck {
        &self.check
    }

    fn state_after(&self, known: u64) -> Option<(u64, Vec<u8>)> {
        let snapshot = self.state.0.lock();
        (snapshot.version > known).then(|| (snapshot.version, pack(&snapshot.coordinator)))
    }

    fn note_published(&self, version: u64) {
        self.state.1.lock().note_document(version);
    }
}
