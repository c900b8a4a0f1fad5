//! A consumer group's settings. Classic members choose their own times, so these do not bind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::{Alteration, Operation, QUEUE_SETTINGS, QueueSettings};
use crate::error::invalid_setting;
use crate::{CatalogError, CatalogErrorKind};

/// The times are in milliseconds.
#[derive(Debug)]
pub struct GroupSetting {
    pub name: &'static str,
    pub doc: &'static str,
    pub default: u64,
    allowed: RangeInclusive<u64>,
}

const HEARTBEAT_INTERVAL: GroupSetting = GroupSetting {
    name: "consumer.heartbeat.interval.ms",
    doc: "How often a member reports to its coordinator. From 100 to 600000.",
    default: 5_000,
    allowed: 100..=600_000,
};

const SESSION_TIMEOUT: GroupSetting = GroupSetting {
    name: "consumer.session.timeout.ms",
    doc: "How long a silent member keeps its partitions. From 6000 to 1800000.",
    default: 45_000,
    allowed: 6_000..=1_800_000,
};

/// A group's effective settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupSettings {
    pub heartbeat_interval_ms: u64,
    pub session_timeout_ms: u64,
}

/// The settings that were given for a group.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupOverrides {
    heartbeat_interval_ms: Option<u64>,
    session_timeout_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub queue: BTreeMap<String, String>,
}

/// Leaves out the values of the queue settings, because one of them is a secret.
impl std::fmt::Debug for GroupOverrides {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?} {:?}", self.resolve(), self.queue.keys())
    }
}

impl GroupOverrides {
    /// Every setting, with the value that was given for it.
    pub fn describe(&self) -> [(GroupSetting, Option<u64>); 2] {
        [
            (HEARTBEAT_INTERVAL, self.heartbeat_interval_ms),
            (SESSION_TIMEOUT, self.session_timeout_ms),
        ]
    }

    /// The alterations that produce these overrides from an empty set.
    pub fn whole(self) -> Vec<Alteration> {
        let times = self
            .describe()
            .into_iter()
            .filter_map(|(it, given)| Some((it.name.to_owned(), given?.to_string())));
        times
            .chain(self.queue)
            .map(|(name, value)| Alteration { name, operation: Operation::Set, value: Some(value) })
            .collect()
    }

    /// Stored settings were checked by rules that a later release can only loosen.
    pub fn of_queue(&self) -> QueueSettings {
        QueueSettings::read(&self.queue)
            .or_else(|_| QueueSettings::read(&BTreeMap::new()))
            .unwrap_or_default()
    }

    pub fn resolve(&self) -> GroupSettings {
        let [heartbeat_interval_ms, session_timeout_ms] =
            self.describe().map(|(setting, given)| given.unwrap_or(setting.default));
        GroupSettings { heartbeat_interval_ms, session_timeout_ms }
    }

    /// Returns these overrides after all of `alterations`, or the first error.
    pub fn altered(mut self, alterations: &[Alteration]) -> Result<Self, CatalogError> {
        let (heartbeat, session) = (HEARTBEAT_INTERVAL.name, SESSION_TIMEOUT.name);
        let mut seen = BTreeSet::new();
        for Alteration { name, operation, value } in alterations {
            if !seen.insert(name) {
                return Err(CatalogErrorKind::InvalidRequest
                    .because(format!("{name:.100} is given twice.")));
            }
            if QUEUE_SETTINGS.iter().any(|setting| setting.name == name) {
                match (operation, value.as_deref().unwrap_or_default().trim()) {
                    (Operation::Delete, _) => self.queue.remove(name),
                    (Operation::Set, value) => self.queue.insert(name.clone(), value.to_owned()),
                    _ => {
                        return Err(invalid_setting(format!("{name} can only be set or deleted.")));
                    }
                };
                continue;
            }
            let (setting, given) = match name.as_str() {
                name if name == heartbeat => (HEARTBEAT_INTERVAL, &mut self.heartbeat_interval_ms),
                name if name == session => (SESSION_TIMEOUT, &mut self.session_timeout_ms),
                _ => {
                    let known = QUEUE_SETTINGS.iter().map(|it| it.name).chain([heartbeat, session]);
                    let name = &name[..name.floor_char_boundary(100)];
                    let nearest =
                        known.min_by_key(|known| strsim::damerau_levenshtein(known, name));
                    return Err(invalid_setting(format!(
                        "Unknown group config name: {name}. Did you mean {}?",
                        nearest.unwrap_or_default()
                    )));
                }
            };
            *given = match operation {
                Operation::Delete => None,
                Operation::Set => Some(setting.read(value.as_deref().unwrap_or_default())?),
                Operation::Append | Operation::Subtract => {
                    return Err(invalid_setting(format!("{name} is not a list.")));
                }
            };
        }
        QueueSettings::read(&self.queue)?;
        let GroupSettings { heartbeat_interval_ms, session_timeout_ms } = self.resolve();
        match heartbeat_interval_ms < session_timeout_ms {
            true => Ok(self),
            false => Err(invalid_setting(format!("{heartbeat} must be less than {session}."))),
        }
    }
}

impl GroupSetting {
    fn read(&self, text: &str) -> Result<u64, CatalogError> {
        let (name, min, max) = (self.name, self.allowed.start(), self.allowed.end());
        text.trim().parse().ok().filter(|ms| self.allowed.contains(ms)).ok_or_else(|| {
            invalid_setting(format!(
                "Invalid value {text:.100} for configuration {name}: \
                 it must be a whole number from {min} to {max}."
            ))
        })
    }
}
