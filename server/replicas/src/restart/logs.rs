//! What each node does about a restart that the catalog records.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use esker_host::rig::planted;
use esker_metadata::catalog::{Command, MatchingPlacements, Restart};
use esker_partition::PartitionState;
use esker_replication::{DamagedReplica, StoppedLog};
use esker_segment::Damage;
use esker_types::envelope::pack;
use esker_types::{PartitionId, RaftGroup, Term};
use futures::future::join_all;
use tokio::time::sleep;

use crate::replicas::Replicas;
use crate::restart::survey::{Holding, ask};

const RETRY: Duration = Duration::from_millis(100);

fn is_chosen(replicas: &Replicas, restart: &Restart) -> bool {
    let me = replicas.cluster.transport.me();
    restart.replica == Some((me.node, me.incarnation))
}

/// Makes this node's log one from after the restart, unless it is that already.
pub async fn prepare_log(
    replicas: &Replicas,
    id: PartitionId,
    restart: &Restart,
) -> io::Result<()> {
    let (cluster, group) = (&replicas.cluster, RaftGroup::Partition(id));
    let open_closed = || DamagedReplica::open(&cluster.transport, &cluster.journal, group);
    let (checkpoint_term, voted_term) = match replicas.replica(group) {
        Some(replica) => {
            let log = replica.log();
            (log.checkpoint().applied.term, log.vote().unwrap_or_default().term)
        }
        None => open_closed().map(|log| (log.checkpoint_term(), log.term()))?,
    };
    let is_chosen = is_chosen(replicas, restart);
    if restart.term <= if is_chosen { checkpoint_term } else { voted_term } {
        return Ok(());
    }
    // The node's next start must not take the new log for one from before the restart.
    cluster.catalog_group.checkpoint().await?;
    replicas.close(group).await;
    if is_chosen {
        return restart_alone(replicas, id, restart.term).await;
    }
    let (journal, names) = (cluster.journal.clone(), [group.to_string()]);
    if cluster.host.disk.list(&cluster.config.data_directory.join(group.directory())).is_ok() {
        let remove = move || journal.remove_logs(Path::new("logs"), &names, |_| true);
        esker_host::spawn_blocking(remove).await??;
    }
    open_closed()?.await_restarted_log(restart.term).await
}

/// Goes on from this node's log, or from the bucket if that has as much.
async fn restart_alone(replicas: &Replicas, id: PartitionId, term: Term) -> io::Result<()> {
    let (cluster, group) = (&replicas.cluster, RaftGroup::Partition(id));
    let history = replicas.read_history(id).await.map_err(io::Error::other)?;

    let (journal, clock) = (cluster.journal.clone(), cluster.host.clock.clone());
    let replaying = esker_host::spawn_blocking(move || {
        let (log, machine) =
            (StoppedLog::open(&journal, group)?, PartitionState::new(clock, usize::MAX));
        Ok(log.replay(&machine)?.then(|| (log, machine.snapshot())))
    });
    let replayed = match replaying.await? {
        Err(error) if Damage::within(&error).is_some() => None,
        replayed => replayed?,
    };
    let longer = replayed.filter(|(log, state)| history.is_continued_by(state, log.end().offset));
    if let Some((log, mut state)) = longer.filter(|_| !planted("restart-ignores-survivor")) {
        let end = log.end().offset;
        tracing::warn!(log = %group, "restarting from this node's replica, which ends at offset {end}");
        state.adopt_root(&history.state);
        return log.restart_alone(cluster.transport.me(), term, pack(&state).into()).await;
    }
    let (published_term, end, state) =
        replicas.restart_point(history).await.map_err(io::Error::other)?;
    tracing::warn!(log = %group, "restarting from the store, where it ends at offset {end}");
    let old = DamagedReplica::open(&cluster.transport, &cluster.journal, group)?;
    let term = term.max(published_term).max(old.term());
    old.restart_empty(term, end, state).await
}

/// Gives each partition that has restarted here its other replicas back. Runs for as long as the node
/// does, and sleeps while there is none.
pub async fn end_restarts(replicas: Arc<Replicas>) {
    let mut changes = replicas.cluster.catalog_group.watch();
    let mut restarting = MatchingPlacements::default();
    loop {
        let catalog = changes.borrow_and_update().clone();
        restarting.follow(&catalog, |placement| {
            placement.restart.as_ref().is_some_and(|it| is_chosen(&replicas, it))
        });
        let own = Vec::from_iter(restarting.iter().filter_map(|(group, placement)| {
            let restart = placement.restart.as_ref()?;
            let RaftGroup::Partition(id) = group else { return None };
            Some(end_restart(&replicas, id, restart, catalog.version))
        }));
        let is_idle = own.is_empty();
        join_all(own).await;
        drop(catalog);
        if is_idle {
            changes.changed().await.ok();
        }
        sleep(RETRY).await;
    }
}

async fn end_restart(
    replicas: &Replicas,
    id: PartitionId,
    restart: &Restart,
    version: u64,
) -> Option<()> {
    let cluster = &replicas.cluster;
    replicas.replica(RaftGroup::Partition(id))?.leading().filter(|term| *term > restart.term)?;
    let mut ready = restart.next_replicas.clone();
    ready.retain(|node| *node == cluster.id() || cluster.transport.live(*node).is_some());
    for &node in ready.iter().filter(|node| **node != cluster.id()) {
        // Once a node has acted on the catalog, its old log is closed.
        if matches!(ask(cluster, node, id, version).await, Holding::Unknown) {
            return None;
        }
    }
    let command = Command::EndRestart { partition: id, term: restart.term, ready };
    cluster.submit(&command).await.ok().map(drop)
}
