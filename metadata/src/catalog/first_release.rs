//! Replaying the entries of the first release, b122445. The rules in this file never change.
//!
//! That release logged each command, even one that it went on to refuse, and every replica decided
//! it. A replay must decide it the same way. This file holds that release's rules for settings.
//! Its other rules, for names, limits and placement, are still the current ones, and
//! `tests/golden/first-release.msgpack` pins them. Copy such a rule here before you change it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Catalog, Command, Limits, Rules};
use crate::settings::{Alteration, GroupOverrides, Operation, Overrides};
use crate::{CatalogError, CatalogErrorKind};

enum Values {
    /// From the first number to the second, inclusive.
    Number(i64, i64),
    /// One of these, in any case.
    Boolean(&'static [&'static str]),
    Word(&'static [&'static str]),
    /// A list of any of these.
    Words(&'static [&'static str]),
    /// From 0 to 1.
    Fraction,
}

const INT_MAX: i64 = i32::MAX as i64;

const TOPIC_SETTINGS: &[(&str, Values)] = &[
    ("retention.ms", Values::Number(-1, i64::MAX)),
    ("retention.bytes", Values::Number(i64::MIN, i64::MAX)),
    ("local.retention.ms", Values::Number(-2, i64::MAX)),
    ("local.retention.bytes", Values::Number(-2, i64::MAX)),
    ("remote.storage.enable", Values::Boolean(&["true", "false"])),
    ("segment.bytes", Values::Number(1 << 20, INT_MAX)),
    ("segment.ms", Values::Number(1, i64::MAX)),
    ("fragment.bytes", Values::Number(64 << 10, 1 << 30)),
    ("fragment.ms", Values::Number(100, i64::MAX)),
    ("write.caching", Values::Boolean(&["true", "false"])),
    ("max.message.bytes", Values::Number(0, INT_MAX)),
    ("message.timestamp.type", Values::Word(&["CreateTime", "LogAppendTime"])),
    ("message.timestamp.before.max.ms", Values::Number(0, i64::MAX)),
    ("message.timestamp.after.max.ms", Values::Number(0, i64::MAX)),
    ("min.insync.replicas", Values::Number(1, INT_MAX)),
    ("cleanup.policy", Values::Words(&["compact", "delete"])),
    ("min.cleanable.dirty.ratio", Values::Fraction),
    ("min.compaction.lag.ms", Values::Number(0, i64::MAX)),
    ("max.compaction.lag.ms", Values::Number(1, i64::MAX)),
    ("delete.retention.ms", Values::Number(0, i64::MAX)),
    ("mirror.enable", Values::Boolean(&["true", "false"])),
    ("compression.type", Values::Word(&["producer"])),
    ("unclean.leader.election.enable", Values::Boolean(&["false"])),
    ("preallocate", Values::Boolean(&["false"])),
    ("segment.jitter.ms", Values::Number(0, 0)),
    ("remote.log.copy.disable", Values::Boolean(&["false"])),
    ("remote.log.delete.on.disable", Values::Boolean(&["false"])),
];

/// These could not be set, but deleting one was no error.
const DELETABLE_TOPIC_SETTINGS: &[&str] = &[
    "flush.messages",
    "flush.ms",
    "compression.gzip.level",
    "compression.lz4.level",
    "compression.zstd.level",
    "index.interval.bytes",
    "segment.index.bytes",
    "file.delete.delay.ms",
    "follower.replication.throttled.replicas",
    "leader.replication.throttled.replicas",
    "message.downconversion.enable",
    "message.format.version",
    "message.timestamp.difference.max.ms",
];

const GROUP_SETTINGS: &[&str] = &[
    "consumer.heartbeat.interval.ms",
    "consumer.session.timeout.ms",
    "errors.deadletterqueue.topic.name",
    "queue.backlog.action",
    "queue.backlog.max",
    "queue.backoff.ms",
    "queue.breaker.percent",
    "queue.breaker.probe.ms",
    "queue.breaker.window",
    "queue.max.age.ms",
    "queue.max.leased",
    "queue.order",
    "queue.push.concurrency",
    "queue.push.owner",
    "queue.push.secret",
    "queue.push.timeout.ms",
    "queue.push.url",
    "queue.reserved",
    "queue.topics",
    "queue.weights",
    "queue.worker.max.leased",
    "share.auto.offset.reset",
    "share.delivery.count.limit",
    "share.heartbeat.interval.ms",
    "share.isolation.level",
    "share.partition.max.record.locks",
    "share.record.lock.duration.ms",
    "share.session.timeout.ms",
];

