//! Telling the catalog of the moves that this node's leaders have finished.

use std::sync::Arc;
use std::time::Duration;

use esker_cluster::members;
use esker_metadata::catalog::{Command, MatchingPlacements, Moved};

use crate::replicas::Replicas;

const INTERVAL: Duration = Duration::from_millis(50);

/// Runs for as long as the node does, and sleeps while nothing moves.
pub async fn report_moves(replicas: Arc<Replicas>) {
    let cluster = &replicas.cluster;
    let mut changes = cluster.catalog_group.watch();
    let mut own_moves = MatchingPlacements::default();
    loop {
        let catalog = changes.borrow_and_update().clone();
        own_moves.follow(&catalog, |it| it.target.is_some() && it.is_held_by(cluster.id()));
        let moving: Vec<_> = (own_moves.iter())
            .map(|(group, placement)| (group, Vec::from_iter(placement.destination_voters())))
            .collect();
        let arrived = moving.iter().filter(|(group, target)| {
            let wanted = members(&catalog, target.iter().copied()).into_iter().collect();
            let replica = replicas.replica(*group);
            replica.is_some_and(|it| it.leading().is_some() && it.voters() == Some(wanted))
        });
        // Until its target memberships are set from this catalog, a leader may be heading for an
        // older target.
        let are_targets_current = cluster.placed_version() == Some(catalog.version);
        let moved: Vec<_> = (arrived.filter(|_| are_targets_current))
            .map(|(group, target)| Moved { unit: *group, replicas: target.clone() })
            .collect();
        drop(catalog);
        if !moved.is_empty() {
            cluster.submit(&Command::Moved(moved)).await.ok();
        }
        if moving.is_empty() {
            changes.changed().await.ok();
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
