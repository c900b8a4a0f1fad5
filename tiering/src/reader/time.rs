//! Queries by time. Timestamps may go backwards, and records below the floor never count, though
//! they are counted in the maxima of the entries, blocks and batches that hold them.

use std::sync::Arc;

use esker_manifest::{Entry, Root};
use esker_segment::batch::{self, Batches};
use esker_types::{Offset, PartitionId};

use super::{Objects, Reader};
use crate::Error;
use crate::error::Result;

/// A record: its offset, its timestamp and its batch's leader epoch.
pub type FoundRecord = (Offset, i64, i32);

impl Reader {
    /// The first record from `floor` on that is stamped `timestamp_ms` or later.
    pub async fn find_time(
        &self,
        partition: PartitionId,
        root: Arc<Root>,
        timestamp_ms: i64,
        floor: Offset,
    ) -> Result<Option<FoundRecord>> {
        let objects = self.objects(partition);
        self.detach(async move { find(&objects, &root, timestamp_ms, floor).await }).await
    }

    /// The base offset and largest timestamp of the first batch in `fragment` that ends after
    /// `floor` and has a record stamped `timestamp_ms` or later.
    pub async fn find_batch(
        &self,
        partition: PartitionId,
        fragment: Entry,
        timestamp_ms: i64,
        floor: Offset,
    ) -> Result<Option<(Offset, i64)>> {
        let objects = self.objects(partition);
        let (key, fragment) = (objects.key(&fragment), objects.open(fragment).await?);
        for block in fragment.footer.blocks_from(floor) {
            if block.largest_timestamp_ms < timestamp_ms {
                continue;
            }
            for batch in Batches(&objects.block(&fragment, block).await?) {
                let (header, _) = batch.map_err(|error| Error::damaged(&key, error))?;
                if header.max_timestamp_ms >= timestamp_ms && header.next_offset() > floor {
                    return Ok(Some((header.base_offset, header.max_timestamp_ms)));
                }
            }
        }
        Ok(None)
    }

    /// The entries that `index_entry` holds.
    pub async fn children(
        &self,
        partition: PartitionId,
        index_entry: &Entry,
    ) -> Result<Arc<[Entry]>> {
        self.objects(partition).children(index_entry).await
    }

    /// The first record from `floor` on that has the largest timestamp.
    pub async fn largest_timestamp(
        &self,
        partition: PartitionId,
        root: Arc<Root>,
        floor: Offset,
    ) -> Result<Option<FoundRecord>> {
        let objects = self.objects(partition);
        self.detach(async move {
            let Some(largest_ms) = largest(&objects, &root, floor).await? else { return Ok(None) };
            find(&objects, &root, largest_ms, floor).await
        })
        .await
    }
}

async fn find(
    objects: &Objects,
    root: &Root,
    timestamp_ms: i64,
    floor: Offset,
) -> Result<Option<FoundRecord>> {
    let mut walk = root.walk_by_time(floor, timestamp_ms);
    while let Some(entry) = objects.next_fragment(&mut walk).await? {
        let fragment = objects.open(entry).await?;
        let key = objects.key(&entry);
        for block in fragment.footer.blocks_from(floor) {
            if block.largest_timestamp_ms < timestamp_ms {
                continue;
            }
            for batch in Batches(&objects.block(&fragment, block).await?) {
                let (header, bytes) = batch.map_err(|error| Error::damaged(&key, error))?;
                if header.max_timestamp_ms >= timestamp_ms
                    && header.next_offset() > floor
                    && let Some((offset, found_ms)) =
                        batch::first_at_or_after(bytes, timestamp_ms, floor)
                            .map_err(|error| Error::damaged(&key, error))?
                {
                    return Ok(Some((offset, found_ms, header.leader_epoch)));
                }
            }
        }
    }
    Ok(None)
}

/// Reads only the entries that contain the floor. For every later entry, the stored maximum is
/// exact.
async fn largest(objects: &Objects, root: &Root, floor: Offset) -> Result<Option<i64>> {
    let mut largest_ms = None;
    let mut walk = root.walk(floor);
    while let Some(entry) = walk.next() {
        // At the root's start, even a first batch may begin below the floor.
        if entry.base_offset() > floor {
            largest_ms = largest_ms.max(Some(entry.largest_timestamp_ms));
        } else if entry.is_index_node() {
            walk.descend(objects.children(&entry).await?);
        } else {
            let fragment = objects.open(entry).await?;
            let key = objects.key(&entry);
            let Some((cut, rest)) = fragment.footer.blocks_from(floor).split_first() else {
                continue;
            };
            largest_ms = largest_ms.max(rest.iter().map(|block| block.largest_timestamp_ms).max());
            for batch in Batches(&objects.block(&fragment, cut).await?) {
                let (header, bytes) = batch.map_err(|error| Error::damaged(&key, error))?;
                if header.base_offset >= floor {
                    largest_ms = largest_ms.max(Some(header.max_timestamp_ms));
                } else if header.next_offset() > floor {
                    let found = batch::largest_timestamp(bytes, floor)
                        .map_err(|error| Error::damaged(&key, error))?;
                    largest_ms = largest_ms.max(found.map(|(_, timestamp_ms)| timestamp_ms));
                }
            }
        }
    }
    Ok(largest_ms)
}
