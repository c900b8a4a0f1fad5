//! `esker topic recover` and `purge`, and how commands show what can be recovered.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use esker_api_types::operator::{
    DeletedTopic, PartitionRestart, RecoveryPlan, TierRow, UndoPeriod,
};
use esker_client::{Client, Error, Topic};
use esker_server::format_duration;
use jiff::Timestamp;
use serde_json::json;

use crate::output::{Consent, Format, count, remark, size, table};
use crate::restart::{restart_lost_partitions, summarize_restarts};
use crate::tier::wait;

#[derive(clap::Args)]
pub struct Target {
    topic: String,
    /// Which deleted topic of that name, from `esker topic list --deleted`
    #[arg(long, value_name = "ID")]
    id: Option<String>,
}

impl Target {
    /// The deleted topics that are meant, in the order of their deletion.
    async fn deleted(&self, client: &Client) -> Result<Vec<DeletedTopic>> {
        let mut deleted = client.deleted_topics().await?;
        deleted
            .retain(|it| it.topic == self.topic && self.id.as_ref().is_none_or(|id| *id == it.id));
        if let Some(id) = self.id.as_ref().filter(|_| deleted.is_empty()) {
            bail!("no deleted topic {:?} has the id {id:?}: see {LIST_COMMAND}", self.topic);
        }
        Ok(deleted)
    }

    fn nothing_to(&self, verb: &str) -> String {
        format!(
            "there is no topic {:?} to {verb}: a deleted topic is kept only if it was tiered, and \
             only for its undo.ms. See {LIST_COMMAND}",
            self.topic
        )
    }
}

const LIST_COMMAND: &str = "`esker topic list --deleted`";
/// How long a recovered topic's partitions get to elect leaders, before a restart is considered.
const ELECTION_WAIT: Duration = Duration::from_secs(3);

async fn exists(client: &Client, name: &str) -> Result<bool> {
    Ok(client.metadata(None).await?.topics.iter().any(|topic| topic.name == name))
}

/// Looks a topic up, to read it. If it is deleted and recoverable, the error says so.
pub async fn topic_to_read(client: &Client, name: &str) -> Result<Topic> {
    let found = client.topic(name).await;
    if matches!(found, Err(Error::UnknownTopic(_))) {
        // The user may have no right to this list, and Apache Kafka has none.
        let deleted = client.clone().with_retry_timeout(Duration::ZERO).deleted_topics().await;
        ensure!(!deleted.unwrap_or_default().iter().any(|it| it.topic == name), is_deleted(name));
    }
    Ok(found?)
}

/// What a reader is told about a deleted topic that can be recovered.
pub fn is_deleted(name: &str) -> String {
    format!(
        "topic {name:?} is deleted: until its undo.ms is over, `esker topic recover {name}` brings \
         it back. Run that against the cluster that writes the store, after `esker restore` if \
         that cluster is lost"
    )
}

pub async fn undo_period(client: &Client, topic: &str) -> Result<UndoPeriod> {
    match client.undo_period(topic).await {
        // Apache Kafka has no undo.
        Err(Error::Unsupported { .. }) => Ok(UndoPeriod::default()),
        period => Ok(period?),
    }
}

pub const NO_UNDO: &str = "This can't be undone.";

/// The sentence with which a question says whether a removal of records can be undone.
pub fn describe_undo(UndoPeriod { undo_ms, uploads_off }: UndoPeriod) -> String {
    let period = match undo_ms {
        0 => return NO_UNDO.to_owned(),
        1..1000 => "under a second".to_owned(),
        ms => format_duration(ms as i64),
    };
    let condition = match uploads_off {
        true => ", but uploads are off, so only if every deleted record is in the store already",
        false => "",
    };
    format!("`esker topic recover` can undo this for {period}{condition}.")
}

