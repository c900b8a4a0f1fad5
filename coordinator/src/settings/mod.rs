//! Topic settings: checking them, altering them, describing them and resolving them to types.

mod group;
mod inert;
mod queue;
mod table;

use std::collections::{BTreeMap, BTreeSet};

use esker_segment::batch::Compression;
pub use group::{GroupOverrides, GroupSetting, GroupSettings};
pub use inert::INERT_SETTINGS;
use inert::INTERNAL_SEGMENT_BYTES;
pub use queue::{
    DELAY_MS, LEASE_MS, PUSH_OWNER, PUSH_SECRET, PUSH_URL, QUEUE_SETTINGS, QueueSettings, Start,
};
use serde::{Deserialize, Serialize};
pub use table::{ConfigType, SETTINGS, Setting};
use table::{REMOTE_STORAGE, REMOVED, Values};

use crate::{Reason, Refusal};

/// Kafka's limit, which keeps a value within what every version of DescribeConfigs can carry.
const VALUE_BYTES_MAX: usize = i16::MAX as usize;

/// What a topic's settings come to. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TopicSettings {
    pub retention_ms: Option<u64>,
    pub retention_bytes: Option<u64>,
    pub local_retention_ms: Option<u64>,
    pub local_retention_bytes: Option<u64>,
    pub remote_storage: bool,
    pub segment_bytes: u64,
    pub segment_ms: u64,
    pub fragment_bytes: u64,
    pub fragment_ms: u64,
    pub write_caching: bool,
    /// With `write_caching`, how many records may be unsynced, and for how long.
    pub flush_records: u64,
    pub flush_ms: u64,
    pub max_message_bytes: usize,
    pub max_decompressed_record_bytes: usize,
    /// `None` keeps the producer's codec.
    pub compression: Option<Compression>,
    pub gzip_level: i32,
    pub zstd_level: i32,
    pub timestamp_type: TimestampType,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub min_insync_replicas: usize,
    /// What `cleanup.policy` lists. Without `deletes`, there is no retention limit.
    pub deletes: bool,
    pub compacts: bool,
    pub dirty_ppm_min: u32,
    pub compaction_lag_ms_min: i64,
    pub compaction_lag_ms_max: i64,
    pub tombstone_ms: i64,
    pub is_mirrored: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimestampType {
    #[default]
    CreateTime,
    LogAppendTime,
}

/// The settings that were given for a topic, checked and in their plainest spelling.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Overrides(BTreeMap<String, String>);

/// One step of IncrementalAlterConfigs. CreateTopics and AlterConfigs are lists of `Set`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alteration {
    pub name: String,
    pub operation: Operation,
    pub value: Option<String>,
}

/// A webhook's address may be as secret as its key.
impl std::fmt::Debug for Alteration {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let is_secret = [PUSH_SECRET, PUSH_URL].contains(&self.name.as_str());
        let value =
            self.value.as_deref().map_or("", |value| if is_secret { "[hidden]" } else { value });
        write!(formatter, "{:?} {}={value}", self.operation, self.name)
    }
}

impl Alteration {
    pub fn set(name: &str, value: Option<&str>) -> Self {
        Self { name: name.to_owned(), operation: Operation::Set, value: value.map(str::to_owned) }
    }

