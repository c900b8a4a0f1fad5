//! One compaction pass inside a log: it checks for room, and then appends the blocks.

use std::io;
use std::sync::Arc;

use esker_manifest::Span;
use esker_replication::Outcome;
use esker_types::Term;

use super::blocks::BlockBuilder;
use super::error::PassError;
use super::plan::PassPlan;
use crate::compacted_log::{Block, CompactedLog};
use crate::partition::Partition;

/// How much a pass may write while a replica's disk is full. It is a small part of the reserve.
const FULL_DISK_BYTES_MAX: u64 = 64 << 20;

/// Returns the list of blocks, for the caller to commit.
pub async fn run(
    partition: &Arc<Partition>,
    term: Term,
    plan: &PassPlan,
) -> Result<CompactedLog, PassError> {
    let (host, replica) = (&partition.resources.cluster.host, partition.replica());
    let replica = replica.ok_or(PassError::Interrupted)?;
    let mut builder = BlockBuilder::new(partition, plan, partition.take_key_index(term)).await?;
    check_room(partition, plan, &mut builder).await?;

    let (mut blocks, mut full_disk_bytes) = (Vec::new(), 0);
    while let Some((span, bytes)) = builder.next().await? {
        if !partition.resources.space.take(bytes.len()) || least_room_bytes(partition) <= 0 {
            full_disk_bytes += span.size_bytes;
        }
        if full_disk_bytes > FULL_DISK_BYTES_MAX {
            return Err(io::Error::other("the disk of a replica has filled up").into());
        }
        let Outcome::DataAt(index) = replica.propose_data(term, bytes.into()).await? else {
            return Err(PassError::Interrupted);
        };
        let Span { base_offset, next_offset, size_bytes, largest_timestamp_ms } = span;
        blocks.push(Block { index, base_offset, next_offset, size_bytes, largest_timestamp_ms });
    }
    // If the pass ends in the middle of a batch, the last block has all of it.
    let cleaner = builder.cleaner();
    let end = blocks.last().map_or(cleaner.end(), |last| last.next_offset.max(cleaner.end()));
    let progress = cleaner.progress(plan.progress.clone(), host.clock.now_ms());
    partition.keep_key_index(term, cleaner.key_index());
    let end_index = blocks.last().map_or(0, |last| last.index + 1);
    Ok(CompactedLog { end, blocks, end_index, progress, waits_for_bucket: plan.waits_for_bucket })
}

/// The room on the fullest disk that the blocks go to. A full follower that the majority does without
/// gets them later.
fn least_room_bytes(partition: &Partition) -> i64 {
    let resources = &partition.resources;
    let own_bytes =
        resources.space.room_bytes().saturating_sub(resources.compaction.unmeasured_bytes());
    let follower_bytes = partition.replica().and_then(|it| it.least_follower_room_bytes());
    own_bytes.min(follower_bytes.unwrap_or(i64::MAX))
}

/// The old records stay until the pass has ended, so the disks need room for both. Compaction is
/// what frees a full disk, so it may use some of the reserve that producers may not.
async fn check_room(
    partition: &Partition,
    plan: &PassPlan,
    builder: &mut BlockBuilder<'_>,
) -> Result<(), PassError> {
    let allowed_bytes = || FULL_DISK_BYTES_MAX.max(least_room_bytes(partition).max(0) as u64);
    if plan.size_bytes <= allowed_bytes() {
        return Ok(());
    }
    let mut kept_bytes = 0;
    while let Some((span, _)) = builder.next().await? {
        kept_bytes += span.size_bytes;
    }
    // Otherwise each try would make the index again, and fail for lack of the room that it takes.
    if kept_bytes > allowed_bytes() {
        builder.drop_key_index();
    }
    if kept_bytes > allowed_bytes() {
        let message = format!("it needs room for {kept_bytes} bytes on each replica's disk");
        return Err(io::Error::other(message).into());
    }
    builder.rewind().await
}
