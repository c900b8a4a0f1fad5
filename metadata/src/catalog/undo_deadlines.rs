//! The deleted topics in the order of their deadlines, so that waiting for one visits no other.

use std::collections::BTreeSet;
use std::sync::Arc;

use esker_types::TopicId;

use super::undo_commands::{EDITS_MAX, FUTURE_MS_MAX};
use super::{Catalog, Command, RecoverableTopic};

#[derive(Default)]
pub struct UndoDeadlines {
    catalog: Arc<Catalog>,
    by_deadline: BTreeSet<(i64, TopicId)>,
    by_deletion_time: BTreeSet<(Option<i64>, TopicId)>,
}

impl UndoDeadlines {
    pub fn follow(&mut self, catalog: &Arc<Catalog>) {
        if !catalog.has_same_defaults(&self.catalog) {
            *self = UndoDeadlines::default();
        }
        for (&id, old, new) in catalog.recoverable.changes_since(&self.catalog.recoverable) {
            if let Some(old) = old {
                self.by_deadline.remove(&(deadline_ms(&self.catalog, old), id));
                self.by_deletion_time.remove(&(old.deleted_ms, id));
            }
            if let Some(new) = new {
                self.by_deadline.insert((deadline_ms(catalog, new), id));
                self.by_deletion_time.insert((new.deleted_ms, id));
            }
        }
        self.catalog = catalog.clone();
    }

    /// The [`Command::ExpireDeleted`] that is due, if any. The times must have been read after the
    /// catalog that was last followed.
    pub fn due(&self, now_ms: i64, expiry_ms: i64) -> Option<Command> {
        let ended = self.by_deadline.iter().take_while(|(ms, _)| *ms <= expiry_ms);
        let latest_ms = Some(now_ms.saturating_add(FUTURE_MS_MAX));
        let misdated = self.by_deletion_time.iter().rev().take_while(|(ms, _)| *ms > latest_ms);
        let ids = ended.map(|(_, id)| *id).chain(misdated.map(|(_, id)| *id));
        let topics = BTreeSet::from_iter(ids.take(EDITS_MAX));
        if topics.is_empty() {
            return None;
        }
        Some(Command::ExpireDeleted { topics, version: self.catalog.version, now_ms, expiry_ms })
    }
}

/// A topic whose deletion has no time yet, or that has no undo period any more, is due at once.
fn deadline_ms(catalog: &Catalog, deleted: &RecoverableTopic) -> i64 {
    let has_undo = catalog.settings(&deleted.topic).undo_ms > 0;
    catalog.undo_end_ms(deleted).filter(|_| has_undo).unwrap_or(i64::MIN)
}
