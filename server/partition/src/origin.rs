//! Where a partition restarts when only the bucket has its records.

use bytes::Bytes;
use esker_host::rig::planted;
use esker_tiering::{Bucket, Owner};
use esker_types::envelope::pack;
use esker_types::{Offset, PartitionId, Term};

use crate::snapshot::PartitionSnapshot;

/// A restored cluster's leader epochs start this far up, above any that the old cluster reached
/// unpublished.
pub const EPOCH_LEAP: u64 = 100_000;

pub async fn read_published_snapshot(
    bucket: &Bucket,
    id: PartitionId,
) -> Result<PartitionSnapshot, esker_tiering::Error> {
    let state = bucket.read_root(id).await?.map(PartitionSnapshot::from_bucket).transpose();
    let damaged =
        |reason| esker_tiering::Error::Damaged { key: format!("of the root of {id}"), reason };
    Ok(state.map_err(|error| damaged(error.to_string()))?.unwrap_or_default())
}

/// The term, offset and state with which a partition of `owner` restarts from what it has
/// published.
pub fn restart_point_of(state: &PartitionSnapshot, owner: Owner) -> (Term, Offset, Bytes) {
    let end = state.root.end_offset();
    let last_epoch = state.epochs.at(end).map_or(0, |epoch| epoch.max(0) as u64);
    let floor = u64::from(owner.generation.saturating_sub(2)) * EPOCH_LEAP;
    let leap = if planted("restore-reuses-epochs") { 0 } else { EPOCH_LEAP };
    (Term(last_epoch.max(floor) + leap), end, pack(state).into())
}
