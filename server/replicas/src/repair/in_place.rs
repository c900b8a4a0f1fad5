//! Repairs a replica while it runs. Entries that a read has failed on are written again, from a peer
//! or else from the bucket. Those that neither has, and nobody needs, leave with their segment.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_partition::Partition;
use esker_replication::Replica;
use esker_segment::{Damage, FileExtent};
use esker_types::RaftGroup;
use tokio::time::sleep;

use crate::replicas::Replicas;

const INTERVAL: Duration = Duration::from_millis(500);

pub async fn run(replicas: Arc<Replicas>) {
    loop {
        sleep(INTERVAL).await;
        for group in replicas.cluster.damage.take_due() {
            let Some(replica) = replicas.replica(group) else { continue };
            let (repaired, suspects) = {
                let mut log = replica.log();
                (log.take_repaired(), log.suspects())
            };
            repaired.iter().for_each(|damage| replicas.cluster.damage.note_damage(group, damage));
            if let Err(error) = repair_all(&replicas, group, &replica, suspects).await {
                handle_error(&replicas, group, &replica, error).await;
            }
        }
    }
}

/// Damage that can't be repaired in place stops the replica, which is recovered when it is next
/// opened. Any other error may be a passing lack of resources, so the repair is tried again.
pub async fn handle_error(
    replicas: &Replicas,
    group: RaftGroup,
    replica: &Replica,
    error: io::Error,
) {
    match Damage::within(&error) {
        Some(damage) => {
            replicas.cluster.damage.note_damage(group, damage);
            replica.stop().await;
        }
        None => tracing::debug!(log = %group, %error, "can't check or mend a log"),
    }
}

async fn repair_all(
    replicas: &Replicas,
    group: RaftGroup,
    replica: &Replica,
    suspects: Vec<u64>,
) -> io::Result<()> {
    let partition = match group {
        RaftGroup::Partition(id) => replicas.partitions.get(id),
        _ => None,
    };
    let (partition, mut loss) = (partition.as_deref(), None);
    let is_whole = suspects.is_empty();
    for index in suspects {
        let Some((span, damage)) = repair_from(replicas, group, replica, partition, index).await?
        else {
            continue;
        };
        // The way to any later entry of the span leads through the damage. A lone replica sends none.
        let is_alone = replica.voters().is_some_and(|voters| voters.len() == 1);
        let unsendable =
            if is_alone { span.start().index } else { span.end().index.saturating_sub(1) };
        if replica.is_blocked_by_entry(unsendable) {
            return Err(damage.into());
        }
        // With its index in a file, the segment opens in spite of the damage, and can be evicted.
        seal(replica, &span).await;
        match partition {
            Some(partition) if partition.needs(&span, &damage) => _ = loss.get_or_insert(damage),
            Some(partition) => partition.evict_segment_of(span.start().index).await?,
            None => {}
        }
    }
    if let Some(partition) = partition {
        partition.set_halted(loss.is_some());
    }
    if let Some(damage) = loss {
        let message = format!(
            "{damage}, and there is no good copy in reach: bring one back, or give those records \
             up with `esker topic truncate`"
        );
        replicas.cluster.damage.note_loss(group, message);
    } else if is_whole && !replica.has_stopped() && !replica.is_recovering() {
        replicas.cluster.damage.note_repair(group);
    }
    Ok(())
}

/// Ends the appends to the segment that holds `span`. If that fails, it stops the replica and
/// returns false.
async fn seal(replica: &Replica, span: &FileExtent) -> bool {
    let is_sealed = {
        let mut log = replica.log();
        let active_index = log.summaries().last().map_or(0, |last| last.start.index);
        span.end().index <= active_index || log.roll().is_ok()
    };
    if !is_sealed {
        replica.stop().await;
    }
    is_sealed
}

/// Repairs from entry `index` up to the first intact span. Returns the span that has no good copy,
/// if there is one.
async fn repair_from(
    replicas: &Replicas,
    group: RaftGroup,
    replica: &Replica,
    partition: Option<&Partition>,
    mut index: u64,
) -> io::Result<Option<(FileExtent, Damage)>> {
    replica.log().verify_and_repair_segment(index)?;
    let mut repaired_from = None;
    loop {
        let Some(mut span) = replica.log().span(index) else { return Ok(None) };
        let damage = match (span.check(), repaired_from.take()) {
            (Ok(()), None) => return Ok(None),
            (Ok(()), Some(_)) => {
                index = span.end().index;
                continue;
            }
            // The disk does not keep what it is given.
            (Err(damage), tried) if tried == Some(span.start()) => return Ok(Some((span, damage))),
            (Err(damage), _) => damage,
        };
        replicas.cluster.damage.note_damage(group, &damage);
        // An append to an unreadable sector would fail, and could meet the zeros that clear it.
        if damage.reason == Damage::UNREADABLE && !seal(replica, &span).await {
            return Ok(Some((span, damage)));
        }
        let is_repaired = match (replica.repair(&span).await?, partition) {
            (false, Some(partition)) => partition.repair_from_bucket(&span).await?,
            (is_repaired, _) => is_repaired,
        };
        if !is_repaired {
            return Ok(Some((span, damage)));
        }
        replica.log().sync_repaired(span.start().index)?;
        repaired_from = Some(span.start());
    }
}
