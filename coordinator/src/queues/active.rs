//! A queue while a request acts on it.

use std::sync::Arc;

use esker_metadata::catalog::Catalog;
use esker_metadata::settings::QueueSettings;
use esker_types::PartitionId;

use super::leader::LeaderState;
use crate::message::queue::Extents;
use crate::message::request::Response;
use crate::step::Ticket;
use esker_coordinator_state::queue::{Queue, QueueEdit};

/// One queue, for the length of one step.
pub(super) struct ActiveQueue<'a> {
    pub name: &'a str,
    pub leader: &'a mut LeaderState,
    pub queue: &'a mut Queue,
    pub settings: Arc<QueueSettings>,
    pub extents: &'a Extents,
    pub catalog: &'a Catalog,
    pub now_ms: i64,
    /// The size that the queue may grow to.
    pub size_max: usize,
    pub members_max: usize,
    pub edits: Vec<QueueEdit>,
    pub replies: &'a mut Vec<(Ticket, Response)>,
}

impl ActiveQueue<'_> {
    pub(super) fn edit(&mut self, edit: QueueEdit) {
        let index = &mut self.leader.index;
        self.queue.apply(edit.clone(), &mut |id, first, run: &_, is_added| {
            index.update(id, first, run, is_added)
        });
        self.edits.push(edit);
    }

    pub(super) fn room(&self) -> usize {
        self.size_max.saturating_sub(self.leader.size(self.queue))
    }

    /// Where the records that may be delivered end.
    pub(super) fn end_of(&self, partition: PartitionId) -> Option<i64> {
        let extent = self.extents.get(&partition)?;
        Some(if self.settings.only_committed { extent.stable } else { extent.end })
    }
}
