//! Keeps the [`KeyIndex`] of a compaction pass for the next pass, in the bucket or in the log.

use esker_metadata::settings::TopicSettings;
use esker_tiering::KeyIndex;
use esker_types::Term;

use crate::partition::Partition;

/// An index is used only in the term that made it. In a later term, a restart of the partition may
/// have given its offsets to other records.
pub struct KeptIndex {
    term: Term,
    index: KeyIndex,
}

impl Partition {
    /// Call this as a pass begins.
    pub(crate) fn take_key_index(&self, term: Term) -> Option<KeyIndex> {
        let kept = self.compaction_schedule.lock().kept_index.take()?;
        (kept.term == term).then_some(kept.index)
    }

    pub(crate) fn keep_key_index(&self, term: Term, index: Option<KeyIndex>) {
        let mut schedule = self.compaction_schedule.lock();
        let index = index.filter(|index| index.start() >= schedule.start_after_purge);
        schedule.kept_index = index.map(|index| Box::new(KeptIndex { term, index }));
    }

    /// Call this after a purge has been applied. A running pass may have purged keys too, so its
    /// index will not be kept either.
    pub(crate) fn drop_purged_keys(&self) {
        let start = self.state.bounds().recoverable_start;
        let mut schedule = self.compaction_schedule.lock();
        schedule.start_after_purge = start;
        schedule.kept_index.take_if(|kept| kept.index.start() < start);
    }

    /// Drops an index that no pass will use.
    pub(crate) fn drop_key_index_if_due(&self, leading: Option<Term>, settings: &TopicSettings) {
        let describe = |kept: &KeptIndex| (kept.term, kept.index.end());
        let kept = self.compaction_schedule.lock().kept_index.as_deref().map(describe);
        let Some((term, end)) = kept else { return };
        if leading != Some(term) || !settings.compacts || end <= self.state.bounds().log_start {
            self.drop_key_index();
        }
    }

    pub(crate) fn drop_key_index(&self) {
        self.compaction_schedule.lock().kept_index = None;
    }
}
