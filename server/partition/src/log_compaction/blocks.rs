//! Gathers the batches that a pass keeps into blocks.
//!
//! A pass always reaches its planned end, because its blocks can be evicted only after all the
//! records before them. The keys that do not fit in the offset map go to the disk. If the disk can't
//! take them, the pass takes the log in parts: it fills the map with one part's keys, looks for them
//! in the rest of the log, and then cleans that part.

use std::sync::Arc;

use bytes::Bytes;
use esker_host::rig::scaled;
use esker_manifest::Span;
use esker_segment::batch::{self, Header, InvalidBatch};
use esker_tiering::{AbortedTransactions, Cleaned, Cleaner, KeyIndex};
use esker_types::Offset;

use super::batches::BatchReader;
use super::error::PassError;
use super::plan::PassPlan;
use crate::partition::Partition;

/// A block ends with the batch that brings it to this size.
const BLOCK_BYTES: usize = 1 << 20;

pub struct BlockBuilder<'a> {
    partition: &'a Arc<Partition>,
    plan: &'a PassPlan,
    aborts: AbortedTransactions,
    /// Its end is that of the part that is being cleaned.
    cleaner: Cleaner,
    has_parts: bool,
    batches: BatchReader,
    next_offset: Offset,
}

impl<'a> BlockBuilder<'a> {
    pub async fn new(
        partition: &'a Arc<Partition>,
        plan: &'a PassPlan,
        index: Option<KeyIndex>,
    ) -> Result<BlockBuilder<'a>, PassError> {
        let (workspace, offsets) = (&partition.resources.compaction, plan.offsets.clone());
        let mut builder = BlockBuilder {
            partition,
            plan,
            aborts: partition.state.transactions(|all| all.aborted(&plan.offsets)).into(),
            cleaner: Cleaner::new(workspace, offsets, plan.horizon, &plan.progress, index),
            has_parts: false,
            batches: BatchReader::new(partition, plan.offsets.clone()),
            next_offset: plan.offsets.start,
        };
        builder.index(plan.offsets.start.max(plan.progress.end())).await?;
        builder.index_compacted().await?;
        while builder.cleaner.needs_merge() {
            builder.cleaner.merge().await;
        }
        if !builder.is_in_last_part() {
            builder.index_part(plan.offsets.start).await?;
        }
        Ok(builder)
    }

    /// Goes back to the first block.
    pub async fn rewind(&mut self) -> Result<(), PassError> {
        self.batches = BatchReader::new(self.partition, self.plan.offsets.clone());
        self.next_offset = self.plan.offsets.start;
        if self.has_parts {
            self.index_part(self.plan.offsets.start).await?;
        }
        Ok(())
    }

    pub fn cleaner(&self) -> &Cleaner {
        &self.cleaner
    }

    pub fn drop_key_index(&mut self) {
        self.cleaner.drop_key_index();
    }

    pub async fn next(&mut self) -> Result<Option<(Span, Vec<u8>)>, PassError> {
        let (base_offset, mut largest_timestamp_ms) = (self.next_offset, -1);
        let mut bytes = Vec::new();
        while bytes.len() < scaled(BLOCK_BYTES, 200)
            && let Some((header, batch)) = self.batches.next().await?
        {
            let Cleaned { mut batch, is_needed } = self.clean(header, batch).await?;
            if !is_needed {
                continue;
            }
            // Without its marker, the batch would look like an open transaction if it were uploaded.
            let may_lose_marker = header.base_offset < self.cleaner.horizon();
            if header.is_transactional() && !header.is_control() && may_lose_marker {
                batch = batch::without_transaction(&batch)?;
            }
            let kept = Header::parse(&batch).map_err(InvalidBatch::from)?;
            largest_timestamp_ms = kept.max_timestamp_ms.max(largest_timestamp_ms);
            self.next_offset = kept.next_offset();
            bytes.extend_from_slice(&batch);
        }
        let (next_offset, size_bytes) = (self.next_offset, bytes.len() as u64);
        let span = Span { base_offset, next_offset, size_bytes, largest_timestamp_ms };
        Ok((size_bytes > 0).then_some((span, bytes)))
    }

    /// A batch that lies in several parts is cleaned once for each.
    async fn clean(&mut self, header: Header, batch: Bytes) -> Result<Cleaned, PassError> {
        let end = self.cleaner.end();
        let mut cleaned = self.cleaner.clean((header, &batch), &self.aborts).await?;
        // The disk has just failed, so the first part begins with this batch.
        if self.cleaner.end() < end {
            self.index_part(header.base_offset.max(self.plan.offsets.start)).await?;
            cleaned = self.cleaner.clean((header, &batch), &self.aborts).await?;
        }
        while header.next_offset() >= self.cleaner.end() && !self.is_in_last_part() {
            self.index_part(self.cleaner.end()).await?;
            cleaned = self.cleaner.clean((header, &cleaned.batch), &self.aborts).await?;
        }
        Ok(cleaned)
    }

    fn is_in_last_part(&self) -> bool {
        self.cleaner.end() == self.plan.offsets.end
    }

    /// Indexes keys from `from` on, until the pass's end or until there is no room for more.
    async fn index(&mut self, from: Offset) -> Result<(), PassError> {
        let mut batches = BatchReader::new(self.partition, from..self.plan.offsets.end);
        while let Some((header, batch)) = batches.next().await?
            && self.cleaner.index((header, &batch), from, &self.aborts).await?
        {}
        Ok(())
    }

    async fn index_compacted(&mut self) -> Result<(), PassError> {
        let mut batches = BatchReader::new(self.partition, self.cleaner.unindexed());
        while let Some((header, batch)) = batches.next().await?
            && self.cleaner.index_compacted((header, &batch), &self.aborts).await?
        {}
        Ok(())
    }

    async fn index_part(&mut self, from: Offset) -> Result<(), PassError> {
        let end = self.plan.offsets.end;
        self.has_parts = true;
        self.cleaner.restart(end);
        self.index(from).await?;
        // No key has two records below the end of the last pass.
        let later = self.cleaner.end().max(self.plan.progress.end())..end;
        let mut batches = BatchReader::new(self.partition, later);
        while let Some((header, batch)) = batches.next().await? {
            self.cleaner.index_later((header, &batch), end, &self.aborts)?;
        }
        Ok(())
    }
}
