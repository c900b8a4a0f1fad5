//! Finding a topic setting by its name, and parsing its value.

use std::collections::BTreeSet;

use esker_access::PrincipalMapping;

use super::table::{REMOTE_STORAGE, REMOVED, Values};
use super::{ConfigType, INERT_SETTINGS, SETTINGS, Setting, TopicSettings};
use crate::CatalogError;
use crate::error::invalid_setting;

impl Setting {
    pub(super) fn all() -> impl Iterator<Item = &'static Setting> {
        SETTINGS.iter().chain(INERT_SETTINGS)
    }

    pub fn named(name: &str) -> Result<&'static Setting, CatalogError> {
        if let Some(setting) = Setting::all().find(|setting| setting.name == name) {
            return Ok(setting);
        }
        if let Some(advice) = advice(name) {
            return Err(invalid_setting(format!("{name} is not supported: {advice}.")));
        }
        let name = format!("{name:.100}");
        let names = Setting::all().map(|setting| setting.name);
        let nearest = names.min_by_key(|known| strsim::damerau_levenshtein(known, &name));
        let nearest = nearest.unwrap_or_default();
        Err(invalid_setting(format!("Unknown topic config name: {name}. Did you mean {nearest}?")))
    }

    pub fn default(&self, has_store: bool) -> &'static str {
        if self.name == REMOTE_STORAGE && !has_store { "false" } else { self.default }
    }

    /// Stores `text` in `settings`. Returns its plainest spelling, or the rule that it breaks.
    pub(super) fn read(&self, text: &str, settings: &mut TopicSettings) -> Result<String, String> {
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
            Values::PrincipalMapping => _ = text.parse::<PrincipalMapping>()?,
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

pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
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
