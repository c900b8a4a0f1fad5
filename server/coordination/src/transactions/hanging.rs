//! Aborts hanging transactions: those that are open in a participant and unknown to their
//! coordinator.
//!
//! A restore leaves such transactions, and so does a log that continues after losing data. Offsets
//! that reach their group after their transaction's marker hang in the same way.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use esker_coordinator::transactions::{Participant, Producer, TransactionMarker};
use esker_metadata::catalog::SHARDS;
use esker_partition::Loop;
use esker_types::{Offset, PartitionId};
use futures::future::join_all;
use tokio::time::{sleep, timeout};

use crate::coordinators::Coordinators;
use crate::shard::shard_for;
use crate::transactions::requests::{CALL_TIME_MAX, serials};

/// Coordinators are asked only about transactions that have been open in two scans in a row.
const INTERVAL: Duration = Duration::from_secs(2);
const CLAIMS_AT_ONCE_MAX: usize = 1024;

/// A producer id, and its transaction in one participant.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Open {
    Records(i64, PartitionId, Offset),
    Offsets(i64, String, u64),
}

pub async fn run(coordinators: Arc<Coordinators>) {
    let mut before = BTreeSet::new();
    loop {
        sleep(INTERVAL).await;
        let now = open_transactions(&coordinators);
        let lasting: Vec<_> = now.intersection(&before).collect();
        for some in lasting.chunks(CLAIMS_AT_ONCE_MAX) {
            timeout(2 * CALL_TIME_MAX, abort_hanging(&coordinators, some)).await.ok();
        }
        before = now;
    }
}

/// Returns the open transactions in the partitions and shards that this node leads. A mirror's
/// transactions are left for the source cluster to end.
fn open_transactions(coordinators: &Coordinators) -> BTreeSet<Open> {
    let mut found = BTreeSet::new();
    for partition in coordinators.partitions.take_active(Loop::HangingTransactions) {
        let open = partition.state.transactions(|all| all.open().clone());
        if open.is_empty() {
            continue;
        }
        partition.revisit(Loop::HangingTransactions);
        if partition.leading().is_some() && !partition.settings().is_mirrored {
            let open = open.0.into_iter();
            found.extend(open.map(|(id, it)| Open::Records(id, partition.id, it.first_offset)));
        }
    }
    let shards = (0..SHARDS).filter_map(|index| coordinators.shard(index));
    let staged = shards.filter(|it| it.replica.leading().is_some()).flat_map(|it| it.staged());
    found.extend(staged.map(|(group, id, serial)| Open::Offsets(id, group, serial)));
    found
}

async fn abort_hanging(coordinators: &Arc<Coordinators>, suspects: &[&Open]) -> Option<()> {
    // The watches start before the coordinator is asked, so that a transaction that begins after
    // the response is not aborted.
    let watches = suspects.iter().map(|suspect| {
        let Open::Records(producer_id, id, _) = suspect else { return None };
        let partition = coordinators.partitions.get(*id)?;
        let watch = partition.guard_verification(partition.leading()?, *producer_id);
        Some((watch.serial().unwrap_or(0), watch))
    });
    let watches: Vec<_> = watches.collect();
    let claims = suspects.iter().map(|suspect| match suspect {
        Open::Records(producer_id, id, _) => (*producer_id, Participant::Partition(*id)),
        Open::Offsets(producer_id, group, _) => (*producer_id, Participant::Group(group.clone())),
    });
    let claims: Vec<_> = claims.collect();
    let answers =
        join_all((0..SHARDS).map(|shard| serials(coordinators, shard, claims.clone()))).await;
    let answers: Vec<_> = answers.into_iter().collect::<Option<_>>()?;

    let aborts = suspects.iter().zip(watches).enumerate().map(async |(place, (suspect, watch))| {
        let known = answers.iter().find_map(|serials| serials[place]);
        let abort = |id, epoch, serial| TransactionMarker {
            producer: Producer { id, epoch },
            serial,
            commits: false,
            commit: None,
        };
        match suspect {
            Open::Records(producer_id, id, first_offset) if known.is_none() => {
                let open = coordinators.partitions.get(*id)?.state.open_transaction(*producer_id);
                let open = open.filter(|open| open.first_offset == *first_offset)?;
                let (serial, watch) = watch?;
                tracing::info!(log = %id, offset = %first_offset, "aborting a hanging transaction");
                let marker = abort(*producer_id, open.producer_epoch, serial);
                watch.close(marker, coordinators.cluster.host.clock.now_ms()).await.ok()
            }
            Open::Offsets(producer_id, group, serial) if known != Some(*serial) => {
                let shard = coordinators.shard(shard_for(group))?;
                shard.mark(group, abort(*producer_id, 0, *serial)).await.ok()
            }
            _ => None,
        }
    });
    join_all(aborts).await;
    Some(())
}
