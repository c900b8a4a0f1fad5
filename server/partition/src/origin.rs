//! Where a partition restarts when only the bucket has its records.

use std::time::Duration;

use bytes::Bytes;
use esker_archive::Archive;
use esker_cluster::Host;
use esker_host::rig::planted;
use esker_tiering::{Error, Owner};
use esker_types::envelope::pack;
use esker_types::{Offset, PartitionId, Term};

use crate::bucket_history::BucketHistory;
use crate::snapshot::PartitionSnapshot;

/// A restored cluster's leader epochs start this far up, above any that the old cluster reached
/// unpublished.
pub const EPOCH_LEAP: u64 = 100_000;

/// What the bucket has of one partition of a running cluster. A tail ends before any damage.
pub async fn read_history(archive: &Archive, id: PartitionId) -> Result<BucketHistory, Error> {
    let (tails, _) = archive.reader.list_tails(Duration::ZERO).await?;
    let mut histories = [BucketHistory::read(archive.bucket(), id, &tails).await?];
    for (_, error) in BucketHistory::cut_unreadable_tails(archive.bucket(), &mut histories).await? {
        tracing::warn!(log = %id, "the end of its tail in the store is lost: {error}");
    }
    let [history] = histories;
    Ok(history)
}

/// The state of a partition that has only `history`, all of it in fragments. The cluster runs on, so
/// every commit stands.
pub async fn seal_history(
    archive: &Archive,
    host: &Host,
    history: BucketHistory,
) -> Result<PartitionSnapshot, Error> {
    let mut histories = [history];
    BucketHistory::seal_tails(archive.bucket(), host, &mut histories, &|_| false).await?;
    let [history] = histories;
    Ok(history.state)
}

/// The term, offset and state with which a partition of `owner` restarts from what it has
/// published.
pub fn restart_point_of(state: &PartitionSnapshot, owner: Owner) -> (Term, Offset, Bytes) {
    let end = state.root.end_offset();
    let last_epoch = state.epochs.at(Offset(i64::MAX)).map_or(0, |epoch| epoch.max(0) as u64);
    let floor = u64::from(owner.generation.saturating_sub(2)) * EPOCH_LEAP;
    let leap = if planted("restore-reuses-epochs") { 0 } else { EPOCH_LEAP };
    (Term(last_epoch.max(floor) + leap), end, pack(state).into())
}