impl Catalog {
    pub(super) fn replay_first_release(&mut self, command: &Command) {
        let rules = Rules {
            limits: Limits { topics_max: 100_000, partitions_max: 100_000 },
            alter_topic: |old, alterations, defaults| {
                alter_topic(old, alterations, defaults.has_store).ok_or_else(error)
            },
            alter_group,
        };
        if let Ok((_, edits)) = self.decide(command, rules) {
            self.apply_edits(edits);
        }
    }
}

/// Whether the first release accepted this value for a topic setting.
pub(super) fn accepts(name: &str, value: &str) -> bool {
    values_of(name).is_some_and(|values| values.read(value).is_some())
}

/// Nobody waits for the answer to a replayed command, so its reason does not matter.
fn error() -> CatalogError {
    CatalogErrorKind::InvalidSetting.because("The first release refused these settings.")
}

fn values_of(name: &str) -> Option<&'static Values> {
    TOPIC_SETTINGS.iter().find(|(known, _)| *known == name).map(|(_, values)| values)
}

fn alter_topic(old: &Overrides, alterations: &[Alteration], has_store: bool) -> Option<Overrides> {
    let given = old.iter().map(|(name, value)| (name.to_owned(), value.to_owned()));
    let (mut given, mut seen) = (BTreeMap::from_iter(given), BTreeSet::new());
    for Alteration { name, operation, value } in alterations {
        if !seen.insert(name) {
            return None;
        }
        if *operation == Operation::Delete {
            let is_known = values_of(name).is_some() || DELETABLE_TOPIC_SETTINGS.contains(&&**name);
            if given.remove(name).is_none() && !is_known {
                return None;
            }
            continue;
        }
        let (values, value) = (values_of(name)?, value.as_deref()?);
        // The only list is `cleanup.policy`, and this is its default.
        let list = given.get(name).map_or("delete", String::as_str);
        let value = match (operation, values) {
            (Operation::Set, _) => value.to_owned(),
            (Operation::Append, Values::Words(_)) => format!("{list},{value}"),
            (Operation::Subtract, Values::Words(_)) => {
                let kept = items(list).filter(|item| items(value).all(|it| it != *item));
                Vec::from_iter(kept).join(",")
            }
            _ => return None,
        };
        let value = values.read(&value)?;
        if name == "remote.storage.enable" && value == "true" && !has_store {
            return None;
        }
        given.insert(name.clone(), value);
    }
    let number = |name: &str| given.get(name).and_then(|value| value.parse::<i64>().ok());
    let lag_ms_min = number("min.compaction.lag.ms").unwrap_or(0);
    if lag_ms_min > number("max.compaction.lag.ms").unwrap_or(i64::MAX) {
        return None;
    }
    Some(given.into())
}

fn alter_group(
    old: GroupOverrides,
    alterations: &[Alteration],
) -> Result<GroupOverrides, CatalogError> {
    match alterations.iter().all(|it| GROUP_SETTINGS.contains(&it.name.as_str())) {
        true => old.altered(alterations),
        false => Err(error()),
    }
}

impl Values {
    /// The spelling that was stored for `text`, if it was accepted.
    fn read(&self, text: &str) -> Option<String> {
        let text = text.trim();
        match *self {
            Values::Number(min, max) => {
                let number = text.parse::<i64>().ok()?;
                (min..=max).contains(&number).then(|| number.to_string())
            }
            Values::Boolean(words) => {
                Some(text.to_ascii_lowercase()).filter(|word| words.contains(&word.as_str()))
            }
            Values::Word(words) => words.contains(&text).then(|| text.to_owned()),
            Values::Words(words) => {
                let mut seen = BTreeSet::new();
                let listed = Vec::from_iter(items(text).filter(|item| seen.insert(*item)));
                listed.iter().all(|item| words.contains(item)).then(|| listed.join(","))
            }
            Values::Fraction => {
                (0.0..=1.0).contains(&text.parse::<f64>().ok()?).then(|| text.to_owned())
            }
        }
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}
