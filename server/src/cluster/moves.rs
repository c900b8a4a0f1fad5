//! Telling the catalog of the moves that this node's leaders have finished.

use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::catalog::{Command, Moved};

use super::members;
use crate::node::Node;
use crate::replicas::group_of;

const INTERVAL: Duration = Duration::from_millis(50);

/// Runs for as long as the node does, and sleeps while nothing moves.
pub async fn report_moves(node: Arc<Node>) {
    let mut changes = node.cluster.watch();
    loop {
        let catalog = changes.borrow_and_update().clone();
        let moving: Vec<_> = (catalog.units())
            .filter(|(_, placement)| placement.is_held_by(node.id()))
            .filter_map(|(unit, placement)| Some((unit, placement.target.clone()?)))
            .collect();
        let arrived = moving.iter().filter(|(unit, target)| {
            let wanted = members(&catalog, target.iter().copied()).into_iter().collect();
            let replica = node.replica(group_of(*unit));
            replica.is_some_and(|it| it.leading().is_some() && it.voters() == Some(wanted))
        });
        // Until its goals are set from this catalog, a leader may be heading for an older target.
        let is_aimed = node.replicas.version() == Some(catalog.version);
        let moved: Vec<_> = (arrived.filter(|_| is_aimed))
            .map(|(unit, target)| Moved { unit: *unit, replicas: target.clone() })
            .collect();
        drop(catalog);
        if !moved.is_empty() {
            node.cluster.submit(&Command::Moved(moved)).await.ok();
        }
        if moving.is_empty() {
            changes.changed().await.ok();
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
