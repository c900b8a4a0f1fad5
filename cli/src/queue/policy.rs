//! The flags that stand for a queue's settings.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use esker_api_types::queue::Status;
use esker_client::Setting;
use esker_metadata::settings::PUSH_URL;
use humantime::parse_duration;

use crate::output::count;
use crate::topic::{ensure_distinct, key_and_value};
use esker_credentials::secret_from;

pub const TOPICS: &str = "queue.topics";
const DEAD_LETTER: &str = "errors.deadletterqueue.topic.name";
const MAX_AGE: &str = "queue.max.age.ms";
const NONE: &str = "none";

#[derive(clap::Args)]
pub struct Policy {
    /// A topic to read from; may be repeated, highest priority first. The list replaces the queue's current topics
    #[arg(long = "topic", value_name = "TOPIC", value_delimiter = ',')]
    pub topics: Vec<String>,
    /// How long a worker may hold a record without extending its lease [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    lease: Option<Duration>,
    /// How often a record is tried [default: 5]
    #[arg(long, value_name = "N")]
    tries: Option<u16>,
    /// The waits after each failed try, such as 5s,10s,1m; the last is repeated
    #[arg(long, value_name = "TIME,…", value_delimiter = ',', value_parser = parse_duration)]
    backoff: Vec<Duration>,
    /// Where a record goes after its last try, or none [default: QUEUE.dead]
    #[arg(long, value_name = "TOPIC")]
    dead_letter: Option<String>,
    /// Pause and probe when this share of the last tries has failed
    #[arg(long, value_name = "PERCENT")]
    breaker: Option<u8>,
    /// Skip records that are older than this
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_age: Option<Duration>,
    /// Serve a topic only while those before it have nothing ready
    #[arg(long)]
    strict: bool,
    /// Serve the topics in proportion, such as high=5,low=1
    #[arg(long, value_name = "TOPIC=N,…", conflicts_with = "strict")]
    weights: Option<String>,
    /// Reserve part of --max-leased for a topic, such as high=4
    #[arg(long, value_name = "TOPIC=N,…")]
    reserve: Option<String>,
    /// How many records may be on lease at once
    #[arg(long, value_name = "N")]
    max_leased: Option<u32>,
    /// How many records one worker may have on lease at once
    #[arg(long, value_name = "N")]
    max_leased_per_worker: Option<u32>,
    /// Hold back the topics' producers while this many records are unfinished
    #[arg(long, value_name = "N")]
    max_backlog: Option<u64>,
    /// POST each record to this webhook, signed with ESKER_PUSH_SECRET or --push-secret-file
    #[arg(long, value_name = "URL")]
    push: Option<String>,
    /// A file with the key that signs webhook requests
    #[arg(long, value_name = "FILE")]
    push_secret_file: Option<std::path::PathBuf>,
    /// Any setting, by its name; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    set: Vec<(String, String)>,
}

impl Policy {
    /// Kafka's defaults lose work: failed records, and those that a new partition gets at once.
    pub fn for_new(mut self, queue: &str) -> Policy {
        let is_set = |set: &[(String, String)], name| set.iter().any(|(key, _)| key == name);
        if !is_set(&self.set, DEAD_LETTER) {
            self.dead_letter.get_or_insert_with(|| format!("{queue}.dead"));
        }
        for (key, value) in
            [("share.auto.offset.reset", "earliest"), ("share.isolation.level", "read_committed")]
        {
            if !is_set(&self.set, key) {
                self.set.push((key.to_owned(), value.to_owned()));
            }
        }
        self
    }

    pub fn dead_letter(&self) -> Option<&String> {
        self.dead_letter.as_ref().filter(|name| *name != NONE)
    }

    pub fn changes(&self) -> Result<Vec<(String, Option<String>)>> {
        let ms = |time: &Duration| time.as_millis().to_string();
        let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join(","));
        let is_signed = self.push.as_ref().is_some_and(|url| !url.is_empty())
            || self.push_secret_file.is_some();
        let secret = || {
            let secret = secret_from(self.push_secret_file.as_deref(), "ESKER_PUSH_SECRET")?;
            secret.context("a webhook needs a key, in ESKER_PUSH_SECRET or --push-secret-file")
        };
        let order = if self.strict { Some("strict") } else { self.weights.as_ref().map(|_| "any") };
        let named = [
            (TOPICS, list(self.topics.clone())),
            ("share.record.lock.duration.ms", self.lease.as_ref().map(ms)),
            ("share.delivery.count.limit", self.tries.map(|it| it.to_string())),
            ("queue.backoff.ms", list(self.backoff.iter().map(ms).collect())),
            (
                DEAD_LETTER,
                self.dead_letter.as_ref().map(|_| self.dead_letter().cloned().unwrap_or_default()),
            ),
            ("queue.breaker.percent", self.breaker.map(|it| it.to_string())),
            (MAX_AGE, self.max_age.as_ref().map(ms)),
            ("queue.order", order.map(str::to_owned)),
            ("queue.weights", self.weights.clone().or(self.strict.then(String::new))),
            ("queue.reserved", self.reserve.clone()),
            ("queue.max.leased", self.max_leased.map(|it| it.to_string())),
            ("queue.worker.max.leased", self.max_leased_per_worker.map(|it| it.to_string())),
            ("queue.backlog.max", self.max_backlog.map(|it| it.to_string())),
            (PUSH_URL, self.push.clone()),
            (
                "queue.push.secret",
                is_signed.then(secret).transpose()?.map(|it| it.expose().to_owned()),
            ),
        ];
        let named = named.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
        let pairs = ensure_distinct(named.chain(self.set.clone()).collect())?;
        Ok(pairs
            .into_iter()
            .map(|(key, value)| (key, Some(value).filter(|it| !it.is_empty())))
            .collect())
    }
}

/// The work that `changes` would give up, if any.
pub fn losses(
    status: &Status,
    settings: &BTreeMap<String, Setting>,
    changes: &[(String, Option<String>)],
) -> Option<String> {
    let losses =
        changes.iter().filter(|(key, new)| settings.get(key).is_none_or(|old| old.value != *new));
    let losses =
        losses.filter_map(|(key, new)| match (key.as_str(), new.as_deref().unwrap_or_default()) {
            (TOPICS, kept) => {
                let left = status
                    .partitions
                    .iter()
                    .filter(|it| !kept.split(',').any(|name| name.trim() == it.topic));
                let left: i64 = left.map(|it| it.counts.backlog()).sum();
                (left > 0)
                    .then(|| format!("This leaves {} behind.", count(left, "unfinished record")))
            }
            (MAX_AGE, ms)
                if ms.parse().is_ok_and(|ms: i64| ms > 0 && Some(ms) < status.counts.oldest_ms) =>
            {
                Some(format!(
                    "This skips up to {}.",
                    count(status.counts.backlog(), "unfinished record")
                ))
            }
            (DEAD_LETTER, _) if status.dead > 0 => Some(format!(
                "This puts {} out of a redrive's reach.",
                count(status.dead, "dead letter")
            )),
            _ => None,
        });
    losses.reduce(|all, next| format!("{all} {next}"))
}
