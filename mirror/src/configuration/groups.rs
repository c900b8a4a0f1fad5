//! The settings that the source has for groups.

use std::collections::BTreeMap;

use anyhow::Result;
use kafka_protocol::ResponseError::InvalidRequest;

use super::settings::{Changes, Owner, is_denied};
use crate::clusters::Clusters;
use crate::topic::Settings;

pub async fn plan(clusters: &Clusters) -> Result<BTreeMap<String, Changes>> {
    let Clusters { source, reporter, .. } = clusters;
    let listed = match source.configured_groups().await {
        Err(error) if is_denied(&error) => None,
        listed => listed?,
    };
    let groups = match listed {
        Some(groups) => groups,
        None => source.groups().await?.into_keys().collect(),
    };
    let mut plan = BTreeMap::new();
    for group in groups {
        match source.group_settings(&group).await {
            // Before Kafka 4.0, groups have no settings.
            Err(error) if error.code() == Some(InvalidRequest) => break,
            Err(error) if is_denied(&error) => reporter.notice(format!(
                "Group {group:?}: its settings are not copied, as this user may not describe them."
            )),
            settings => {
                let changes = plan_group(clusters, &group, settings?).await?;
                plan.extend((!changes.is_empty()).then_some((group, changes)));
            }
        }
    }
    Ok(plan)
}

async fn plan_group(clusters: &Clusters, group: &str, settings: Settings) -> Result<Changes> {
    let Clusters { target, reporter, .. } = clusters;
    let owner = Owner { name: format!("Group {group:?}"), reporter };
    let (mut wanted, present) = (Changes::new(), target.group_settings(group).await?);
    for (name, setting) in settings.into_iter().filter(|(_, setting)| setting.overridden) {
        match setting.value {
            None => owner.skip(&name, "(hidden)", "The source does not show its value"),
            Some(value) if owner.lacks(&present, &name, &value) => wanted.push((name, Some(value))),
            Some(_) => {}
        }
    }
    owner.accepted(wanted, async |it| target.alter_group_settings(group, it, true).await).await
}
