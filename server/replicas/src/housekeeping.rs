//! The node's one timer for its logs. It makes a round every second, with the partitions that
//! have changed or are due.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use esker_metadata::catalog::SHARDS;
use esker_replication::Replica;
use esker_types::RaftGroup;
use futures::future::join_all;
use tokio::time::sleep;

use crate::replicas::Replicas;

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(replicas: Arc<Replicas>) {
    tokio::join!(
        maintain_partitions(&replicas),
        maintain_command_logs(&replicas),
        erase_journal(&replicas),
        stop_after_failed_syncs(&replicas)
    );
}

async fn maintain_partitions(replicas: &Replicas) {
    loop {
        sleep(INTERVAL).await;
        for (count, partition) in replicas.partitions.begin_round().into_iter().enumerate() {
            let replica = partition.replica();
            if let Some(replica) = replica {
                replicas
                    .cluster
                    .damage
                    .suspect_if_read_failed(RaftGroup::Partition(partition.id), replica);
            }
            if replica.is_some_and(|replica| replica.has_stopped()) {
                replicas.cluster.damage.replica_stopped.notify_one();
            } else if replicas.cluster.placed_version().is_some() {
                partition.run_housekeeping();
            }
            replicas.partitions.end_turn(&partition);
            if count % 256 == 255 {
                tokio::task::yield_now().await;
            }
        }
    }
}

/// After a purge, erases the copies of its records that the journal still has.
async fn erase_journal(replicas: &Replicas) {
    let mut is_due = false;
    loop {
        sleep(INTERVAL).await;
        is_due |= replicas.partitions.resources.has_purged.swap(false, Relaxed);
        if is_due {
            let journal = replicas.cluster.journal.clone();
            let erasing = esker_host::spawn_blocking(move || journal.erase_copies());
            match async { erasing.await? }.await {
                Ok(is_erased) => is_due = !is_erased,
                Err(error) => tracing::warn!(%error, "can't erase purged records from the journal"),
            }
        }
    }
}

/// A replica does not notice by itself that the sync of an idle file has failed. Once it has
/// stopped, it is opened again, which writes that file again and frees the journal's copies.
async fn stop_after_failed_syncs(replicas: &Replicas) {
    loop {
        sleep(INTERVAL).await;
        let logs = replicas.cluster.journal.take_logs_to_reopen();
        if logs.is_empty() {
            continue;
        }
        for group in replicas.groups().into_iter().chain([RaftGroup::Catalog]) {
            if logs.contains(&group.directory())
                && let Some(replica) = replicas.replica(group)
            {
                replica.stop().await;
            }
        }
    }
}

/// Each log has a loop of its own, since a large shard's eviction waits long for its checkpoint.
async fn maintain_command_logs(replicas: &Replicas) {
    let groups = (0..SHARDS).map(RaftGroup::Shard).chain([RaftGroup::Catalog]);
    let loops = Vec::from_iter(groups.map(|group| maintain_command_log(replicas, group)));
    join_all(loops).await;
}

async fn maintain_command_log(replicas: &Replicas, group: RaftGroup) {
    loop {
        sleep(INTERVAL).await;
        let Some(replica) = replicas.replica(group) else { continue };
        replicas.cluster.damage.suspect_if_read_failed(group, &replica);
        if replica.has_stopped() {
            replicas.cluster.damage.replica_stopped.notify_one();
        } else {
            evict_sealed_segments(&replica).await;
        }
    }
}

/// A command log needs no sealed segment, since a snapshot holds the same state.
async fn evict_sealed_segments(replica: &Replica) {
    let sealed = replica.log().summaries().nth_back(1);
    if let Some(sealed) = sealed.filter(|_| replica.is_eviction_due())
        && let Err(error) = replica.evict(sealed.end).await
    {
        tracing::warn!(%error, "can't remove an old segment");
    }
}