/// Deletes a topic. Returns a sentence that says until when it can be recovered, if it can.
pub async fn delete(client: &Client, name: &str) -> Result<Option<String>> {
    // The user may have no right to ask these questions, and Apache Kafka can't answer them.
    let asking = client.clone().with_retry_timeout(Duration::ZERO);
    let has_undo = asking.undo_period(name).await.is_ok_and(|it| it.undo_ms > 0);
    client.delete_topic(name).await?;
    if !has_undo {
        return Ok(None);
    }
    let deleted = asking.deleted_topics().await.unwrap_or_default();
    let newest = deleted.iter().rfind(|it| it.topic == name);
    Ok(newest.map(|it| {
        format!("`esker topic recover {name}` can bring it back until {}.", time(it.until_ms))
    }))
}

pub async fn recover(
    client: &Client,
    target: &Target,
    new_name: Option<&str>,
    consent: &Consent,
    format: Format,
) -> Result<()> {
    let (name, mut deleted) = (&target.topic, target.deleted(client).await?);
    let is_live = exists(client, name).await?;
    if is_live && new_name.is_none() && target.id.is_none() {
        let restarted = restart_lost_partitions(client, name, consent).await?;
        if !restarted.is_empty() {
            let summary = summarize_restarts(name, &restarted);
            return format.print(&json!({"topic": name, "restarted": restarted}), summary);
        }
        return recover_records(client, name, !deleted.is_empty(), format).await;
    }
    let Some(newest) = deleted.pop() else {
        ensure!(!is_live, "{name} is not deleted, so it keeps its name: leave out --as");
        bail!(target.nothing_to("recover"));
    };
    let new_name = new_name.unwrap_or(name);
    ensure!(
        !exists(client, new_name).await?,
        "a topic named {new_name} exists: give the recovered one another name with --as NAME"
    );
    let restarted = recover_topic(client, &newest, new_name, consent).await?;
    if !restarted.is_empty() {
        remark(summarize_restarts(new_name, &restarted));
    }
    if !deleted.is_empty() {
        let earlier = count(deleted.len(), "earlier topic");
        remark(format_args!("{earlier} named {name} can be recovered too: see {LIST_COMMAND}."));
    }
    let DeletedTopic { partitions, offsets, .. } = newest;
    let holding = offsets.map(|it| format!(" and {}", count(it, "offset"))).unwrap_or_default();
    format.print(
        &json!({
            "topic": new_name,
            "partitions": partitions,
            "offsets_recovered": offsets,
            "restarted": restarted,
        }),
        format_args!("Recovered {new_name}, with {}{holding}.", count(partitions, "partition")),
    )
}

/// Brings a deleted topic back, and restarts those of its partitions that have lost their majority.
async fn recover_topic(
    client: &Client,
    deleted: &DeletedTopic,
    name: &str,
    consent: &Consent,
) -> Result<Vec<PartitionRestart>> {
    let impatient = client.clone().with_retry_timeout(ELECTION_WAIT);
    match impatient.recover_topic(deleted, name).await {
        Ok(()) => return Ok(Vec::new()),
        Err(error) if error.is_retriable() => {}
        Err(error) => return Err(error.into()),
    }
    let mut restarted = Vec::new();
    if exists(client, name).await? {
        restarted = restart_lost_partitions(client, name, consent).await.with_context(|| {
            format!("{name} is recovered, but restarting its leaderless partitions did not finish")
        })?;
    }
    client.recover_topic(deleted, name).await?;
    Ok(restarted)
}

