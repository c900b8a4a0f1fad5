//! A node makes sure that the store is its cluster's, at its start and for as long as it runs.

use std::time::Duration;

use esker_cluster::NodeError;
use esker_host::rig::planted;
use esker_tiering::{Bucket, OwnerStatus};
use esker_types::NodeOption::{DataDirectory, ObjectStore};
use tokio::time::{Instant, sleep};

use crate::failures::Failures;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Most checks read two owner objects. This often, a check also lists the bucket for a restored
/// cluster whose owner object is gone.
const SEARCH_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const STEP: &str = "confirm that its cluster owns the store";

/// Why a node has not accepted its store.
pub enum CheckError {
    /// The store is another cluster's, or is unfit for use. The node must stop.
    Refused(NodeError),
    /// The owner could not be read.
    Read(esker_tiering::Error),
    /// The store is the cluster's, and takes no writes at present.
    Write(esker_tiering::Error),
}

/// The check that a node makes before it first writes to the store.
pub async fn verify(bucket: &Bucket) -> Result<(), CheckError> {
    let Bucket { store, owner } = bucket;
    let status = store.owner_status(*owner).await.map_err(CheckError::Read)?;
    if !matches!(status, OwnerStatus::Holds | OwnerStatus::ClaimMissing) {
        return Err(refusal(bucket, status));
    }
    if !store.honours_create_only().await.map_err(CheckError::Write)? {
        return Err(CheckError::Refused(store.ignores_create_only().into()));
    }
    if status == OwnerStatus::ClaimMissing {
        rewrite_claim(bucket).await?;
    }
    Ok(())
}

/// Repeats [`verify`] until the store answers.
pub async fn await_verified(bucket: &Bucket, failures: &Failures) -> Result<(), NodeError> {
    loop {
        match verify(bucket).await {
            Ok(()) => {
                failures.clear();
                return Ok(());
            }
            Err(CheckError::Refused(error)) => return Err(error),
            Err(CheckError::Read(error) | CheckError::Write(error)) => {
                failures.failed(STEP, &error);
            }
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Keeps the owner object in place. Returns only once the store is no longer this cluster's.
pub async fn guard(bucket: &Bucket, failures: &Failures) -> NodeError {
    let mut search_at = Instant::now() + SEARCH_INTERVAL;
    loop {
        sleep(CHECK_INTERVAL).await;
        let is_intact = match bucket.store.is_claim_intact(bucket.owner).await {
            Err(error @ esker_tiering::Error::Fenced(_)) => return error.into(),
            outcome => outcome == Ok(true),
        };
        if is_intact && Instant::now() < search_at {
            continue;
        }
        match search(bucket).await {
            Ok(()) => {
                search_at = Instant::now() + SEARCH_INTERVAL;
                failures.clear();
            }
            Err(CheckError::Refused(error)) => return error,
            Err(CheckError::Read(error) | CheckError::Write(error)) => {
                // A restore may happen during an outage, so search as soon as it is over.
                search_at = Instant::now();
                failures.failed(STEP, &error);
            }
        }
    }
}

async fn search(bucket: &Bucket) -> Result<(), CheckError> {
    match bucket.store.owner_status(bucket.owner).await.map_err(CheckError::Read)? {
        OwnerStatus::Holds => Ok(()),
        // This node has seen its cluster in this store, so an empty prefix is not a mistyped one.
        OwnerStatus::ClaimMissing | OwnerStatus::Absent => rewrite_claim(bucket).await,
        status => Err(refusal(bucket, status)),
    }
}

async fn rewrite_claim(bucket: &Bucket) -> Result<(), CheckError> {
    if planted("owner-not-rewritten") {
        return Ok(());
    }
    bucket.store.reclaim(bucket.owner).await.map_err(|error| match error {
        esker_tiering::Error::Fenced(_) => CheckError::Refused(error.into()),
        _ => CheckError::Write(error),
    })
}

fn refusal(Bucket { store, .. }: &Bucket, status: OwnerStatus) -> CheckError {
    CheckError::Refused(NodeError(if status == OwnerStatus::TakenOver {
        format!(
            "{store} was taken over by a restored cluster: join that one with an empty {DataDirectory}"
        )
    } else {
        format!("this node's cluster uses another object store than {store}: correct {ObjectStore}")
    }))
}
