//! Starts the archive's background work, in the steps in which a node comes up.

use std::sync::Arc;

use esker_cluster::{Cluster, NodeError};
use esker_types::NodeOption::ObjectStore;

use crate::archive::Archive;
use crate::{comparison, deleted_topics, follow, publish};

/// Starts the catalog's comparison with the bucket. Call it before anything is proposed.
pub fn start_catalog_check(archive: &Arc<Archive>) {
    publish::register_calls(archive);
    comparison::start(archive);
}

/// Starts the checks of the owner, and the node's heartbeats. Neither waits for the catalog, so a
/// node that has no majority still shows that it runs, and still stops after a restore.
pub fn start_ownership_checks(archive: Arc<Archive>) {
    let cluster = archive.cluster.clone();
    if cluster.config.read_only {
        return;
    }
    cluster.tasks.spawn_in_background(async move {
        let cluster = &archive.cluster;
        let heartbeats = async {
            archive.verified().await;
            archive.bucket().send_heartbeats(cluster.id(), &cluster.host.random).await;
        };
        tokio::join!(async { cluster.tasks.fail(archive.guard().await) }, heartbeats);
    });
}

/// Starts to publish the catalog, or on a read-only node to follow it. The catalog must be current.
/// `takes_passwords` says whether such a node needs the users.
pub async fn start_catalog_sync(
    cluster: &Arc<Cluster>,
    archive: Option<Arc<Archive>>,
    takes_passwords: bool,
) -> Result<(), NodeError> {
    let Some(archive) = archive else {
        if cluster.catalog().has_store() {
            return Err(NodeError(format!(
                "this cluster has an object store: name it with {ObjectStore}"
            )));
        }
        cluster.tasks.spawn(deleted_topics::run(cluster.clone(), None));
        return Ok(());
    };
    if cluster.config.read_only {
        let mut followed = follow::Followed::new(takes_passwords);
        follow::step(&archive, &mut followed).await?;
        cluster.tasks.spawn_in_background(follow::run(archive, followed));
    } else {
        let cleaning = deleted_topics::run(cluster.clone(), Some(archive.clone()));
        cluster.tasks.spawn_in_background(async move {
            tokio::join!(publish::run(&archive), cleaning);
        });
    }
    Ok(())
}
