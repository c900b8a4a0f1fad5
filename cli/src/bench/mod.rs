//! `esker bench`: load in plain Kafka, so that it measures Esker and Apache Kafka alike.
//!
//! It runs on one thread and does no work per record, to leave the processors to the server.

mod consume;
mod follow;
mod produce;
mod schedule;
mod tally;
mod values;

use anyhow::Result;
use clap::Subcommand;
use esker_client::{Client, Error, NewTopic};
use serde_json::json;

use crate::bootstrap::Bootstrap;
use crate::output::{Format, remark};
use crate::signals::interruptible;

const PARTITIONS: i32 = 4;

/// With no subcommand, writes to a scratch topic, reads it back, and deletes it.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    load: produce::Load,
    #[command(flatten)]
    readers: consume::Readers,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Only write
    Produce {
        /// The topic to write to, which is created if missing and then kept [default: a scratch topic, which is deleted]
        topic: Option<String>,
        #[command(flatten)]
        load: produce::Load,
    },
    /// Only read, and check, all that a topic holds
    Consume {
        topic: String,
        #[command(flatten)]
        readers: consume::Readers,
    },
}

pub async fn run(Args { command, load, readers, bootstrap, format }: Args) -> Result<()> {
    let client = &bootstrap.connect().await?;
    let scratch = &format!("esker-bench-{:08x}", fastrand::u32(..));
    let report = match command {
        Some(Command::Consume { topic, readers }) => consume::run(client, &topic, &readers).await?,
        Some(Command::Produce { topic: Some(topic), load }) => {
            ensure_topic(client, &topic, load.shape.new_topic()?).await?;
            produce::run(client, &topic, &load).await?
        }
        Some(Command::Produce { topic: None, load }) => {
            on_scratch_topic(client, scratch, &load, produce::run(client, scratch, &load)).await?
        }
        None => {
            let both = async {
                let written = produce::run(client, scratch, &load).await?;
                Ok((written, consume::run(client, scratch, &readers).await?))
            };
            let (written, read) = on_scratch_topic(client, scratch, &load, both).await?;
            let report = json!({"produce": written, "consume": read});
            return format.print(&report, format_args!("{written}\n{read}"));
        }
    };
    format.print(&report, &report)
}

async fn on_scratch_topic<T>(
    client: &Client,
    topic: &str,
    load: &produce::Load,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let result = interruptible(async {
        ensure_topic(client, topic, load.shape.new_topic()?).await?;
        work.await
    });
    let result = result.await;
    if let Err(error) = client.delete_topic(topic).await
        && !matches!(error, Error::UnknownTopic(_))
    {
        remark(format_args!("The scratch topic {topic} is left behind: {error}"));
    }
    result
}

/// A topic that is already there must be as the flags say, or the wrong thing would be measured.
async fn ensure_topic(client: &Client, name: &str, new: NewTopic) -> Result<()> {
    let topic = match client.topic(name).await {
        Err(Error::UnknownTopic(_)) => {
            let mut new = NewTopic { partitions: new.partitions.or(Some(PARTITIONS)), ..new };
            // The records have no keys, which a cluster's default of compaction would refuse.
            if new.settings.iter().all(|(key, _)| key != "cleanup.policy") {
                new.settings.push(("cleanup.policy".into(), "delete".into()));
            }
            return Ok(client.create_topic(name, &new).await.map(drop)?);
        }
        topic => topic?,
    };
    let settings = client.settings(name).await?;
    let holds = |(key, value): &(String, String)| {
        settings.get(key).is_some_and(|setting| setting.value.as_ref() == Some(value))
    };
    anyhow::ensure!(
        new.partitions.is_none_or(|count| count as usize == topic.partitions.len())
            && new
                .replicas
                .is_none_or(|count| count as usize == topic.partitions[0].replicas.len())
            && new.settings.iter().all(holds),
        "{name} exists with other partitions, replicas or settings; delete it, or drop those flags"
    );
    Ok(())
}
