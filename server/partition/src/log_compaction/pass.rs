//! One compaction pass inside a log: it indexes the new keys, and then appends what it keeps.

use std::io;
use std::sync::Arc;

use esker_host::rig::scaled;
use esker_manifest::Span;
use esker_replication::{Outcome, ProposalError};
use esker_segment::batch::{self, InvalidBatch};
use esker_tiering::{AbortedTransactions, Cleaned, Cleaner};
use esker_types::{Offset, Term};

use super::batches::BatchReader;
use super::plan::PassPlan;
use crate::compacted_log::{Block, CompactedLog};
use crate::partition::Partition;

/// A block ends with the batch that brings it to this size.
const BLOCK_BYTES: usize = 1 << 20;
/// How much a pass may write while a replica's disk is full. It is a small part of the reserve.
const FULL_DISK_BYTES_MAX: u64 = 64 << 20;

pub enum PassError {
    /// The leadership or the topic's settings have changed.
    Interrupted,
    Failed(io::Error),
}

impl From<ProposalError> for PassError {
    fn from(_: ProposalError) -> PassError {
        PassError::Interrupted
    }
}

impl From<io::Error> for PassError {
    fn from(error: io::Error) -> PassError {
        PassError::Failed(error)
    }
}

impl From<InvalidBatch> for PassError {
    fn from(error: InvalidBatch) -> PassError {
        PassError::Failed(io::Error::other(error))
    }
}

/// Returns the list of blocks, for the caller to commit.
pub async fn run(
    partition: &Arc<Partition>,
    term: Term,
    plan: &PassPlan,
) -> Result<CompactedLog, PassError> {
    let (host, replica) = (&partition.resources.cluster.host, partition.replica());
    let replica = replica.ok_or(PassError::Interrupted)?;
    let aborts = partition.state.transactions(|all| all.aborted(&plan.offsets)).into();
    let cleaner = index_keys(partition, plan, &aborts).await?;
    let builder = || BlockBuilder::new(partition, plan.offsets.start, &cleaner, &aborts);
    check_room(partition, plan, builder()).await?;

    let (mut builder, mut blocks, mut full_disk_bytes) = (builder(), Vec::new(), 0);
    while let Some((span, bytes)) = builder.next().await? {
        if !partition.resources.space.take(bytes.len()) || has_full_disk(partition) {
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
    // If the offset map has filled up in the middle of a batch, the last block has all of it.
    let end = blocks.last().map_or(cleaner.end(), |last| last.next_offset.max(cleaner.end()));
    let progress = cleaner.progress(plan.progress.clone(), host.clock.now_ms());
    let end_index = blocks.last().map_or(0, |last| last.index + 1);
    Ok(CompactedLog { end, blocks, end_index, progress, waits_for_bucket: plan.waits_for_bucket })
}

async fn index_keys(
    partition: &Arc<Partition>,
    plan: &PassPlan,
    aborts: &AbortedTransactions,
) -> Result<Cleaner, PassError> {
    let salt = partition.resources.cluster.host.random.u128();
    let mut cleaner = Cleaner::new(plan.offsets.end, plan.horizon, salt);
    let from = plan.offsets.start.max(plan.progress.end());
    let mut batches = BatchReader::new(partition, from..plan.offsets.end);
    while let Some((header, batch)) = batches.next().await?
        && cleaner.index((header, &batch), from, aborts)?
    {}
    Ok(cleaner)
}

fn has_full_disk(partition: &Partition) -> bool {
    let resources = &partition.resources;
    resources.space.room_bytes() <= 0 || partition.full_peer(&resources.cluster.catalog()).is_some()
}

/// The old records stay until the pass has ended, so the disks need room for both. Compaction is
/// what frees a full disk, so it may use some of the reserve that producers may not.
async fn check_room(
    partition: &Partition,
    plan: &PassPlan,
    mut builder: BlockBuilder<'_>,
) -> Result<(), PassError> {
    let room_bytes = match has_full_disk(partition) {
        true => 0,
        false => partition.resources.space.room_bytes().max(0) as u64,
    };
    let allowed_bytes = room_bytes.max(FULL_DISK_BYTES_MAX);
    if plan.size_bytes <= allowed_bytes {
        return Ok(());
    }
    let mut kept_bytes = 0;
    while let Some((span, _)) = builder.next().await? {
        kept_bytes += span.size_bytes;
    }
    if kept_bytes > allowed_bytes {
        let message = format!("it needs room for {kept_bytes} bytes on each replica's disk");
        return Err(io::Error::other(message).into());
    }
    Ok(())
}

/// Gathers the batches that a pass keeps into blocks.
struct BlockBuilder<'a> {
    batches: BatchReader,
    cleaner: &'a Cleaner,
    aborts: &'a AbortedTransactions,
    next_offset: Offset,
}

impl<'a> BlockBuilder<'a> {
    fn new(
        partition: &Arc<Partition>,
        start: Offset,
        cleaner: &'a Cleaner,
        aborts: &'a AbortedTransactions,
    ) -> BlockBuilder<'a> {
        let batches = BatchReader::new(partition, start..cleaner.end());
        BlockBuilder { batches, cleaner, aborts, next_offset: start }
    }

    async fn next(&mut self) -> Result<Option<(Span, Vec<u8>)>, PassError> {
        let (base_offset, mut largest_timestamp_ms) = (self.next_offset, -1);
        let mut bytes = Vec::new();
        while bytes.len() < scaled(BLOCK_BYTES, 200)
            && let Some((header, batch)) = self.batches.next().await?
        {
            let Cleaned { mut batch, is_needed } =
                self.cleaner.clean((header, &batch), self.aborts)?;
            if !is_needed {
                continue;
            }
            // Without its marker, the batch would look like an open transaction if it were uploaded.
            let may_lose_marker = header.base_offset < self.cleaner.horizon();
            if header.is_transactional() && !header.is_control() && may_lose_marker {
                batch = batch::without_transaction(&batch)?;
            }
            let kept = batch::Header::parse(&batch).map_err(InvalidBatch::from)?;
            largest_timestamp_ms = kept.max_timestamp_ms.max(largest_timestamp_ms);
            self.next_offset = kept.next_offset();
            bytes.extend_from_slice(&batch);
        }
        let (next_offset, size_bytes) = (self.next_offset, bytes.len() as u64);
        let span = Span { base_offset, next_offset, size_bytes, largest_timestamp_ms };
        Ok((size_bytes > 0).then_some((span, bytes)))
    }
}
