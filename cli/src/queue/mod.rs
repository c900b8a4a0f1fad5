//! `esker queue`

mod job;
mod policy;
mod show;
mod work;
mod work_flags;

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use esker_api_types::queue::{QueueCommand, QueueCommandResponse, RECORDS_MAX};
use esker_client::{Client, Error, NewTopic};
use kafka_protocol::ResponseError;
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::bootstrap::Bootstrap;
use crate::output::{Consent, Format, count, remark};
use crate::position::Position;
use crate::progress::{Progress, Unit};
use policy::Policy;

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
    /// Make a queue, and those of its topics that are missing
    Create {
        queue: String,
        /// The first record to deliver
        #[arg(long, value_name = "POS", default_value = "earliest")]
        from: Position,
        #[command(flatten)]
        policy: Policy,
    },
    /// List the queues
    List,
    /// Show a queue's backlog and its own settings
    Describe {
        queue: String,
        /// Show the default settings too
        #[arg(long)]
        all: bool,
    },
    /// Change a queue's settings
    Alter {
        queue: String,
        #[command(flatten)]
        policy: Policy,
        /// Put a setting back to its default
        #[arg(long, value_name = "KEY")]
        unset: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Show unfinished records, and lease none
    Peek {
        queue: String,
        /// How many records to show
        #[arg(long, value_name = "N", default_value_t = 10)]
        limit: u32,
        /// Show the dead letters instead
        #[arg(long)]
        dead: bool,
    },
    /// Stop delivering records; existing leases stay valid
    Pause { queue: String },
    /// Resume delivering records
    Resume { queue: String },
    /// Remove one record from the queue; the record stays in its topic
    Drop {
        queue: String,
        /// The record's name, as `peek` shows it
        #[arg(value_name = "TOPIC:PARTITION:OFFSET", value_parser = show::place)]
        record: QueueCommand,
        #[command(flatten)]
        consent: Consent,
    },
    /// Remove all unfinished records from the queue; the records stay in their topics
    Purge {
        queue: String,
        /// Purge the dead letters instead
        #[arg(long)]
        dead: bool,
        #[command(flatten)]
        consent: Consent,
    },
    /// Start again from another record, and forget leases and tries
    Seek {
        queue: String,
        /// The next record to deliver
        #[arg(long, value_name = "POS")]
        to: Position,
        /// Only in this topic; may be repeated
        #[arg(long)]
        topic: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Send dead letters back to this queue, oldest first
    Redrive {
        queue: String,
        /// At most this many [default: all that there are now]
        #[arg(long, value_name = "N")]
        limit: Option<u32>,
        /// At most this many a second
        #[arg(long, value_name = "N")]
        rate: Option<NonZeroU32>,
    },
    /// Delete a queue, and leave its topics
    Delete {
        queue: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Run a command for each record, with the value on its standard input
    Work(work_flags::Args),
}

pub async fn run(Args { command, bootstrap, format }: Args) -> Result<()> {
    let client = &bootstrap.connect().await?;
    let done =
        |verb, queue| format.print(&json!({"queue": queue}), format_args!("{verb} {queue}."));
    let (queue, order, verb) = match command {
        Command::Create { queue, from, policy } => {
            create(client, &queue, from, policy).await?;
            return done("Created", queue);
        }
        Command::Alter { queue, policy, unset, consent } => {
            let mut changes = policy.changes()?;
            changes.extend(unset.into_iter().map(|key| (key, None)));
            ensure!(
                !changes.is_empty(),
                "nothing to change; `esker queue alter --help` shows what can be"
            );
            let status = client.queue(&queue).await?;
            client.alter_group_settings(&queue, &changes, true).await?;
            if let Some(losses) =
                policy::losses(&status, &client.group_settings(&queue).await?, &changes)
            {
                consent.ask(losses)?;
            }
            make_missing(client, &policy.topics, &for_jobs()).await?;
            make_missing(client, policy.dead_letter(), &for_letters()).await?;
            client.alter_group_settings(&queue, &changes, false).await?;
            return done("Altered", queue);
        }
        Command::List => return show::list(client, format).await,
        Command::Describe { queue, all } => {
            return show::describe(client, &queue, all, format).await;
        }
        Command::Peek { queue, limit, dead } => {
            return show::records(
                &client.deliveries(&queue, QueueCommand::Peek { limit: Some(limit), dead }).await?,
                format,
            );
        }
        Command::Redrive { queue, limit, rate } => {
            return redrive(client, &queue, limit, rate, format).await;
        }
        Command::Work(args) => return work::run(client, args).await,
        Command::Pause { queue } => (queue, QueueCommand::Pause {}, "Paused"),
        Command::Resume { queue } => (queue, QueueCommand::Resume {}, "Resumed"),
        Command::Drop { queue, record, consent } => {
            consent.ask(format_args!(
                "This gives up one record of {queue}, which no worker will then get."
            ))?;
            (queue, record, "Dropped the record from")
        }
        Command::Purge { queue, dead, consent } => {
            let status = client.queue(&queue).await?;
            let doomed = if dead {
                count(status.dead, "dead letter")
            } else {
                count(status.counts.backlog(), "record")
            };
            consent.ask(format_args!("This gives up {doomed} of {queue}."))?;
            (queue, QueueCommand::Purge { dead }, "Purged")
        }
        Command::Seek { queue, to, topic, consent } => {
            let backlog = count(client.queue(&queue).await?.counts.backlog(), "unfinished record");
            consent.ask(format_args!(
                "This may skip some of the {backlog} of {queue}, or repeat finished ones."
            ))?;
            (queue, QueueCommand::Seek { to: to.into(), topics: topic }, "Moved")
        }
        Command::Delete { queue, consent } => {
            let backlog = count(client.queue(&queue).await?.counts.backlog(), "unfinished record");
            consent.ask(format_args!("This deletes {queue}, which has {backlog}."))?;
            (queue, QueueCommand::Delete {}, "Deleted")
        }
    };
    client.order(&queue, order).await?;
    done(verb, queue)
}

/// The settings come last, as they set the queue going. So a `create` that failed can be run again.
async fn create(client: &Client, queue: &str, from: Position, policy: Policy) -> Result<()> {
    ensure!(!policy.topics.is_empty(), "give the topic to draw from, as --topic");
    let exists =
        client.group_settings(queue).await?.get(policy::TOPICS).is_some_and(|it| it.overridden);
    ensure!(!exists, "there is a queue {queue:?} already; change it with `esker queue alter`");
    let policy = policy.for_new(queue);
    let changes = policy.changes()?;
    client.alter_group_settings(queue, &changes, true).await?;
    make_missing(client, &policy.topics, &for_jobs()).await?;
    make_missing(client, policy.dead_letter(), &for_letters()).await?;
    match client.queue(queue).await {
        // Kafka's workers began it, and it keeps its place.
        Ok(status) if status.members > 0 || status.totals.values().any(|total| *total > 0) => {}
        _ => {
            _ = client
                .order(queue, QueueCommand::Seek { to: from.into(), topics: policy.topics })
                .await?
        }
    }
    Ok(client.alter_group_settings(queue, &changes, false).await?)
}

/// Compaction would drop a job for a later one of the same key, so it is not left to the cluster's
/// default.
fn for_jobs() -> NewTopic {
    NewTopic { settings: vec![("cleanup.policy".into(), "delete".into())], ..NewTopic::default() }
}

/// Dead letters are kept indefinitely, until a person deals with them.
fn for_letters() -> NewTopic {
    let mut topic = for_jobs();
    topic.settings.extend(["retention.ms", "retention.bytes"].map(|it| (it.into(), "-1".into())));
    topic
}

async fn make_missing(
    client: &Client,
    topics: impl IntoIterator<Item = &String>,
    shape: &NewTopic,
) -> Result<()> {
    for topic in topics {
        let Err(Error::UnknownTopic(_)) = client.topic(topic).await else { continue };
        match client.create_topic(topic, shape).await {
            Err(error) if error.code() != Some(ResponseError::TopicAlreadyExists) => {
                return Err(anyhow::Error::new(error).context(format!("cannot make topic {topic}")));
            }
            _ => remark(format_args!("Created topic {topic}.")),
        }
    }
    Ok(())
}

/// Reads only as many dead letters as existed at the start, so that a record that fails again is
/// not redriven in a loop.
async fn redrive(
    client: &Client,
    queue: &str,
    limit: Option<u32>,
    rate: Option<NonZeroU32>,
    format: Format,
) -> Result<()> {
    let (present, limit) = (client.queue(queue).await?.dead, limit.map_or(i64::MAX, i64::from));
    let step = rate.map_or(RECORDS_MAX, |rate| rate.get().div_ceil(10).min(RECORDS_MAX));
    let progress = Progress::start("Redriving", Unit::Things, Some(present.min(limit) as u64));
    let (mut all_redriven, mut all_gone, mut all_read, mut due) = (0, 0, 0, Instant::now());
    while let wanted @ 1.. = (present - all_read).min(limit - all_redriven).min(step.into()) {
        sleep_until(due).await;
        let receipt =
            client.order(queue, QueueCommand::Redrive { limit: Some(wanted as u32) }).await?;
        let QueueCommandResponse::Redriven { redriven, gone, read: read @ 1.. } = receipt else {
            break;
        };
        (all_redriven, all_gone, all_read) =
            (all_redriven + redriven, all_gone + gone, all_read + read);
        progress.set(all_read as u64);
        due = due.max(Instant::now())
            + rate.map_or(Duration::ZERO, |rate| Duration::from_secs(redriven as u64) / rate.get());
    }
    drop(progress);
    let mut text = format!("Sent {} back to {queue}.", count(all_redriven, "record"));
    if all_gone > 0 {
        text +=
            &format!(" {all_gone} had left their topics, and are only in the dead-letter topic.");
    }
    format.print(&json!({"queue": queue, "redriven": all_redriven, "gone": all_gone}), text)
}
