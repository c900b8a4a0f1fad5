//! Brings back a replica whose log does not open.
//!
//! A replica with peers rejoins them. A lone replica starts again from its own checkpoint or from
//! the bucket, but only if no acknowledged record is lost that way, or if the operator accepts the
//! loss.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use esker_coordination::{ShardHistory, ShardSnapshot};
use esker_metadata::catalog::Placement;
use esker_partition::{BucketHistory, EPOCH_LEAP, PartitionSnapshot};
use esker_replication::DamagedReplica;
use esker_tiering::Error;
use esker_types::envelope::{pack, unpack};
use esker_types::{Offset, RaftGroup, Term};

use crate::replicas::{Replicas, probe};

/// An operator makes this file in a log's directory.
const ACCEPT_LOSS_FILE: &str = "accept-loss";
const SHARD_LOSS: &str = "the groups' last commits";
/// A shard that goes on from an older state skips this many versions.
const VERSION_LEAP: u64 = 1 << 32;

/// Makes the log fit to open, or says why it can't be yet.
pub async fn recover_log(
    replicas: &Replicas,
    group: RaftGroup,
    placement: &Placement,
) -> io::Result<()> {
    let damaged =
        DamagedReplica::open(&replicas.cluster.transport, &replicas.cluster.journal, group)?;
    if !placement.holders().eq([replicas.cluster.id()]) {
        return damaged.rejoin().await;
    }
    if !replicas.cluster.is_current() {
        return Err(io::Error::other("it waits for the catalog to say that it has no peers"));
    }
    if damaged.rely_on_watermark()? {
        return Ok(());
    }
    let last_state = damaged.last_state().await.and_then(|(end, state)| match group {
        RaftGroup::Partition(_) => {
            Some((end, state_that_needs_no_log(end, &state, damaged.checkpoint_chunks())?))
        }
        _ => Some((end, state)),
    });
    if let Some((end, state)) = last_state {
        let term = Term(damaged.term().0 + 1);
        return damaged.restart_empty(term, end, state).await;
    }

    let accept_loss_file =
        replicas.cluster.config.data_directory.join(group.directory()).join(ACCEPT_LOSS_FILE);
    let disk = &replicas.cluster.host.disk;
    let check_accepted = |lacking: &str| {
        disk.open(&accept_loss_file).map(drop).map_err(|_| {
            io::Error::other(format!(
                "there is no other copy of {lacking}: put the files back, or go on without them \
                 by making the file {}",
                accept_loss_file.display()
            ))
        })
    };
    // A shard's document can take gigabytes, and this runs every few seconds until the loss is
    // accepted.
    if matches!(group, RaftGroup::Shard(_)) {
        check_accepted(SHARD_LOSS)?;
    }
    let published = read_published(replicas, group).await.map_err(io::Error::other)?;
    let end = match &published {
        PublishedLog::Partition(history) => history.end(),
        PublishedLog::Shard(_) => Offset(0),
    };
    let lacking = match (group, damaged.end()) {
        (RaftGroup::Partition(_), Some(known)) if known <= end => None,
        (RaftGroup::Partition(_), Some(known)) => Some(format!("offsets {end} to {}", known + -1)),
        (RaftGroup::Partition(_), None) => Some(format!("any offsets from {end} on")),
        (_, _) => Some(SHARD_LOSS.to_owned()),
    };
    if let Some(lacking) = &lacking {
        check_accepted(lacking.as_str())?;
    }
    let (term, end, state) = restart_point(replicas, published).await.map_err(io::Error::other)?;
    if let Some(lacking) = lacking {
        // The file accepts only one loss, so it is removed.
        disk.remove(&accept_loss_file)?;
        tracing::warn!(log = %group, "going on without {lacking}");
    }
    let term = term.max(Term(damaged.term().0 + EPOCH_LEAP));
    damaged.restart_empty(term, end, state).await
}

/// A partition's whole state, if all of its records before `end` are gone or in the bucket.
fn state_that_needs_no_log(end: Offset, state: &[u8], chunks: &[Bytes]) -> Option<Bytes> {
    let mut state: PartitionSnapshot = unpack(state).ok()?;
    state.join_chunks(chunks).ok()?;
    (state.recoverable_start().max(state.root.end_offset()) >= end).then(|| pack(&state).into())
}

/// What the bucket has of a Raft group.
enum PublishedLog {
    Partition(Box<BucketHistory>),
    Shard(Box<ShardSnapshot>),
}

async fn read_published(replicas: &Replicas, group: RaftGroup) -> Result<PublishedLog, Error> {
    let index = match group {
        RaftGroup::Partition(id) => {
            return Ok(PublishedLog::Partition(Box::new(replicas.read_history(id).await?)));
        }
        RaftGroup::Shard(index) => Some(index),
        RaftGroup::Catalog => None,
    };
    let Some((archive, index)) = replicas.own_archive().zip(index) else {
        return Ok(PublishedLog::Shard(Box::default()));
    };
    probe(archive).await?;
    let (tails, _) = archive.reader.list_tails(Duration::ZERO).await?;
    let history = ShardHistory::read(archive.bucket(), index, &tails).await?;
    Ok(PublishedLog::Shard(Box::new(history.snapshot)))
}

/// The term, offset and state from which a restore would continue the Raft group.
async fn restart_point(
    replicas: &Replicas,
    published: PublishedLog,
) -> Result<(Term, Offset, Bytes), Error> {
    match published {
        PublishedLog::Partition(history) => replicas.restart_point(*history).await,
        PublishedLog::Shard(mut snapshot) => {
            let ShardSnapshot { version, coordinator } = &mut *snapshot;
            // Tail objects and markers may name versions and commits that this state lacks.
            *version += VERSION_LEAP;
            coordinator.commits.last_number = coordinator.commits.number_after_loss(0);
            coordinator.renumber_records();
            Ok((Term(0), Offset(0), pack(&snapshot).into()))
        }
    }
}
