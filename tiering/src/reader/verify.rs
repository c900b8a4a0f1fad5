//! Reads all that a root names from the store itself, never from the cache.

use std::sync::Arc;

use esker_manifest::{Entry, Root};
use esker_segment::batch::{self, Batches};
use esker_types::{Offset, PartitionId};
use futures::{StreamExt, TryStreamExt, stream};

use super::tails::is_section;
use super::{Objects, Reader};
use crate::Error;
use crate::error::Result;
use crate::fragment::{Block, HEADER_BYTES};

const BLOCKS_IN_FLIGHT_MAX: usize = 8;
/// Verification stops after this many unreadable ranges.
const FAULTS_MAX: usize = 1000;

/// What [`Reader::verify`] found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VerifyReport {
    /// The number of sound fragments. `size_bytes` is the size of their batches.
    pub fragments: u64,
    pub size_bytes: u64,
    pub faults: Vec<UnreadableRange>,
}

/// Offsets that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnreadableRange {
    pub base_offset: Offset,
    pub next_offset: Offset,
    /// The error names the object's key.
    pub error: Error,
}

impl Reader {
    /// Checks continuity and every checksum, ours and Kafka's. Fails only if the store does.
    pub async fn verify(&self, partition: PartitionId, root: Arc<Root>) -> Result<VerifyReport> {
        let objects = self.objects(partition);
        let mut verified = VerifyReport::default();
        let mut walk = root.walk(root.start_offset());
        while verified.faults.len() < FAULTS_MAX
            && let Some(entry) = walk.next().filter(|entry| !is_section(entry))
        {
            let outcome = if entry.is_index_node() {
                objects.fetch_children(&entry).await.map(|children| walk.descend(children))
            } else {
                let earliest = if entry.base_offset() > root.start_offset() {
                    entry.base_offset()
                } else {
                    Offset(0)
                };
                self.detach(check_fragment(objects.clone(), entry, earliest)).await.map(|()| {
                    verified.fragments += 1;
                    verified.size_bytes += entry.size_bytes;
                })
            };
            match outcome {
                Err(error) if error.is_loss() => verified.faults.push(UnreadableRange {
                    base_offset: entry.base_offset(),
                    next_offset: entry.next_offset,
                    error,
                }),
                other => other?,
            }
        }
        Ok(verified)
    }
}

pub(super) async fn check_fragment(
    objects: Objects,
    entry: Entry,
    mut earliest: Offset,
) -> Result<()> {
    let fragment = objects.fetch_footer(entry).await?;
    let key = objects.key(&entry);
    let blocks = &fragment.footer.blocks;
    if blocks.first().is_none_or(|block| fragment.held(block).is_none()) {
        objects.check_header(&entry, &objects.fetch_range(&entry, 0..HEADER_BYTES).await?)?;
    }
    if blocks.iter().any(|block| block.largest_timestamp_ms > entry.largest_timestamp_ms) {
        return Err(Error::damaged(&key, "it holds later timestamps than the manifest says"));
    }
    let (objects, fragment) = (&objects, &fragment);
    let read = move |block: Block| async move {
        objects.uncached_block(fragment, &block).await.map(|bytes| (block, bytes))
    };
    let mut reads = stream::iter(blocks.clone()).map(read).buffered(BLOCKS_IN_FLIGHT_MAX);
    while let Some((block, bytes)) = reads.try_next().await? {
        for batch in Batches(&bytes) {
            let header = batch
                .and_then(|(_, bytes)| batch::verify(bytes))
                .map_err(|error| Error::damaged(&key, error))?;
            if header.base_offset < earliest
                || header.next_offset() > block.next_offset
                || header.max_timestamp_ms > block.largest_timestamp_ms
            {
                let reason = format!("the batch at offset {} is out of place", header.base_offset);
                return Err(Error::damaged(&key, reason));
            }
            earliest = header.next_offset();
        }
    }
    Ok(())
}
