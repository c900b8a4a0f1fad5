//! The settings that were given for a topic: altering, describing and resolving them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::altering::alter;
use super::inert::INTERNAL_SEGMENT_BYTES;
use super::table::LOCAL_RETENTION_MS;
use super::{Alteration, Defaults, Described, Layer, SETTINGS, Setting, Source, TopicSettings};
use crate::CatalogError;
use crate::error::invalid_setting;

/// The settings that were given for a topic, checked and in their plainest spelling.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Overrides(BTreeMap<String, String>);

impl From<BTreeMap<String, String>> for Overrides {
    fn from(given: BTreeMap<String, String>) -> Self {
        Self(given)
    }
}

impl Overrides {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Every setting with its values.
    pub fn describe<'a>(&'a self, defaults: Defaults<'a>) -> impl Iterator<Item = Described<'a>> {
        let is_shown = |setting: &&Setting| {
            setting.name != INTERNAL_SEGMENT_BYTES || self.0.contains_key(setting.name)
        };
        let compacts = self.resolve(defaults).compacts;
        Setting::all().filter(is_shown).map(move |setting| {
            let name = setting.name;
            let given = self.0.get(name).map(|value| Layer { name, value, source: Source::Topic });
            let default_name = setting.broker_name().unwrap_or(name);
            let layers = defaults.layers(default_name, setting).map(|layer| match layer.source {
                Source::BuiltIn if compacts && name == LOCAL_RETENTION_MS => {
                    Layer { value: "-1", ..layer }
                }
                _ => layer,
            });
            Described::new(name, setting, given, layers)
        })
    }

    pub fn resolve(&self, defaults: Defaults) -> TopicSettings {
        let mut settings = TopicSettings::default();
        for setting in SETTINGS {
            let value =
                self.0.get(setting.name).map_or_else(|| defaults.of(setting), String::as_str);
            // A value that only a later release understands leaves the built-in default in force.
            if setting.read(value, &mut settings).is_err() {
                let default = setting.default(defaults.has_store);
                setting.read(default, &mut settings).expect("defaults are within their bounds");
            }
        }
        // Applications start by reading a compacted topic whole, so it stays on the disk.
        if settings.compacts && !self.is_given(LOCAL_RETENTION_MS, defaults) {
            settings.local_retention_ms = None;
        }
        settings
    }

    /// Whether the topic or the cluster has a value for the setting.
    fn is_given(&self, name: &str, defaults: Defaults) -> bool {
        let of_cluster = || defaults.cluster?.get(Setting::named(name).ok()?.broker_name()?);
        self.0.contains_key(name) || of_cluster().is_some()
    }

    /// Returns these overrides after all of `alterations`, or the first error.
    pub fn altered(
        &self,
        alterations: &[Alteration],
        defaults: Defaults,
    ) -> Result<Self, CatalogError> {
        let altered = Self(alter(&self.0, alterations, Setting::named, defaults)?);
        altered.check(defaults)?;
        Ok(altered)
    }

    /// Checks the rules that span several settings.
    pub(crate) fn check(&self, defaults: Defaults) -> Result<(), CatalogError> {
        let settings = self.resolve(defaults);
        if settings.compaction_lag_ms_min > settings.compaction_lag_ms_max {
            return Err(invalid_setting(
                "min.compaction.lag.ms exceeds max.compaction.lag.ms.".into(),
            ));
        }
        Ok(())
    }
}
