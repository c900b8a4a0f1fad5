//! `esker topic`

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use esker_api_types::operator::UndoPeriod;
use esker_client::{Client, Error, NewTopic, Offsets, Setting, Topic};
use serde_json::{Value, json};

use crate::bootstrap::Bootstrap;
use crate::output::{Consent, Format, count, remark, table};
use crate::position::{Position, distance};
use crate::undo::{self, NO_UNDO, Target, describe_undo, topic_to_read, undo_period};

/// The topic settings whose change can delete records.
pub const DELETING_SETTINGS: [&str; 3] = ["retention.ms", "retention.bytes", "cleanup.policy"];

/// The topic settings that decide whether a deletion can be undone.
const UNDO_SETTINGS: [&str; 3] = ["undo.ms", "remote.storage.enable", "remote.log.copy.disable"];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Make a topic
    Create {
        topic: String,
        #[command(flatten)]
        shape: Shape,
    },
    /// List the topics
    List {
        /// List the deleted topics that can be recovered
        #[arg(long)]
        deleted: bool,
    },
    /// Show a topic's partitions and its own settings
    Describe {
        topic: String,
        /// Show the default settings too
        #[arg(long)]
        all: bool,
    },
    /// Change a topic's settings, or add partitions
    Alter {
        topic: String,
        /// The new number of partitions, which can only rise
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
        partitions: Option<i32>,
        #[command(flatten)]
        settings: Settings,
        /// Put a setting back to its default
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a topic. A tiered one can be recovered for its undo.ms
    Delete {
        topic: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a topic's oldest records
    Truncate {
        topic: String,
        /// The first record to keep
        #[arg(long, value_name = "POS", default_value = "latest")]
        until: Position,
        /// Only in this partition; may be repeated
        #[arg(long, value_name = "N")]
        partition: Vec<i32>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Bring back a deleted topic, the records that a topic has lost to retention, truncation or
    /// compaction, or its partitions that have lost the majority of their replicas
    Recover {
        #[command(flatten)]
        target: Target,
        /// Give the deleted topic this name
        #[arg(long = "as", value_name = "NAME")]
        new_name: Option<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Erase now what could be recovered, from the object store and the disks
    Purge {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        consent: Consent,
    },
}

/// What a new topic is to be like.
#[derive(clap::Args)]
pub struct Shape {
    /// How many partitions to make
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// How many nodes keep each partition
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replicas: Option<i16>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Args)]
struct Settings {
    /// How long records are kept, such as 30d, or forever
    #[arg(long, value_name = "TIME", value_parser = retention_ms)]
    retention: Option<i64>,
    /// How long uploaded records also stay on disk, such as 1h
    #[arg(long, value_name = "TIME", value_parser = retention_ms)]
    local_retention: Option<i64>,
    /// A topic setting, by its Kafka name; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    set: Vec<(String, String)>,
}

impl Shape {
    pub fn new_topic(&self) -> Result<NewTopic> {
        let settings = self.settings.pairs()?;
        Ok(NewTopic { partitions: self.partitions, replicas: self.replicas, settings })
    }
}

impl Settings {
    fn pairs(&self) -> Result<Vec<(String, String)>> {
        let mut pairs = self.set.clone();
        let times =
            [("retention.ms", self.retention), ("local.retention.ms", self.local_retention)];
        pairs.extend(
            times.iter().filter_map(|(key, ms)| Some((key.to_string(), (*ms)?.to_string()))),
        );
        ensure_distinct(pairs)
    }
}

pub fn ensure_distinct(mut pairs: Vec<(String, String)>) -> Result<Vec<(String, String)>> {
    pairs.sort();
    for pair in pairs.windows(2) {
        ensure!(pair[0].0 != pair[1].0, "{} is set twice; give it once", pair[0].0);
    }
    Ok(pairs)
}

/// For scripts, and for people if there are any.
pub fn shown_settings(settings: BTreeMap<String, Setting>, all: bool) -> (Value, Option<String>) {
    let settings = settings.into_iter().filter(|(_, setting)| all || setting.overridden);
    let settings: BTreeMap<_, _> = settings.map(|(key, setting)| (key, setting.value)).collect();
    let rows: Vec<_> =
        settings.iter().map(|(key, value)| json!({"setting": key, "value": value})).collect();
    (json!(settings), (!rows.is_empty()).then(|| table(&["setting", "value"], &rows)))
}

fn retention_ms(text: &str) -> Result<i64> {
    match text {
        "forever" => Ok(-1),
        _ => Ok(humantime::parse_duration(text)?.as_millis().try_into()?),
    }
}

pub fn key_and_value(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').context("write it as KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

/// The partitions that `--partition` named, or all of them.
pub fn chosen_partitions(topic: &Topic, named: &[i32]) -> Result<Vec<i32>> {
    named.iter().try_for_each(|&index| topic.partition(index).map(drop))?;
    Ok(topic
        .indexes()
        .into_iter()
        .filter(|index| named.is_empty() || named.contains(index))
        .collect())
}

pub async fn run(Args { command, bootstrap, format }: Args) -> Result<()> {
    let client = &bootstrap.connect().await?;
    match command {
        Command::Create { topic, shape } => {
            let made = client.create_topic(&topic, &shape.new_topic()?).await?;
            let partitions = count(made.partitions.len(), "partition");
            format.print(&summary(&made), format_args!("Created {topic}, with {partitions}."))
        }
        Command::List { deleted: true } => {
            let topics = client.deleted_topics().await?;
            format.print(&topics, undo::deleted_table(&topics))
        }
        Command::List { deleted: false } => {
            let topics = client.metadata(None).await?.topics;
            let rows: Vec<_> = topics.iter().filter(|topic| !topic.internal).map(summary).collect();
            format.print(&rows, table(&["topic", "partitions", "replicas"], &rows))
        }
        Command::Describe { topic, all } => describe(client, &topic, all, format).await,
        Command::Alter { topic, partitions, settings, unset, consent } => {
            let set = settings.pairs()?.into_iter().map(|(key, value)| (key, Some(value)));
            let changes: Vec<_> = set.chain(unset.into_iter().map(|key| (key, None))).collect();
            if consent.will_ask()
                && let Some(loss) = loss(client, &topic, &changes).await?
            {
                consent.ask(loss)?;
            }
            let altered = alter(client, &topic, partitions, &changes).await?;
            format.print(&summary(&altered), format_args!("Altered {topic}."))
        }
        Command::Delete { topic, consent } => {
            let partitions = count(client.topic(&topic).await?.partitions.len(), "partition");
            if consent.will_ask() {
                // A deleted topic keeps its replicas, and so the records that were not uploaded.
                let period =
                    UndoPeriod { uploads_off: false, ..undo_period(client, &topic).await? };
                let loss = format!("This deletes {topic}, and every record in its {partitions}.");
                consent.ask(format_args!("{loss} {}", describe_undo(period)))?;
            }
            let how_to_undo = undo::delete(client, &topic).await?;
            format.print(&json!({"topic": topic}), format_args!("Deleted {topic}."))?;
            if let Some(sentence) = how_to_undo {
                remark(sentence);
            }
            Ok(())
        }
        Command::Truncate { topic, until, partition, consent } => {
            let partitions = chosen_partitions(&client.topic(&topic).await?, &partition)?;
            let starts = Position::Earliest.resolve(client, &topic, &partitions).await?;
            let cuts = until.resolve(client, &topic, &partitions).await?;
            let doomed = count(distance(&starts, &cuts), "record");
            if consent.will_ask() {
                let undo = describe_undo(undo_period(client, &topic).await?);
                consent.ask(format_args!("This deletes the oldest {doomed} of {topic}. {undo}"))?;
            }
            let mut kept = Offsets::new();
            for (partition, cut) in cuts {
                kept.insert(partition, client.truncate(&topic, partition, cut).await?);
            }
            let deleted = distance(&starts, &kept);
            let report = json!({"topic": topic, "records_deleted": deleted, "starts": kept});
            format
                .print(&report, format_args!("Deleted {} from {topic}.", count(deleted, "record")))
        }
        Command::Recover { target, new_name, consent } => {
            undo::recover(client, &target, new_name.as_deref(), &consent, format).await
        }
        Command::Purge { target, consent } => undo::purge(client, &target, &consent, format).await,
    }
}

fn summary(topic: &Topic) -> Value {
    let replicas = topic.partitions.iter().map(|partition| partition.replicas.len()).min();
    json!({"topic": topic.name, "partitions": topic.partitions.len(), "replicas": replicas})
}

/// What a change of retention would cost, if anything.
pub async fn loss(
    client: &Client,
    topic: &str,
    changes: &[(String, Option<String>)],
) -> Result<Option<String>> {
    let changes_any = |names: &[&str]| changes.iter().any(|(key, _)| names.contains(&key.as_str()));
    if !changes_any(&DELETING_SETTINGS) {
        return shorter_undo(client, topic, changes).await;
    }
    // A topic that does not exist is reported as it would be without the question.
    client.topic(topic).await?;
    let unknown = format!("This may delete old records of {topic}.");
    let preview = match client.preview_retention(topic, changes).await {
        // Apache Kafka has no preview, and an outage must not keep an operator from freeing a disk.
        Err(Error::Unsupported { .. } | Error::Refused { retry: true, .. }) => {
            let undo = match changes_any(&UNDO_SETTINGS) {
                true => "It may not be possible to undo this.".to_owned(),
                false => describe_undo(undo_period(client, topic).await?),
            };
            return Ok(Some(format!("{unknown} {undo}")));
        }
        preview => preview?,
    };
    let records: i64 = preview.partitions.iter().map(|cut| cut.records).sum();
    let mut sentences = Vec::new();
    if records > 0 {
        sentences.push(format!("This deletes the oldest {} of {topic}.", count(records, "record")));
    }
    if !preview.unread_by.is_empty() {
        let names = Vec::from_iter(preview.unread_by.iter().map(|name| format!("{name:?}")));
        sentences.push(format!("Some are not yet read by {}.", names.join(", ")));
    }
    // What compaction would remove is not previewed.
    if changes_any(&["cleanup.policy"]) {
        sentences.push(if records > 0 { "It may delete more.".to_owned() } else { unknown });
    }
    let undo =
        describe_undo(UndoPeriod { undo_ms: preview.undo_ms, uploads_off: preview.uploads_off });
    Ok((!sentences.is_empty()).then(|| format!("{} {undo}", sentences.join(" "))))
}

/// What it would cost to lower `undo.ms`, if `changes` do.
async fn shorter_undo(
    client: &Client,
    topic: &str,
    changes: &[(String, Option<String>)],
) -> Result<Option<String>> {
    if !changes.iter().any(|(key, _)| key == "undo.ms") {
        return Ok(None);
    }
    let is_shorter = match client.preview_retention(topic, changes).await {
        Ok(preview) => preview.undo_ms < client.undo_period(topic).await?.undo_ms,
        // The change itself reports a bad topic or value.
        Err(error) => matches!(error, Error::Refused { retry: true, .. }),
    };
    let sentence = format!(
        "This may erase records that were removed from {topic} and can still be recovered."
    );
    Ok(is_shorter.then(|| format!("{sentence} {NO_UNDO}")))
}

async fn alter(
    client: &Client,
    name: &str,
    partitions: Option<i32>,
    changes: &[(String, Option<String>)],
) -> Result<Topic> {
    ensure!(
        partitions.is_some() || !changes.is_empty(),
        "nothing to change; give --partitions, --retention, --local-retention, --set or --unset"
    );
    let topic = client.topic(name).await?;
    let present = topic.partitions.len() as i32;
    let wanted = partitions.unwrap_or(present);
    ensure!(wanted >= present, "{name} has {present} partitions, and their number can only rise");
    // A broker accepts the deletion of any name, so a typing mistake has to be caught here.
    for (key, _) in changes.iter().filter(|(_, value)| value.is_none()) {
        if let Err(refusal) = esker_metadata::settings::Setting::named(key) {
            ensure!(client.settings(name).await?.contains_key(key), "{refusal}");
        }
    }
    // Settings go first: they are likelier to be refused, and growth cannot be undone.
    if !changes.is_empty() {
        client.alter_settings(name, changes).await?;
    }
    Ok(if wanted > present { client.grow_topic(name, wanted).await? } else { topic })
}

async fn describe(client: &Client, name: &str, all: bool, format: Format) -> Result<()> {
    let topic = topic_to_read(client, name).await?;
    // A partition with no leader has no offsets to show, and is the one most worth showing.
    let led = topic.partitions.iter().filter(|partition| partition.leader.is_some());
    let led: Vec<_> = led.map(|partition| partition.index).collect();
    let starts = Position::Earliest.resolve(client, name, &led).await?;
    let ends = Position::Latest.resolve(client, name, &led).await?;
    let partitions = topic.partitions.iter().map(|partition| {
        json!({
            "partition": partition.index,
            "leader": partition.leader,
            "replicas": partition.replicas,
            "in_sync": partition.in_sync,
            "start": starts.get(&partition.index),
            "end": ends.get(&partition.index),
        })
    });
    let partitions: Vec<_> = partitions.collect();
    let mut text =
        table(&["partition", "leader", "replicas", "in_sync", "start", "end"], &partitions);

    let (settings, shown) = shown_settings(client.settings(name).await?, all);
    text.extend(shown.map(|shown| format!("\n\n{shown}")));
    format.print(&json!({"topic": name, "partitions": partitions, "settings": settings}), text)
}
