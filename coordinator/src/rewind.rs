//! Moves groups and queues back to the end of a partition that restarts with fewer records.

use esker_types::{Offset, PartitionId};
use kafka_protocol::ResponseError;

use crate::queues::table::Queues;
use crate::step::Context;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::offsets::Committed;

/// Unlike a client's commit, this also moves a group that has members.
pub(crate) fn rewind(
    queues: &mut Queues,
    context: &mut Context,
    partition: PartitionId,
    end: Offset,
) -> Result<(), ResponseError> {
    context.check_catalog()?;
    for group in context.state.readers_beyond(partition, end) {
        let Some(old) = context.state.committed(&group, partition).cloned() else { continue };
        let offsets = vec![(partition, Committed { offset: end, leader_epoch: -1, ..old })];
        let catalog_version = context.catalog.version;
        context.record(Change::Commit { group, catalog_version, offsets });
    }
    queues.rewind(context, partition, end.0)
}
