//! Keeps the [`KeyIndex`] of a compaction pass for the next pass, in the bucket or in the log.

use esker_metadata::settings::TopicSettings;
use esker_tiering::KeyIndex;
use esker_types::Term;

use crate::partition::Partition;
use crate::space::Pressure;

/// An index is used only in the term that made it. In a later term, a restart of the partition may
/// have given its offsets to other records.
pub struct KeptIndex {
    term: Term,
    /// `None` during a pass, and after a pass that has left none.
    index: Option<KeyIndex>,
}

impl Partition {
    /// Call this as a pass begins.
    pub(crate) fn take_key_index(&self, term: Term) -> Option<KeyIndex> {
        let taken = Box::new(KeptIndex { term, index: None });
        let kept = self.compaction_schedule.lock().kept_index.replace(taken);
        kept.filter(|kept| kept.term == term)?.index
    }

    /// Does nothing if the index has been dropped since the pass began.
    pub(crate) fn keep_key_index(&self, term: Term, index: Option<KeyIndex>) {
        let mut schedule = self.compaction_schedule.lock();
        if let Some(kept) = schedule.kept_index.as_mut().filter(|kept| kept.term == term) {
            kept.index = index;
        }
    }

    /// Also drops the index that a running pass will make, which may hold purged keys too.
    pub(crate) fn drop_key_index(&self) {
        self.compaction_schedule.lock().kept_index = None;
    }

    /// Drops an index that no pass will use, or whose room is needed.
    pub(crate) fn drop_key_index_if_due(&self, leading: Option<Term>, settings: &TopicSettings) {
        let describe = |kept: &KeptIndex| Some((kept.term, kept.index.as_ref()?.end()));
        let kept = self.compaction_schedule.lock().kept_index.as_deref().and_then(describe);
        let Some((term, end)) = kept else { return };
        if leading != Some(term)
            || !settings.compacts
            || end <= self.state.bounds().log_start
            || self.resources.space.pressure() == Pressure::Full
        {
            self.drop_key_index();
        }
    }
}
