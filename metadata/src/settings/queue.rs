//! A queue's settings. They are those of its share group, by Kafka's names where it has one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use jiff::{Span, SpanRelativeTo};

use super::ConfigType;
use crate::error::invalid_setting;
use crate::{CatalogError, topic_name};

const VALUE_BYTES_MAX: usize = 4096;
const DAY_MS: i64 = 86_400_000;
pub const LEASE_MS: RangeInclusive<i64> = 100..=DAY_MS;
pub const DELAY_MS: RangeInclusive<i64> = 0..=30 * DAY_MS;
pub const PUSH_URL: &str = "queue.push.url";
pub const PUSH_SECRET: &str = "queue.push.secret";
pub const PUSH_OWNER: &str = "queue.push.owner";

/// A queue's effective settings.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct QueueSettings {
    pub start: Start,
    pub only_committed: bool,
    pub lease_ms: i64,
    pub tries_max: u16,
    pub heartbeat_interval_ms: i64,
    pub session_timeout_ms: i64,
    pub dead_letter_topic: Option<String>,
    /// The topics that HTTP and push workers read. A Kafka worker names its own topics.
    pub topics: Vec<String>,
    pub is_strict: bool,
    pub weights: BTreeMap<String, i64>,
    pub reserved: BTreeMap<String, i64>,
    pub backoff_ms: Vec<i64>,
    pub age_ms_max: Option<i64>,
    pub leased_max: i64,
    pub partition_leased_max: i64,
    pub worker_leased_max: i64,
    pub backlog_max: Option<i64>,
    pub refuses_producers: bool,
    pub breaker_percent: Option<i64>,
    pub breaker_window: i64,
    pub probe_ms: i64,
    pub push_url: Option<String>,
    pub push_secret: String,
    pub push_owner: String,
    pub push_concurrency: i64,
    pub push_timeout_ms: i64,
}

/// Where a queue begins in a topic that it has not read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    Earliest,
    #[default]
    Latest,
    AgoMs(i64),
}

pub struct QueueSetting {
    pub name: &'static str,
    pub default: &'static str,
    pub config_type: ConfigType,
    pub doc: &'static str,
    /// An error says what the value must be.
    read: fn(&mut QueueSettings, &str) -> Result<(), String>,
}

macro_rules! settings {
    ($($name:expr, $default:literal, $kind:ident, $doc:literal, $field:ident = $read:expr;)*) => {
        pub static QUEUE_SETTINGS: &[QueueSetting] = &[$(QueueSetting {
            name: $name,
            default: $default,
            config_type: ConfigType::$kind,
            doc: $doc,
            read: |settings, text| {
                let read: fn(&str) -> Result<_, String> = $read;
                read(text).map(|value| settings.$field = value)
            },
        }),*];
    };
}

settings! {
    "queue.topics", "", List, "The topics that it draws from, the most urgent first.",
        topics = |it| list(it, topic);
    "share.auto.offset.reset", "latest", String,
        "Where it begins in a new topic: earliest, latest, or by_duration: and an ISO 8601 time.",
        start = start;
    "share.isolation.level", "read_uncommitted", String,
        "With read_committed, it delivers only what transactions have committed.",
        only_committed = |it| either(it, "read_committed", "read_uncommitted");
    "share.record.lock.duration.ms", "30000", Int, "How long a lease lasts.",
        lease_ms = |it| number(it, LEASE_MS);
    "share.delivery.count.limit", "5", Int, "How often a record is tried.",
        tries_max = |it| number(it, 1..=10_000).map(|tries| tries as u16);
    "queue.backoff.ms", "", List, "The waits after each failed try. The last is repeated.",
        backoff_ms = |it| list(it, |it| number(it, DELAY_MS));
    "errors.deadletterqueue.topic.name", "", String,
        "Where a record goes after its last try. Without one it is dropped.",
        dead_letter_topic = |it| (!it.is_empty()).then(|| topic(it)).transpose();
    "queue.max.age.ms", "0", Long, "Older records are skipped. 0 is off.",
        age_ms_max = |it| limit(it, i64::MAX);
    "queue.order", "any", String,
        "With strict, a topic is served only while those before it have nothing ready.",
        is_strict = |it| either(it, "strict", "any");
    "queue.weights", "", List, "The topics' shares, as in high=5,low=1. The default is 1.",
        weights = by_topic;
    "queue.reserved", "", List, "Leases that are kept for a topic, as in high=4.",
        reserved = by_topic;
    "queue.max.leased", "100000", Int, "The records on lease at once.",
        leased_max = |it| number(it, 1..=100_000);
    "queue.worker.max.leased", "100000", Int, "The same, for one worker.",
        worker_leased_max = |it| number(it, 1..=100_000);
    "share.partition.max.record.locks", "2000", Int, "The same, in one partition.",
        partition_leased_max = |it| number(it, 1..=100_000);
    "queue.backlog.max", "0", Long,
        "With this many unfinished records, its topics' producers are held back. 0 is off.",
        backlog_max = |it| limit(it, i64::MAX);
    "queue.backlog.action", "refuse", String, "How: refuse, or slow.",
        refuses_producers = |it| either(it, "refuse", "slow");
    "queue.breaker.percent", "0", Int,
        "When this share of the last tries has failed, it pauses and probes. 0 is off.",
        breaker_percent = |it| limit(it, 100);
    "queue.breaker.window", "20", Int, "How many tries that is judged by.",
        breaker_window = |it| number(it, 1..=1000);
    "queue.breaker.probe.ms", "5000", Int, "The time between two probes.",
        probe_ms = |it| number(it, LEASE_MS);
    PUSH_URL, "", String, "A webhook to POST each record to.",
        push_url = url;
    PUSH_SECRET, "", String, "The key that signs them. It is never shown.",
        push_secret = |it| Ok(it.to_owned());
    PUSH_OWNER, "", String, "Under ACLs, Esker notes here who set the webhook, and pushes only what they may read.",
        push_owner = |it| Ok(it.to_owned());
    "queue.push.concurrency", "8", Int, "The requests to it at once.",
        push_concurrency = |it| number(it, 1..=256);
    "queue.push.timeout.ms", "10000", Int, "How long one may take.",
        push_timeout_ms = |it| number(it, 100..=600_000);
    "share.heartbeat.interval.ms", "5000", Int, "How often a Kafka worker reports.",
        heartbeat_interval_ms = |it| number(it, 100..=600_000);
    "share.session.timeout.ms", "45000", Int, "How long a silent one keeps its leases.",
        session_timeout_ms = |it| number(it, 1000..=1_800_000);
}