    pub fn delete(name: &str) -> Self {
        Self { name: name.to_owned(), operation: Operation::Delete, value: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Set,
    Delete,
    Append,
    Subtract,
}

impl TryFrom<i8> for Operation {
    type Error = Refusal;

    fn try_from(code: i8) -> Result<Self, Refusal> {
        match code {
            0 => Ok(Self::Set),
            1 => Ok(Self::Delete),
            2 => Ok(Self::Append),
            3 => Ok(Self::Subtract),
            _ => Err(Reason::InvalidRequest.because(format!("Unknown config operation {code}."))),
        }
    }
}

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

    /// These overrides after all of `alterations`, or the first reason why not.
    pub fn altered(&self, alterations: &[Alteration], has_store: bool) -> Result<Self, Refusal> {
        let mut altered = self.0.clone();
        let mut seen = BTreeSet::new();
        for Alteration { name, operation, value } in alterations {
            if !seen.insert(name) {
                return Err(Reason::InvalidRequest.because(format!("{name:.100} is given twice.")));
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
                (_, None) => return Err(invalid(format!("{name} needs a value, not null."))),
                (Operation::Set, Some(value)) => value.clone(),
                _ if setting.config_type != ConfigType::List => {
                    return Err(invalid(format!(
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
                invalid(format!("Invalid value {value:.100} for configuration {name}: {rule}."))
            })?;
            if value.len() > VALUE_BYTES_MAX {
                return Err(invalid(format!("{name} may have at most {VALUE_BYTES_MAX} bytes.")));
            }
            if name == REMOTE_STORAGE && value == "true" && !has_store {
                return Err(invalid(format!(
                    "{name}=true needs an object store, and this cluster has none: \
                     start it with --object-store."
                )));
            }
            altered.insert(name.clone(), value);
        }
        let altered = Self(altered);
        let settings = altered.resolve(has_store);
        if settings.compaction_lag_ms_min > settings.compaction_lag_ms_max {
            return Err(invalid("min.compaction.lag.ms exceeds max.compaction.lag.ms.".into()));
        }
        Ok(altered)
    }
}

impl Setting {
    fn all() -> impl Iterator<Item = &'static Setting> {
        SETTINGS.iter().chain(INERT_SETTINGS)
    }

    pub fn named(name: &str) -> Result<&'static Setting, Refusal> {
        if let Some(setting) = Setting::all().find(|setting| setting.name == name) {
            return Ok(setting);
        }
        if let Some(advice) = advice(name) {
            return Err(invalid(format!("{name} is not supported: {advice}.")));
        }
        let name = format!("{name:.100}");
        let names = Setting::all().map(|setting| setting.name);
        let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, &name));
        let nearest = nearest.unwrap_or_default();
        Err(invalid(format!("Unknown topic config name: {name}. Did you mean {nearest}?")))
    }

    pub fn default(&self, has_store: bool) -> &'static str {
        if self.name == REMOTE_STORAGE && !has_store { "false" } else { self.default }
    }

    /// Stores `text` in `settings`. Returns its plainest spelling, or the rule that it breaks.
    fn read(&self, text: &str, settings: &mut TopicSettings) -> Result<String, String> {
        let text = self.config_type.plain(text.trim())?;
        match self.values {
            Values::Number(min, max, store) => match text.parse() {
                Ok(number) if number < min => return Err(format!("it must be at least {min}")),
                Ok(number) if number <= max => store(settings, number),
                _ => return Err(format!("it must be at most {max}")),
            },
            Values::GzipLevel(store) => match text.parse() {
                Ok(level @ (-1 | 1..=9)) => store(settings, level),
                _ => return Err("it must be from 1 to 9, or -1".into()),
            },
            Values::Boolean(store) => store(settings, text == "true"),
            Values::Word(words, store) if words.contains(&&*text) => store(settings, &text),
            Values::Word(words, _) => return Err(format!("it must be {}", words.join(" or "))),
            Values::Words(words, store) if items(&text).all(|item| words.contains(&item)) => {
                store(settings, &items(&text).collect::<Vec<_>>());
            }
            Values::Words(words, _) => return Err(format!("it may list {}", words.join(" and "))),
            Values::Fraction(store) => {
                store(settings, fraction(&text).ok_or("it must be a number from 0 to 1")?);
            }
            Values::Replicas if text == "*" || items(&text).all(is_replica) => {}
            Values::Replicas => return Err("it must be * or list partition:broker pairs".into()),
        }
        Ok(text)
    }
}

impl ConfigType {
    fn plain(self, text: &str) -> Result<String, &'static str> {
        Ok(match self {
            Self::Boolean => {
                let on = text.to_ascii_lowercase().parse::<bool>();
                on.or(Err("it must be true or false"))?.to_string()
            }
            Self::Int | Self::Long => {
                text.parse::<i64>().or(Err("it must be a whole number of 64 bits"))?.to_string()
            }
            Self::String | Self::Double => text.to_owned(),
            Self::List => {
                let mut seen = BTreeSet::new();
                items(text).filter(|item| seen.insert(*item)).collect::<Vec<_>>().join(",")
            }
        })
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Java reads a type suffix too. Kafka's range check lets NaN through, and no ratio exceeds NaN.
fn fraction(text: &str) -> Option<f64> {
    if text == "NaN" {
        return Some(1.0);
    }
    let digits = text.strip_suffix(['d', 'D', 'f', 'F']).unwrap_or(text);
    digits.parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction))
}

fn is_replica(item: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|it| it.is_ascii_digit());
    item.split_once(':')
        .is_some_and(|(partition, broker)| is_number(partition) && is_number(broker))
}

fn advice(name: &str) -> Option<&'static str> {
    REMOVED.iter().find(|(names, _)| names.contains(&name)).map(|(_, advice)| *advice)
}

fn invalid(message: String) -> Refusal {
    Reason::InvalidSetting.because(message)
}
