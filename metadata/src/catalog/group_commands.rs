//! Consumer groups' settings. As in Kafka, they can be set before the group exists, and they
//! outlive it.

use super::{Catalog, Edit, Edits, GROUP_ID_BYTES_MAX, Rules};
use crate::settings::{Alteration, GroupOverrides, GroupSettings, QueueSettings};
use crate::{CatalogError, CatalogErrorKind};

const GROUPS_MAX: usize = 10_000;

impl Catalog {
    pub fn overrides_of_group(&self, group: &str) -> GroupOverrides {
        self.group_overrides.get(group).cloned().unwrap_or_default()
    }

    pub fn queue_settings(&self, queue: &str) -> QueueSettings {
        self.overrides_of_group(queue).of_queue()
    }

    /// The queues whose settings name their topics. These exist even without a Kafka worker.
    pub fn configured_queues(&self) -> impl Iterator<Item = &str> {
        let has_topics =
            |it: &GroupOverrides| it.queue.get("queue.topics").is_some_and(|it| !it.is_empty());
        self.group_overrides.iter().filter(move |(_, it)| has_topics(it)).map(|(name, _)| &**name)
    }

    pub fn group_settings(&self, group: &str) -> GroupSettings {
        self.overrides_of_group(group).resolve()
    }

    pub(super) fn alter_group_settings(
        &self,
        group: &str,
        replace: bool,
        alterations: &[Alteration],
        Rules { alter_group, .. }: Rules,
    ) -> Result<Edits, CatalogError> {
        if !(1..=GROUP_ID_BYTES_MAX).contains(&group.len()) {
            let rule = format!("A group's name has 1 to {GROUP_ID_BYTES_MAX} bytes.");
            return Err(CatalogErrorKind::InvalidRequest.because(rule));
        }
        let old = self.overrides_of_group(group);
        let start = if replace { GroupOverrides::default() } else { old.clone() };
        let new = alter_group(start, alterations)?;
        if new == old {
            return Ok(Vec::new());
        }
        if !self.group_overrides.contains_key(group) && self.group_overrides.len() >= GROUPS_MAX {
            let rule = format!("{GROUPS_MAX} groups have settings of their own: delete some.");
            return Err(CatalogErrorKind::Limit.because(rule));
        }
        Ok(vec![Edit::ConfigureGroup(group.into(), new)])
    }
}
