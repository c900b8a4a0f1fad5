//! The settings that were given for a topic: altering, describing and resolving them.

use std::collections::{BTreeMap, BTreeSet};

use esker_types::NodeOption;
use serde::{Deserialize, Serialize};

use super::inert::INTERNAL_SEGMENT_BYTES;
use super::parse::items;
use super::table::REMOTE_STORAGE;
use super::{Alteration, ConfigType, Operation, SETTINGS, Setting, TopicSettings};
use crate::error::invalid_setting;
use crate::{CatalogError, CatalogErrorKind};

/// Kafka's limit, which keeps a value within what every version of DescribeConfigs can carry.
const VALUE_BYTES_MAX: usize = i16::MAX as usize;

/// The settings that were given for a topic, checked and in their plainest spelling.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Overrides(BTreeMap<String, String>);

/// One row of DescribeConfigs.
#[derive(Clone, Copy, Debug)]
pub struct Described<'a> {
    pub setting: &'static Setting,
    pub value: &'a str,
    pub default: &'static str,
    pub overridden: bool,
}

impl Described<'_> {
    pub const SOURCE_TOPIC: i8 = 1;
    pub const SOURCE_DEFAULT: i8 = 5;

    /// Kafka's `config_source`.
    pub fn source(&self) -> i8 {
        if self.overridden { Self::SOURCE_TOPIC } else { Self::SOURCE_DEFAULT }
    }
}

impl From<BTreeMap<String, String>> for Overrides {
    fn from(given: BTreeMap<String, String>) -> Self {
        Self(given)
    }
}

impl Overrides {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Every setting with the value in force.
    pub fn describe(&self, has_store: bool) -> impl Iterator<Item = Described<'_>> {
        let is_shown = |setting: &&Setting| {
            setting.name != INTERNAL_SEGMENT_BYTES || self.0.contains_key(setting.name)
        };
        Setting::all().filter(is_shown).map(move |setting| {
            let given = self.0.get(setting.name).map(String::as_str);
            let default = setting.default(has_store);
            Described {
                setting,
                value: given.unwrap_or(default),
                default,
                overridden: given.is_some(),
            }
        })
    }

    pub fn resolve(&self, has_store: bool) -> TopicSettings {
        let mut settings = TopicSettings::default();
        for setting in SETTINGS {
            let default = setting.default(has_store);
            let value = self.0.get(setting.name).map_or(default, String::as_str);
            // A value that only a later release understands leaves the default in force.
            if setting.read(value, &mut settings).is_err() {
                setting.read(default, &mut settings).expect("defaults are within their bounds");
            }
        }
        settings
    }

    /// Returns these overrides after all of `alterations`, or the first error.
    pub fn altered(
        &self,
        alterations: &[Alteration],
        has_store: bool,
    ) -> Result<Self, CatalogError> {
        let mut altered = self.0.clone();
        let mut seen = BTreeSet::new();
        for Alteration { name, operation, value } in alterations {
            if !seen.insert(name) {
                return Err(CatalogErrorKind::InvalidRequest
                    .because(format!("{name:.100} is given twice.")));
            }
            // Kafka accepts this for any name. MirrorMaker relies on that: it deletes every setting
            // that has its default at the source, whichever version the source runs.
            if *operation == Operation::Delete {
                altered.remove(name);
                continue;
            }
            let setting = Setting::named(name)?;
            let current = altered.get(name).map_or(setting.default(has_store), String::as_str);
            let value = match (operation, value) {
                (Operation::Delete, _) => continue,
                (_, None) => {
                    return Err(invalid_setting(format!("{name} needs a value, not null.")));
                }
                (Operation::Set, Some(value)) => value.clone(),
                _ if setting.config_type != ConfigType::List => {
                    return Err(invalid_setting(format!(
                        "Can't append to or subtract from {name}, because it is not a list."
                    )));
                }
                (Operation::Append, Some(value)) => format!("{current},{value}"),
                (Operation::Subtract, Some(value)) => {
                    let kept = items(current).filter(|item| items(value).all(|it| it != *item));
                    kept.collect::<Vec<_>>().join(",")
                }
            };
            let value = setting.read(&value, &mut TopicSettings::default()).map_err(|rule| {
                invalid_setting(format!(
                    "Invalid value {value:.100} for configuration {name}: {rule}."
                ))
            })?;
            if value.len() > VALUE_BYTES_MAX {
                return Err(invalid_setting(format!(
                    "{name} may have at most {VALUE_BYTES_MAX} bytes."
                )));
            }
            if name == REMOTE_STORAGE && value == "true" && !has_store {
                return Err(invalid_setting(format!(
                    "{name}=true needs an object store, and this cluster has none: \
                     start it with {}.",
                    NodeOption::ObjectStore
                )));
            }
            altered.insert(name.clone(), value);
        }
        let altered = Self(altered);
        let settings = altered.resolve(has_store);
        if settings.compaction_lag_ms_min > settings.compaction_lag_ms_max {
            return Err(invalid_setting(
                "min.compaction.lag.ms exceeds max.compaction.lag.ms.".into(),
            ));
        }
        Ok(altered)
    }
}
