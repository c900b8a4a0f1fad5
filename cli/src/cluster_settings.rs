//! `esker cluster set`, `unset` and `settings`

use anyhow::Result;
use esker_client::{Client, Topic};
use esker_metadata::settings::{OFFSETS_RETENTION, Setting};
use futures::{StreamExt, stream};

use crate::output::{Consent, Format, count};
use crate::topic::{DELETING_SETTINGS, loss, shown_settings};

const PREVIEWS_AT_ONCE_MAX: usize = 8;
/// The question describes the losses of this many topics, and counts the others.
const TOPICS_NAMED_MAX: usize = 10;

/// A value of `None` puts the setting back to its default.
type Changes = [(String, Option<String>)];

pub async fn show(client: &Client, all: bool, format: Format) -> Result<()> {
    let (settings, shown) = shown_settings(client.cluster_settings().await?, all);
    format.print(&settings, shown.as_deref().unwrap_or("Every cluster setting has its default."))
}

pub async fn change(
    client: &Client,
    changes: &Changes,
    consent: &Consent,
    format: Format,
) -> Result<()> {
    // A broker accepts the deletion of any name, so a typing mistake has to be caught here.
    for (name, _) in changes.iter().filter(|(_, value)| value.is_none()) {
        Setting::of_cluster_named(name)?;
    }
    if consent.will_ask() {
        client.alter_cluster_settings(changes, true).await?;
        let mut losses = topic_losses(client, changes).await?;
        losses.extend(general_losses(client, changes).await?);
        if !losses.is_empty() {
            consent.ask(losses.join("\n"))?;
        }
    }
    client.alter_cluster_settings(changes, false).await?;
    show(client, false, format).await
}

/// The new value of each of `changes`, with the setting whose values it takes.
fn new_values(changes: &Changes) -> impl Iterator<Item = (&'static Setting, &str)> {
    changes.iter().filter_map(|(name, value)| {
        let setting = Setting::of_cluster_named(name).ok()?;
        Some((setting, value.as_deref().unwrap_or(setting.default(true))))
    })
}

/// What the changes would delete from each topic that does not override them.
async fn topic_losses(client: &Client, changes: &Changes) -> Result<Vec<String>> {
    let deletes = |name| DELETING_SETTINGS.contains(&name) || name == "undo.ms";
    let deleting = new_values(changes).filter(|(it, _)| deletes(it.name));
    let deleting = &Vec::from_iter(deleting);
    if deleting.is_empty() {
        return Ok(Vec::new());
    }
    let topic_loss = async |topic: &str| {
        let present = client.settings(topic).await?;
        let inherited = deleting.iter().filter(|(setting, value)| {
            let present = present.get(setting.name);
            present.is_some_and(|it| !it.overridden && it.value.as_deref() != Some(*value))
        });
        let changes = inherited.map(|(it, value)| (it.name.to_owned(), Some((*value).to_owned())));
        loss(client, topic, &Vec::from_iter(changes)).await
    };
    let mut topics = client.metadata(None).await?.topics;
    topics.retain(|topic| !topic.internal);
    // The right to change the cluster's settings does not include the right to a topic's preview.
    let previews = stream::iter(&topics).map(async |Topic { name, .. }| {
        let unknown = |_| Some(format!("This may delete old records of {name}."));
        topic_loss(name).await.unwrap_or_else(unknown)
    });
    let losses: Vec<_> = previews.buffered(PREVIEWS_AT_ONCE_MAX).collect().await;
    let mut losses = Vec::from_iter(losses.into_iter().flatten());
    if losses.len() > TOPICS_NAMED_MAX {
        let others = count(losses.split_off(TOPICS_NAMED_MAX).len(), "other topic");
        losses.push(format!("It may delete records of {others} too."));
    }
    Ok(losses)
}

/// What a lower limit deletes, said without regard to the topics and groups that the user may see.
async fn general_losses(client: &Client, changes: &Changes) -> Result<Vec<String>> {
    let present = client.cluster_settings().await?;
    // A negative value means no limit.
    let limit = |value: &str| value.parse::<u64>().unwrap_or(u64::MAX);
    let losses = new_values(changes).filter_map(|(setting, new)| {
        let name = setting.broker_name().unwrap_or(setting.name);
        let old = present.get(name)?.value.as_deref()?;
        let deletes_more = match setting.name {
            "cleanup.policy" => new.split(',').any(|policy| !old.contains(policy.trim())),
            _ => limit(new) < limit(old),
        };
        match setting.name {
            _ if !deletes_more => None,
            OFFSETS_RETENTION => Some(format!(
                "This deletes the offsets that groups have not used for {}.",
                count(new, "minute")
            )),
            own if DELETING_SETTINGS.contains(&own) => Some(format!(
                "{name}={new} can delete records of every topic that has no {own} of its own."
            )),
            _ => None,
        }
    });
    Ok(losses.collect())
}
