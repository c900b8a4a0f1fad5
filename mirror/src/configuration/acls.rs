//! The source's ACLs. A cut-over fails rather than allow more than the source does.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use esker_access::{Binding, Filter, Operation, PatternType, Permission, ResourceType, WILDCARD};
use esker_client::Client;
use esker_metadata::settings::PRINCIPAL_MAPPING;
use esker_metadata::topic_name::MIRROR_JOURNAL;
use kafka_protocol::ResponseError::SecurityDisabled;

use super::TopicsInUse;
use super::settings::is_denied;
use crate::clusters::Clusters;
use crate::conflict::Conflict;
use crate::topic::value_of;

const ACLS_PER_REQUEST_MAX: usize = 500;
const EVERYONE: &str = "User:*";
const UNENFORCED: &str = "the source has an authorizer and Esker authenticates nobody, so that \
                          every client could do everything";

pub async fn plan(clusters: &Clusters, topics: &TopicsInUse) -> Result<Vec<Binding>> {
    let Clusters { source, target, reporter, .. } = clusters;
    let wanted = match read(source).await {
        Ok(Some(wanted)) if !wanted.is_empty() => Some(wanted),
        Ok(_) => return Ok(Vec::new()),
        Err(error) if is_denied(&error) => None,
        Err(error) => return Err(error).context("the source's ACLs"),
    };
    let present = read(target).await.context("Esker's ACLs")?;
    let present = present.ok_or_else(|| Conflict::Acls(UNENFORCED.to_owned()))?;
    let Some(wanted) = wanted else {
        reporter.notice("ACLs are not copied, as this user may not describe them.".to_owned());
        return Ok(Vec::new());
    };
    check_denials_match(clusters, &wanted, &present).await?;
    let mut missing = Vec::new();
    for binding in wanted.difference(&present) {
        missing.extend(check(clusters, binding, topics)?.then(|| binding.clone()));
    }
    let principals: BTreeSet<_> = wanted.iter().map(|binding| &binding.principal).collect();
    for binding in present.difference(&wanted).filter(|it| principals.contains(&it.principal)) {
        reporter.notice(format!("Esker keeps an ACL that the source lacks: {binding}."));
    }
    report_missing_users(clusters).await;
    Ok(missing)
}

/// Denials go first, so that an interrupted copy allows no more than a complete one.
pub async fn add(clusters: &Clusters, mut bindings: Vec<Binding>) -> Result<()> {
    bindings.sort_by_key(|binding| binding.entry.permission != Permission::Deny);
    for bindings in bindings.chunks(ACLS_PER_REQUEST_MAX) {
        clusters.target.add_acls(bindings).await?;
    }
    if !bindings.is_empty() {
        clusters.reporter.notice(format!("ACLs: copied {}.", bindings.len()));
    }
    Ok(())
}

/// `None` if the cluster has no authorizer.
async fn read(side: &Client) -> esker_client::Result<Option<BTreeSet<Binding>>> {
    match side.acls(&Filter::default()).await {
        Err(error) if error.code() == Some(SecurityDisabled) => Ok(None),
        bindings => Ok(Some(bindings?.into_iter().collect())),
    }
}

/// A user whose certificate gives another name here would escape a denial, and keep what everyone
/// is allowed.
async fn check_denials_match(
    clusters: &Clusters,
    wanted: &BTreeSet<Binding>,
    present: &BTreeSet<Binding>,
) -> Result<()> {
    let allows = |binding: &Binding| binding.entry.permission == Permission::Allow;
    let allows_everyone = wanted.union(present).any(|it| allows(it) && it.principal == EVERYONE);
    let denial = wanted.iter().find(|it| !allows(it) && it.principal != EVERYONE);
    let Some(denial) = denial.filter(|_| allows_everyone) else { return Ok(()) };
    let there = match clusters.source.cluster_settings().await {
        Err(error) if is_denied(&error) => return Ok(()),
        settings => settings?,
    };
    let here = clusters.target.cluster_settings().await?;
    let rules = value_of(&there, PRINCIPAL_MAPPING);
    ensure!(
        rules.is_none() || rules == value_of(&here, PRINCIPAL_MAPPING),
        Conflict::Acls(format!("{PRINCIPAL_MAPPING} differs here, so `{denial}` may not match"))
    );
    Ok(())
}

/// Returns whether to copy the ACL. Leaving out a permission is safe, but leaving out a denial is not.
fn check(clusters: &Clusters, binding: &Binding, topics: &TopicsInUse) -> Result<bool> {
    let allows = binding.entry.permission == Permission::Allow;
    let supported = match binding.principal.starts_with("User:") {
        true => binding.check(),
        false => Err("Esker has only principals of the type User.".to_owned()),
    };
    if let Err(reason) = supported {
        ensure!(allows, Conflict::Acls(format!("Esker can't enforce `{binding}`")));
        clusters.reporter.notice(format!("Skipped the ACL `{binding}`. {reason}"));
        return Ok(false);
    }
    if allows && let Some(topic) = topics.own.iter().find(|topic| covers(binding, topic)) {
        let reason = format!("`{binding}` would open topic {topic}, which is not from the source");
        bail!(Conflict::Acls(reason));
    }
    if allows && let Some(topic) = topics.cut_over.iter().find(|topic| covers(binding, topic)) {
        clusters.reporter.notice(format!(
            "Skipped the ACL `{binding}`. It covers topic {topic}, which is cut over already, and \
             may have been revoked here."
        ));
        return Ok(false);
    }
    let writes = matches!(binding.entry.operation, Operation::Write | Operation::All);
    if allows && writes && covers(binding, MIRROR_JOURNAL) {
        clusters.reporter.notice(format!(
            "The ACL `{binding}` allows writes to {MIRROR_JOURNAL}, which the way back relies on."
        ));
    }
    if allows && binding.entry.host.contains('/') {
        clusters.reporter.notice(format!(
            "Esker takes the host in `{binding}` for a range of addresses, which the source may not."
        ));
    }
    Ok(true)
}

fn covers(Binding { pattern, .. }: &Binding, topic: &str) -> bool {
    pattern.resource_type == ResourceType::Topic
        && match pattern.pattern_type {
            PatternType::Literal => pattern.name == topic || pattern.name == WILDCARD,
            PatternType::Prefixed => topic.starts_with(&pattern.name),
        }
}

/// Kafka hands out no password hashes. A source that can't list its users has none to name.
async fn report_missing_users(clusters: &Clusters) {
    let (Ok(wanted), Ok(present)) = (clusters.source.users().await, clusters.target.users().await)
    else {
        return;
    };
    let missing: Vec<_> = wanted.into_keys().filter(|user| !present.contains_key(user)).collect();
    if !missing.is_empty() {
        let users = missing.join(", ");
        clusters
            .reporter
            .notice(format!("Passwords can't be copied, so create these users: {users}."));
    }
}
