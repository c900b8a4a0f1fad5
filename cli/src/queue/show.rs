//! What `esker queue list`, `describe` and `peek` print.

use anyhow::{Context, Result};
use esker_api_types::queue::{Delivery, QueueCommand};
use esker_client::Client;
use serde_json::{Value, json};

use crate::output::{Format, cell, count, table};
use crate::topic::shown_settings;

const COUNTS: [&str; 4] = ["ready", "leased", "waiting", "oldest_ms"];
const VALUE_CHARS_MAX: usize = 60;

pub async fn list(client: &Client, format: Format) -> Result<()> {
    let rows: Vec<_> = client.queues().await?.iter().map(|status| json!(status)).collect();
    format.print(&rows, table(&[&["queue", "state"][..], &COUNTS, &["dead"]].concat(), &rows))
}

pub async fn describe(client: &Client, queue: &str, all: bool, format: Format) -> Result<()> {
    let status = client.queue(queue).await?;
    let (settings, settings_table) = shown_settings(client.group_settings(queue).await?, all);
    let mut report = json!(status);
    let lag = client.lag(queue).await?;
    (report["settings"], report["lag"]) = (settings, json!(lag));
    let partitions: Vec<_> = status.partitions.iter().map(|it| json!(it)).collect();
    let mut parts = vec![format!(
        "{queue} is {}, with {}.",
        status.state,
        count(status.members, "Kafka worker")
    )];
    parts.extend(lag.as_ref().map(crate::lag::describe));
    parts.extend(
        status.problems.iter().map(|problem| format!("Problem: {}.", cell(&json!(problem)))),
    );
    parts.extend([
        table(&[&COUNTS[..], &["dead"]].concat(), std::slice::from_ref(&report)),
        table(&["accepted", "dead_lettered", "dropped", "skipped"], &[json!(status.totals)]),
        table(&[&["topic", "partition", "position"][..], &COUNTS].concat(), &partitions),
    ]);
    parts.extend(settings_table);
    format.print(&report, parts.join("\n\n"))
}

pub fn name(Delivery { topic, record, .. }: &Delivery) -> String {
    format!("{topic}:{}:{}", record["partition"], record["offset"])
}

/// The order to drop the record of this [`name`].
pub fn place(text: &str) -> Result<QueueCommand> {
    let [topic, partition, offset] =
        Vec::from_iter(text.split(':')).try_into().ok().context("write it as in jobs:0:17")?;
    Ok(QueueCommand::Drop {
        topic: topic.to_owned(),
        partition: partition.parse()?,
        offset: offset.parse()?,
    })
}

pub fn records(deliveries: &[Delivery], format: Format) -> Result<()> {
    let rows = deliveries.iter().map(|it| {
        let value = match &it.record["value"] {
            Value::String(text) => json!(format!("{text:.VALUE_CHARS_MAX$}")),
            _ => json!(it.record.get("value_base64").map(|_| "(binary)")),
        };
        let left_ms = (it.left_ms > 0).then_some(it.left_ms);
        json!({"record": name(it), "state": it.state, "tries": it.tries, "left_ms": left_ms, "value": value, "last_error": it.last_error})
    });
    let fields = ["record", "state", "tries", "left_ms", "value", "last_error"];
    format.print(&deliveries, table(&fields, &rows.collect::<Vec<_>>()))
}
