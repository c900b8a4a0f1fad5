//! Applying a transaction's marker to the offsets that it staged for a group.

use crate::step::Context;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::transaction::TransactionMarker;

/// Commits or aborts a producer's staged offsets. Offsets of an earlier transaction than the
/// marker's arrived after their own marker, so they are dropped.
pub fn mark(context: &mut Context, group: &str, marker: TransactionMarker) {
    let producer_id = marker.producer.id;
    let staged = context.state.staged.get(group).and_then(|staged| staged.get(&producer_id));
    let staged_serial = staged.map(|staged| staged.serial);
    if staged_serial > Some(marker.serial) {
        return;
    }
    // This is recorded even if nothing was staged, since it also tells a restore that the marker
    // has arrived.
    if let Some(commit) = marker.commit {
        context.record(Change::KeepReplacedOffsets {
            group: group.to_owned(),
            producer_id,
            commit,
        });
    }
    if let Some(serial) = staged_serial {
        let commits = marker.commits && serial == marker.serial;
        context.record(Change::Unstage { group: group.to_owned(), producer_id, commits });
    }
}
