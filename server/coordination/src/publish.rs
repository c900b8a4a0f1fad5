//! Keeps the shards that this node leads published in the bucket.

use std::sync::Arc;

use esker_archive::{
    Archive, BucketCheck, PUBLISH_INTERVAL, PublishResponse, PublishSource, PublishedShard,
};
use esker_cluster::{LeaderCall, PeerCall};
use esker_metadata::catalog::SHARDS;
use esker_tiering::{Bucket, Error};
use esker_types::{RaftGroup, Term};
use futures::future::{BoxFuture, join_all};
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

/// Each shard has a loop of its own, since a large one can take minutes to upload.
pub async fn run(coordinators: Arc<Coordinators>, archive: Arc<Archive>) {
    let mut loops = Vec::new();
    for index in 0..SHARDS {
        loops.push(keep_published(&coordinators, &archive, index));
    }
    join_all(loops).await;
}

async fn keep_published(coordinators: &Coordinators, archive: &Archive, index: u16) {
    loop {
        sleep(PUBLISH_INTERVAL).await;
        let Some(shard) = coordinators.shard(index) else { continue };
        // This frees a deposed leader's draft, and the commands that it has kept.
        if let Ok(mut publisher) = shard.publisher.try_lock() {
            publisher.enter_term(shard.term(), &shard.state);
        }
        archive.publish_or_pause(PublishSource::Shard(&*shard)).await;
    }
}

impl Shard {
    /// A replica saves a term before it applies any entry or snapshot of that term.
    fn term(&self) -> Term {
        self.replica.log().vote().unwrap_or_default().term
    }

    async fn publish_document(&self, bucket: &Bucket) -> Result<u64, Error> {
        let mut publisher = self.publisher.lock().await;
        publisher.enter_term(self.replica.leading().ok_or(Error::Stopped)?, &self.state);
        let name = RaftGroup::Shard(self.index).to_string();
        let version = publisher.publish(bucket, &name, &self.state, || self.term()).await?;
        self.state.1.lock().note_document(version);
        Ok(version)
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

    fn is_blank(&self) -> bool {
        self.version() == 0
    }

    fn publish<'a>(&'a self, bucket: &'a Bucket) -> BoxFuture<'a, Result<u64, Error>> {
        Box::pin(self.publish_document(bucket))
    }
}