fn number(text: &str, allowed: RangeInclusive<i64>) -> Result<i64, String> {
    let rule = || format!("a whole number from {} to {}", allowed.start(), allowed.end());
    text.parse().ok().filter(|number| allowed.contains(number)).ok_or_else(rule)
}

fn limit(text: &str, max: i64) -> Result<Option<i64>, String> {
    number(text, 0..=max).map(|limit| (limit > 0).then_some(limit))
}

fn either(text: &str, yes: &str, no: &str) -> Result<bool, String> {
    [yes, no].contains(&text).then_some(text == yes).ok_or_else(|| format!("{yes} or {no}"))
}

fn topic(name: &str) -> Result<String, String> {
    topic_name::check(name).map(|()| name.to_owned()).map_err(|_| "made of topics' names".into())
}

fn list<T>(text: &str, read: fn(&str) -> Result<T, String>) -> Result<Vec<T>, String> {
    text.split_terminator(',').map(|item| read(item.trim())).collect()
}

fn by_topic(text: &str) -> Result<BTreeMap<String, i64>, String> {
    let pair = |item: &str| {
        let (name, count) = item.split_once('=').ok_or("a list such as high=5,low=1")?;
        Ok((topic(name.trim())?, number(count.trim(), 1..=100_000)?))
    };
    list(text, pair).map(BTreeMap::from_iter)
}

fn start(text: &str) -> Result<Start, String> {
    let ago = || {
        let span: Span = text.strip_prefix("by_duration:")?.parse().ok()?;
        let time = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        i64::try_from(time.as_millis()).ok().filter(|ms| *ms >= 0).map(Start::AgoMs)
    };
    match text {
        "earliest" => Ok(Start::Earliest),
        "latest" => Ok(Start::Latest),
        _ => ago().ok_or_else(|| "earliest, latest, or as in by_duration:PT2H".into()),
    }
}

fn url(text: &str) -> Result<Option<String>, String> {
    let rest = text.strip_prefix("https://").or_else(|| text.strip_prefix("http://"));
    let authority = rest.and_then(|rest| rest.split('/').next());
    match authority.is_some_and(|it| !it.is_empty() && !it.contains('@')) || text.is_empty() {
        true => Ok((!text.is_empty()).then(|| text.to_owned())),
        false => Err("an http or https URL, without a password".into()),
    }
}

impl QueueSettings {
    /// No error message quotes a value, because the value may be the secret.
    pub(super) fn read(given: &BTreeMap<String, String>) -> Result<QueueSettings, CatalogError> {
        let mut settings = QueueSettings::default();
        for QueueSetting { name, default, read, .. } in QUEUE_SETTINGS {
            let value = given.get(*name).map_or(*default, String::as_str);
            match value.len() {
                0..=VALUE_BYTES_MAX => read(&mut settings, value),
                _ => Err(format!("at most {VALUE_BYTES_MAX} bytes")),
            }
            .map_err(|rule| {
                invalid_setting(format!("Invalid value for {name}: it must be {rule}."))
            })?;
        }
        let broken = settings.rules().into_iter().find(|(holds, _)| !holds);
        broken.map_or(Ok(settings), |(_, rule)| Err(invalid_setting(rule.to_owned())))
    }

    pub fn is_over_budget(&self, backlog: i64) -> bool {
        self.backlog_max.is_some_and(|limit| backlog >= limit)
    }

    /// Whether one topic may have to wait for another.
    pub fn has_priorities(&self) -> bool {
        self.is_strict || !self.weights.is_empty() || !self.reserved.is_empty()
    }

    fn rules(&self) -> [(bool, &'static str); 8] {
        let topics: BTreeSet<_> = self.topics.iter().collect();
        let needs_topics = self.is_strict || self.backlog_max.is_some() || self.push_url.is_some();
        [
            (topics.len() == self.topics.len(), "queue.topics names a topic twice."),
            (
                self.weights.keys().chain(self.reserved.keys()).all(|name| topics.contains(name)),
                "queue.weights and queue.reserved may name only what queue.topics does.",
            ),
            (
                !needs_topics || !topics.is_empty(),
                "An order, a backlog limit or a webhook needs queue.topics.",
            ),
            (
                !self.is_strict || self.weights.is_empty(),
                "Choose a strict order or weights, not both.",
            ),
            (
                self.reserved.values().sum::<i64>() < self.leased_max,
                "queue.reserved must add up to less than queue.max.leased.",
            ),
            (
                self.dead_letter_topic.iter().all(|name| !topics.contains(name)),
                "A queue can't draw from its own dead letters.",
            ),
            (
                self.push_url.is_none() || self.push_secret.len() >= 16,
                "A webhook needs a queue.push.secret of at least 16 bytes.",
            ),
            (
                self.heartbeat_interval_ms < self.session_timeout_ms,
                "share.heartbeat.interval.ms must be less than share.session.timeout.ms.",
            ),
        ]
    }
}
