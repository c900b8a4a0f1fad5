//! Copies ACLs, quotas, and the settings of groups and of the cluster, at the cut-over.
//!
//! Until then the source may still revoke an ACL, and its quotas would only slow the mirror. Nothing
//! that is set on Esker is replaced or removed, so a repeated copy changes nothing.

mod acls;
mod cluster;
mod groups;
mod quotas;
mod settings;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use esker_access::Binding;
use esker_access::quota::{Entity, Flow};
use esker_client::Error;
use esker_metadata::topic_name::is_internal;

use crate::clusters::Clusters;
use crate::options::Part;
use crate::topic::{MIRRORED, has_override};
use settings::Changes;

/// What Esker lacks, and will take. Making a plan reports whatever is left out.
#[derive(Default)]
pub struct Plan {
    acls: Vec<Binding>,
    quotas: Vec<(Entity, Flow, u64)>,
    group_settings: BTreeMap<String, Changes>,
    cluster_settings: Changes,
}

/// Reports now what a cut-over would leave out, or fail on.
pub async fn preview(clusters: &Clusters) {
    if let Err(error) = Plan::new(clusters).await {
        clusters.reporter.notice(format!("A cut-over would fail: {error:#}."));
    }
}

impl Plan {
    pub async fn new(clusters: &Clusters) -> Result<Plan> {
        let copies = |part| !clusters.options.skipped.contains(&part);
        let (topics, mut plan) = (TopicsInUse::list(clusters).await?, Plan::default());
        if copies(Part::Quotas) {
            plan.quotas = quotas::plan(clusters).await.context("quotas")?;
        }
        if copies(Part::GroupSettings) {
            plan.group_settings = groups::plan(clusters).await.context("groups' settings")?;
        }
        if copies(Part::ClusterSettings) {
            let planned = cluster::plan(clusters, &topics.own).await;
            plan.cluster_settings = planned.context("cluster settings")?;
        }
        if copies(Part::Acls) {
            plan.acls = acls::plan(clusters, &topics).await?;
        }
        Ok(plan)
    }

    pub async fn apply(self, clusters: &Clusters) -> Result<()> {
        let Clusters { target, reporter, .. } = clusters;
        for (entity, flow, rate) in &self.quotas {
            target.set_quotas(entity, &[(*flow, Some(*rate))]).await.context("quotas")?;
            reporter.notice(format!("Quota of {}: copied {flow}={rate}.", quotas::name(entity)));
        }
        for (group, changes) in &self.group_settings {
            let altered = target.alter_group_settings(group, changes, false).await;
            altered.with_context(|| format!("group {group:?}"))?;
            reporter.notice(format!("Group {group:?}: copied {}.", settings::list(changes)));
        }
        if !self.cluster_settings.is_empty() {
            let changes = &self.cluster_settings;
            target.alter_cluster_settings(changes, false).await.context("cluster settings")?;
            reporter.notice(format!("Cluster: copied {}.", settings::list(changes)));
        }
        acls::add(clusters, self.acls).await.context("ACLs")
    }
}

/// Esker's topics that are open to clients, so that copied configuration could do them harm.
#[derive(Default)]
struct TopicsInUse {
    /// No mirror has made these. The source's configuration was not written for them.
    own: Vec<String>,
    cut_over: Vec<String>,
}

impl TopicsInUse {
    async fn list(clusters: &Clusters) -> Result<TopicsInUse> {
        let mut in_use = TopicsInUse::default();
        let topics = clusters.target.metadata(None).await?.topics.into_iter();
        for topic in topics.filter(|topic| !is_internal(&topic.name)) {
            match clusters.target.settings(&topic.name).await {
                Ok(settings) if has_override(&settings, MIRRORED, "true") => {}
                Ok(settings) if has_override(&settings, MIRRORED, "false") => {
                    in_use.cut_over.push(topic.name)
                }
                Err(Error::UnknownTopic(_)) => {}
                _ => in_use.own.push(topic.name),
            }
        }
        Ok(in_use)
    }
}
