//! The commands in a partition's log, and their stored form.

use esker_manifest::Edit;
use esker_segment::OpenTransactions;
use esker_tiering::Compacted;
use esker_types::Offset;
use serde::{Deserialize, Serialize};

use crate::compacted_log::CompactedLog;
use crate::removals::Removals;

/// The entries of a partition's log that are not batches.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub enum PartitionCommand {
    /// Changes nothing. Once it is applied, so is all that was proposed before it.
    Barrier,
    /// Raises the log start for good. The uploader drops the fragments below it later, with a
    /// manifest edit (`Change::Trim`).
    Trim(Offset),
    /// Raises the log start at this time, and keeps the records recoverable.
    TrimRecoverably(Offset, i64),
    /// Begins or ends undo periods. It is ignored if the removals have changed since it was decided.
    UpdateRemovals(Removals),
    /// Ends every undo period, and makes the segments with removed records due for eviction.
    Purge,
    /// A change to the manifest. If it moves the root's end, these transactions are open there.
    Edit(Edit, OpenTransactions),
    Compacted(Compacted),
    /// Ends a compaction pass inside the log, which began when the bucket ended at this offset.
    CompactedLog(Offset, CompactedLog),
    /// Clears the producers' sequences at a mirror's cut-over, before clients may write. The source
    /// cluster's producer ids mean nothing here, and this cluster will assign the same ids again.
    ForgetProducers,
}

/// An edit is stored under one of two names, depending on whether any transaction is open.
#[derive(Serialize, Deserialize)]
enum Stored {
    Barrier,
    Trim(Offset),
    Edit(Edit),
    #[serde(rename = "EditAmid")]
    EditWithTransactions(Edit, OpenTransactions),
    Compacted(Compacted),
    CompactedLog(Offset, CompactedLog),
    ForgetProducers,
    TrimRecoverably(Offset, i64),
    UpdateRemovals(Removals),
    Purge,
}

impl From<PartitionCommand> for Stored {
    fn from(command: PartitionCommand) -> Stored {
        match command {
            PartitionCommand::Barrier => Stored::Barrier,
            PartitionCommand::Trim(start) => Stored::Trim(start),
            PartitionCommand::Edit(edit, open) if open.is_empty() => Stored::Edit(edit),
            PartitionCommand::Edit(edit, open) => Stored::EditWithTransactions(edit, open),
            PartitionCommand::Compacted(compacted) => Stored::Compacted(compacted),
            PartitionCommand::CompactedLog(end, log) => Stored::CompactedLog(end, log),
            PartitionCommand::ForgetProducers => Stored::ForgetProducers,
            PartitionCommand::TrimRecoverably(start, ms) => Stored::TrimRecoverably(start, ms),
            PartitionCommand::UpdateRemovals(removals) => Stored::UpdateRemovals(removals),
            PartitionCommand::Purge => Stored::Purge,
        }
    }
}

impl From<Stored> for PartitionCommand {
    fn from(stored: Stored) -> PartitionCommand {
        match stored {
            Stored::Barrier => PartitionCommand::Barrier,
            Stored::Trim(start) => PartitionCommand::Trim(start),
            Stored::Edit(edit) => PartitionCommand::Edit(edit, OpenTransactions::default()),
            Stored::EditWithTransactions(edit, open) => PartitionCommand::Edit(edit, open),
            Stored::Compacted(compacted) => PartitionCommand::Compacted(compacted),
            Stored::CompactedLog(end, log) => PartitionCommand::CompactedLog(end, log),
            Stored::ForgetProducers => PartitionCommand::ForgetProducers,
            Stored::TrimRecoverably(start, ms) => PartitionCommand::TrimRecoverably(start, ms),
            Stored::UpdateRemovals(removals) => PartitionCommand::UpdateRemovals(removals),
            Stored::Purge => PartitionCommand::Purge,
        }
    }
}