async fn recover_records(
    client: &Client,
    name: &str,
    has_deleted_namesake: bool,
    format: Format,
) -> Result<()> {
    let plans = wait("Looking", client.recover_records(name, true)).await?.recoveries;
    let sum = |number: fn(&RecoveryPlan) -> i64| plans.values().map(number).sum::<i64>();
    let mut notes = Vec::new();
    let past_retention = sum(|plan| plan.records_past_retention);
    if past_retention > 0 {
        notes.push(format!(
            "the retention of {name} would expire {} again: to bring those back, first raise it \
             with `esker topic alter`",
            count(past_retention, "offset")
        ));
    }
    if plans.values().any(|plan| plan.is_still_compacted) {
        notes.push(format!(
            "{name} would be compacted again: to take compaction back, first set \
             cleanup.policy=delete with `esker topic alter`"
        ));
    }
    if has_deleted_namesake {
        notes.push(format!(
            "a live topic now has the name {name}: to recover the deleted one, give it another \
             name with --as NAME"
        ));
    }
    if !plans.values().any(RecoveryPlan::changes_anything) {
        ensure!(!notes.is_empty(), "{name} has nothing that can be recovered");
        bail!("nothing was changed: {}", notes.join("; "));
    }
    wait("Recovering", client.recover_records(name, false)).await?;
    notes.iter().for_each(|note| remark(format_args!("Note: {note}.")));

    let offsets = sum(|plan| plan.records);
    let undoes_compaction = plans.values().any(|plan| plan.undoes_compaction);
    let starts = plans.iter().map(|(it, plan)| (it.partition.to_string(), json!(plan.log_start)));
    let report = json!({
        "topic": name,
        "offsets_recovered": offsets,
        "compaction_undone": undoes_compaction,
        "starts": serde_json::Map::from_iter(starts),
    });
    let what = match (offsets, undoes_compaction) {
        (0, _) => "what compaction had removed".to_owned(),
        (_, false) => count(offsets, "offset"),
        (_, true) => format!("{}, and what compaction had removed,", count(offsets, "offset")),
    };
    format.print(&report, format_args!("Recovered {what} in {name}."))
}

pub async fn purge(
    client: &Client,
    target: &Target,
    consent: &Consent,
    format: Format,
) -> Result<()> {
    let (name, deleted) = (&target.topic, target.deleted(client).await?);
    let is_live = target.id.is_none() && exists(client, name).await?;
    let mut parts = Vec::new();
    if !deleted.is_empty() {
        parts.push(format!("{} named {name}", count(deleted.len(), "deleted topic")));
    }
    if is_live {
        parts.push(format!("the records that were removed from {name}"));
    }
    ensure!(!parts.is_empty(), target.nothing_to("purge"));
    let what = parts.join(", and ");
    consent.ask(format_args!("This erases {what}. {NO_UNDO}"))?;
    for topic in &deleted {
        client.purge_topic(topic).await?;
    }
    if is_live {
        wait("Purging", client.purge_records(name)).await?;
    }
    let report = json!({"topic": name, "deleted_topics": deleted.len(), "live_topic": is_live});
    format.print(&report, format_args!("Purged {what}."))
}

pub fn deleted_table(topics: &[DeletedTopic]) -> String {
    let rows = topics.iter().map(|it| {
        json!({
            "topic": it.topic,
            "partitions": it.partitions,
            "offsets": it.offsets,
            "size": it.size_bytes.map(size),
            "deleted": time(it.deleted_ms),
            "recoverable_until": time(it.until_ms),
            "id": it.id,
        })
    });
    let fields = ["topic", "partitions", "offsets", "size", "deleted", "recoverable_until", "id"];
    table(&fields, &Vec::from_iter(rows))
}

/// `None` if no partition has anything to recover.
pub fn recoverable_table<'a>(rows: impl Iterator<Item = &'a TierRow>) -> Option<String> {
    let rows = Vec::from_iter(rows.filter_map(|row| {
        let it = row.recoverable?;
        let mut what = Vec::new();
        what.extend((it.start < row.log_start).then(|| format!("{}..{}", it.start, row.log_start)));
        what.extend(it.undoes_compaction.then(|| "compaction".to_owned()));
        Some(json!({
            "topic": row.topic,
            "partition": row.partition,
            "recoverable": what,
            "size": size(it.size_bytes),
            "oldest_until": time(it.until_ms),
            "newest_until": time(it.last_until_ms),
        }))
    }));
    let fields = ["topic", "partition", "recoverable", "size", "oldest_until", "newest_until"];
    (!rows.is_empty()).then(|| table(&fields, &rows))
}

fn time(ms: i64) -> String {
    Timestamp::from_second(ms / 1000).map_or_else(|_| "for ever".to_owned(), |it| it.to_string())
}
