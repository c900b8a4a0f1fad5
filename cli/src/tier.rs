//! `esker tier`

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use esker_client::{Client, Error, Survey};
use serde_json::{Value, json};

use crate::bootstrap::Bootstrap;
use crate::output::{Format, count, size, table};
use crate::progress::{Progress, Unit};
use crate::undo::{deleted_table, recoverable_table};

/// Status is needed most when a node is down, so the command soon reports partial results.
const STATUS_RETRY_TIMEOUT: Duration = Duration::from_secs(5);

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
    /// Show what is on disk, what is in the object store, what waits to go there, and what can be recovered
    Status(Scope),
    /// Upload and publish all that is committed, with the catalog and group offsets
    Flush(Scope),
    /// Check the object store against each partition's manifest
    Verify(Scope),
    /// Delete the objects that nothing refers to
    Gc {
        #[command(flatten)]
        scope: Scope,
        /// List them, and delete nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(clap::Args)]
struct Scope {
    /// Only this topic
    topic: Option<String>,
}

pub async fn run(Args { command, bootstrap, format }: Args) -> Result<()> {
    let client = bootstrap.connect().await?;
    match command {
        Command::Status(Scope { topic }) => status(client, topic.as_deref(), format).await,
        Command::Flush(Scope { topic }) => {
            let flushed = wait("Flushing", client.tier_flush(topic.as_deref())).await?.answered;
            let text = format!("Published {}.", count(flushed.len(), "partition"));
            format.print(&json!({"partitions": flushed}), text)
        }
        Command::Verify(Scope { topic }) => {
            let verdicts = wait("Verifying", client.tier_verify(topic.as_deref())).await?.verdicts;
            let problems = verdicts.values().flat_map(|verdict| {
                (verdict.problems.iter()).map(|problem| {
                    json!({"topic": verdict.topic, "partition": verdict.partition, "problem": problem})
                })
            });
            let problems: Vec<_> = problems.collect();
            let text = match problems[..] {
                [] => format!("Found no problem in {}.", count(verdicts.len(), "partition")),
                _ => table(&["topic", "partition", "problem"], &problems),
            };
            let printed =
                format.print(&json!({"partitions": verdicts.len(), "problems": problems}), text);
            ensure!(
                problems.is_empty(),
                "the object store has {}",
                count(problems.len(), "problem")
            );
            printed
        }
        Command::Gc { scope, dry_run } => {
            let objects =
                wait("Sweeping", client.tier_gc(scope.topic.as_deref(), dry_run)).await?.objects;
            let bytes = objects.iter().map(|object| object.size_bytes).sum();
            let total = format!("{}, {}.", count(objects.len(), "object"), size(bytes));
            let objects: Vec<_> = objects.iter().map(|object| json!(object)).collect();
            let text = match (dry_run, objects.is_empty()) {
                (false, _) => format!("Deleted {total}"),
                (true, true) => format!("Would delete {total}"),
                (true, false) => {
                    format!("{}\n\nWould delete {total}", table(&["key", "size_bytes"], &objects))
                }
            };
            format.print(&json!({"dry_run": dry_run, "bytes": bytes, "objects": objects}), text)
        }
    }
}

pub async fn wait(doing: &'static str, survey: impl Future<Output = Survey>) -> Result<Survey> {
    let _progress = Progress::start(doing, Unit::None, None);
    Ok(survey.await.complete()?)
}

async fn status(client: Client, topic: Option<&str>, format: Format) -> Result<()> {
    let client = client.with_retry_timeout(STATUS_RETRY_TIMEOUT);
    let (mut survey, deleted) = tokio::join!(client.tier_status(topic), client.deleted_topics());
    let mut deleted = deleted.unwrap_or_else(|error| {
        survey.failure.get_or_insert(error);
        Vec::new()
    });
    deleted.retain(|it| topic.is_none_or(|name| it.topic == name));
    let is_missing = |error: &Error| matches!(error, Error::UnknownTopic(_));
    if !deleted.is_empty() && survey.failure.as_ref().is_some_and(is_missing) {
        return format
            .print(&json!({"partitions": [], "deleted": deleted}), deleted_table(&deleted));
    }
    if survey.stores.is_empty() {
        survey = survey.complete()?;
    }
    let mut requests = BTreeMap::<_, u64>::new();
    for (kind, number) in survey.stores.values().flat_map(|store| &store.requests) {
        *requests.entry(kind).or_default() += number;
    }
    let url = survey.stores.values().find_map(|store| store.url.as_deref());
    let mut text = format!("Object store: {}\n", url.unwrap_or("none"));
    if !requests.is_empty() {
        let counts: Vec<_> =
            requests.iter().map(|(kind, number)| format!("{number} {kind}")).collect();
        text += &format!("Requests since start: {}\n", counts.join(", "));
    }
    text += &format!("\n{}", status_table(&survey));
    text.extend(recoverable_table(survey.rows.values()).map(|table| format!("\n\n{table}")));
    if !deleted.is_empty() {
        text += &format!("\n\nDeleted topics:\n{}", deleted_table(&deleted));
    }
    let partitions: Vec<_> = survey.rows.values().collect();
    let report =
        json!({"store": url, "requests": requests, "partitions": partitions, "deleted": deleted});
    format.print(&report, text)?;
    Ok(survey.complete().map(drop)?)
}

pub fn status_table(survey: &Survey) -> String {
    let rows = survey.rows.values().map(|row| {
        json!({
            "topic": row.topic,
            "partition": row.partition,
            "on_disk": extent(row.local_start, row.high_watermark, row.local_bytes),
            "in_store": extent(row.log_start, row.tiered_end, row.remote_bytes),
            "fragments": row.fragments,
            "published": row.published_end,
            "waiting": size(row.pending_bytes),
            "lag_ms": row.upload_lag_ms,
            "error": row.last_error,
        })
    });
    let mut fields = vec![
        "topic",
        "partition",
        "on_disk",
        "in_store",
        "fragments",
        "published",
        "waiting",
        "lag_ms",
    ];
    fields.extend(survey.rows.values().any(|row| row.last_error.is_some()).then_some("error"));
    table(&fields, &rows.collect::<Vec<_>>())
}

fn extent(start: i64, end: i64, bytes: u64) -> Value {
    json!((start < end).then(|| format!("{start}..{end} ({})", size(bytes))))
}
