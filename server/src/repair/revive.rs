//! Brings back a replica whose log does not open.
//!
//! One with peers rejoins them. One that is alone starts again from its own checkpoint or from the
//! bucket, but only if that has all that it ever acknowledged, or if its operator accepts the loss.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::catalog::{Placement, Unit};
use esker_coordinator::groups::Ledger;
use esker_log::Journal;
use esker_replication::{GroupId, Mesh, Wreck};
use esker_segment::envelope::{pack, unpack};
use esker_segment::{Offset, Term};
use esker_tiering::Error;
use tokio::time::timeout;

use crate::archive::read_document;
use crate::node::Node;
use crate::replicas::group_of;
use crate::restore::{self, EPOCH_LEAP};
use crate::{partition, shard};

/// An operator makes this file in a log's directory.
const CONSENT: &str = "accept-loss";
/// Other replicas wait to be opened meanwhile.
const STORE_WAIT: Duration = Duration::from_secs(3);

/// Makes the log fit to open, or says why it can't be yet.
pub async fn revive(node: &Node, unit: Unit, placement: &Placement) -> io::Result<()> {
    let group = group_of(unit);
    let wreck = Wreck::open(&node.mesh, &node.journal, group)?;
    if !placement.holders().eq([node.id()]) {
        return wreck.rejoin().await;
    }
    if !node.cluster.is_current() {
        return Err(io::Error::other("it waits for the catalog to say that it has no peers"));
    }
    if wreck.rely_on_witness()? {
        return Ok(());
    }
    let needs_no_log = |(end, state): &(Offset, Bytes)| match unit {
        Unit::Partition(_) => unpack::<partition::State>(state)
            .is_ok_and(|state| state.log_start.max(state.root.end_offset()) >= *end),
        Unit::Shard(_) => true,
    };
    if let Some((end, state)) = wreck.last_state().filter(needs_no_log) {
        let term = Term(wreck.term().0 + 1);
        return wreck.refound(term, end, state).await;
    }

    let published = timeout(STORE_WAIT, read_published(node, unit)).await;
    let published = published.map_err(|_| io::Error::other("the object store does not answer"))?;
    let (term, end, state) = published.map_err(io::Error::other)?;
    let consent = node.config.data_directory.join(group.directory()).join(CONSENT);
    let lacking = match (unit, wreck.end()) {
        (Unit::Partition(_), Some(known)) if known <= end => None,
        (Unit::Partition(_), Some(known)) => Some(format!("offsets {end} to {}", known + -1)),
        (Unit::Partition(_), None) => Some(format!("any offsets from {end} on")),
        (Unit::Shard(_), _) => Some("the groups' last commits".to_owned()),
    };
    if let Some(lacking) = lacking {
        // Consent is for one loss.
        node.host.disk.remove(&consent).map_err(|_| {
            io::Error::other(format!(
                "there is no other copy of {lacking}: put the files back, or go on without them \
                 by making the file {}",
                consent.display()
            ))
        })?;
        tracing::warn!(log = %group, "going on without {lacking}");
    }
    let term = term.max(Term(wreck.term().0 + EPOCH_LEAP));
    wreck.refound(term, end, state).await
}

/// Where the bucket has the group end, as a restore would go on from there.
async fn read_published(node: &Node, unit: Unit) -> Result<(Term, Offset, Bytes), Error> {
    if let Some(archive) = &node.archive {
        archive.verified().await;
    }
    let archive = node.archive.as_ref().filter(|_| !node.config.read_only);
    match (unit, archive.map(|archive| archive.bucket())) {
        (Unit::Partition(id), bucket) => {
            let state = match bucket {
                Some(bucket) => restore::read_state(bucket, id).await?,
                None => partition::State::default(),
            };
            Ok(restore::origin(&state, node.membership.owner))
        }
        (Unit::Shard(_), bucket) => {
            let read = match bucket {
                Some(bucket) => read_document::<Ledger>(bucket, group_of(unit)).await?,
                None => None,
            };
            let state = read.map(|(ledger, (_, version))| shard::State { version, ledger });
            Ok((Term(0), Offset(0), pack(&state.unwrap_or_default()).into()))
        }
    }
}

/// Like [`revive`]. The bucket's catalog may be behind the other logs, so it is no help here.
pub async fn revive_catalog(mesh: &Arc<Mesh>, journal: &Arc<Journal>) -> io::Result<()> {
    let wreck = Wreck::open(mesh, journal, GroupId::Catalog)?;
    if !mesh.takes_peers() && wreck.rely_on_witness()? {
        return Ok(());
    }
    let term = Term(wreck.term().0 + 1);
    match wreck.last_state() {
        Some((end, state)) => wreck.refound(term, end, state).await,
        None => wreck.rejoin().await,
    }
}
