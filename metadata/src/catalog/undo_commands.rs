//! Recovering a deleted topic, purging it, and ending its undo period.

use std::collections::BTreeSet;

use esker_types::TopicId;

use super::{Catalog, Edit, Edits, RecoverableTopic};
use crate::{CatalogError, CatalogErrorKind};

/// A time of deletion that is further ahead came from a clock that was wrong.
pub(super) const FUTURE_MS_MAX: i64 = 3600 * 1000;
/// The most edits of one [`Command::ExpireDeleted`](super::Command::ExpireDeleted).
pub(super) const EDITS_MAX: usize = 1024;

impl Catalog {
    /// When a deleted topic stops being recoverable, once its deletion has a time.
    pub fn undo_end_ms(&self, deleted: &RecoverableTopic) -> Option<i64> {
        Some(deleted.deleted_ms?.saturating_add_unsigned(self.settings(&deleted.topic).undo_ms))
    }

    pub(super) fn recover_topic(&self, id: TopicId, name: &str) -> Result<Edits, CatalogError> {
        if self.topics.by_id(id).is_some_and(|topic| topic.name == name) {
            return Ok(Vec::new());
        }
        if self.recoverable.by_id(id).is_none() {
            let message = format!("No deleted topic with id {id} can be recovered.");
            return Err(CatalogErrorKind::InvalidRequest.because(message));
        }
        self.check_name_is_free(name)?;
        Ok(vec![Edit::RecoverTopic(id, name.to_owned())])
    }

    pub(super) fn purge_topic(&self, id: TopicId) -> Edits {
        Vec::from_iter(self.recoverable.by_id(id).map(|_| Edit::DeleteTopic(id)))
    }

    pub(super) fn expire_deleted(
        &self,
        topics: &BTreeSet<TopicId>,
        version: u64,
        now_ms: i64,
        expiry_ms: i64,
    ) -> Edits {
        let named = topics.iter().filter_map(|id| self.recoverable.by_id(*id));
        // The times say nothing about a deletion that came after they were read.
        let earlier = named.filter(|deleted| deleted.version <= version);
        let edits = earlier.filter_map(|deleted| {
            let id = deleted.topic.id;
            let has_ended = self.settings(&deleted.topic).undo_ms == 0
                || self.undo_end_ms(deleted).is_some_and(|end_ms| end_ms <= expiry_ms);
            let needs_time =
                deleted.deleted_ms.is_none_or(|ms| ms > now_ms.saturating_add(FUTURE_MS_MAX));
            match has_ended {
                true => Some(Edit::DeleteTopic(id)),
                false => needs_time.then_some(Edit::SetDeletionTime(id, now_ms)),
            }
        });
        edits.take(EDITS_MAX).collect()
    }
}
