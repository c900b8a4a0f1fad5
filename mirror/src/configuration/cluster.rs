//! The settings that the source's brokers were given, in their files or through the admin API.

use std::collections::BTreeMap;

use anyhow::Result;
use esker_metadata::settings::{
    CLUSTER_SETTINGS, COARSER_UNITS, FOLLOWER_THROTTLE, LEADER_THROTTLE, PRINCIPAL_MAPPING,
    REPLICATION_FACTOR, Setting,
};

use super::settings::{Changes, Owner, is_denied};
use crate::clusters::Clusters;
use crate::topic::{Settings, is_about_tiers};

const NODE_COUNTS: [&str; 2] = [REPLICATION_FACTOR, "min.insync.replicas"];

pub async fn plan(clusters: &Clusters, own_topics: &[String]) -> Result<Changes> {
    let Clusters { source, target, reporter, .. } = clusters;
    let given = match source.cluster_settings().await {
        Err(error) if is_denied(&error) => {
            let sentence = "Cluster settings are not copied, as this user may not describe them.";
            reporter.notice(sentence.to_owned());
            return Ok(Changes::new());
        }
        settings => given(settings?),
    };
    let owner = Owner { name: "Cluster".to_owned(), reporter };
    let present = target.cluster_settings().await?;
    let node_count = target.metadata(Some(&[])).await?.brokers.len();
    let (mut wanted, mut unknown) = (Changes::new(), Vec::new());
    for (name, value) in given {
        let is_known = Setting::of_cluster().any(|(known, _)| known == name);
        match value {
            _ if !is_known => unknown.push(name),
            Some(value) if owner.lacks(&present, &name, &value) => {
                match hazard(&name, &value, node_count, own_topics) {
                    Some(reason) => owner.skip(&name, &value, &reason),
                    None => wanted.push((name, Some(value))),
                }
            }
            _ => {}
        }
    }
    if !unknown.is_empty() {
        let names = unknown.join(", ");
        reporter.notice(format!("Cluster: skipped what are not cluster settings here: {names}."));
    }
    owner.accepted(wanted, async |it| target.alter_cluster_settings(it, true).await).await
}

/// The settings that are not at Kafka's defaults, with times in milliseconds.
fn given(settings: Settings) -> BTreeMap<String, Option<String>> {
    let given = settings.into_iter().filter(|(_, setting)| !setting.is_built_in);
    let mut given: BTreeMap<_, _> = given.map(|(name, setting)| (name, setting.value)).collect();
    for (coarse, fine, unit_ms) in COARSER_UNITS {
        let amount = given.remove(coarse).flatten().and_then(|it| it.parse::<i64>().ok());
        if let Some(amount) = amount {
            let ms = amount.saturating_mul(unit_ms).max(-1);
            given.entry(fine.to_owned()).or_default().get_or_insert(ms.to_string());
        }
    }
    given
}

/// Why a setting that Esker would accept is still not safe to copy.
fn hazard(name: &str, value: &str, node_count: usize, own_topics: &[String]) -> Option<String> {
    let is_topic_default = !CLUSTER_SETTINGS.iter().any(|setting| setting.name == name);
    if name == PRINCIPAL_MAPPING {
        Some("It would rename this cluster's administrators too, so set it yourself".to_owned())
    } else if name.strip_prefix("log.").is_some_and(is_about_tiers) {
        Some("Tiering is for each cluster to choose".to_owned())
    } else if [LEADER_THROTTLE, FOLLOWER_THROTTLE].contains(&name) {
        Some("Here it would slow every replica that is being added".to_owned())
    } else if NODE_COUNTS.contains(&name) && value.parse().is_ok_and(|it: usize| it > node_count) {
        Some("This cluster has fewer nodes".to_owned())
    } else {
        let topic = own_topics.first().filter(|_| is_topic_default)?;
        Some(format!("It would apply to topic {topic} too, which is not from the source"))
    }
}
