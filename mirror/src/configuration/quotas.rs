//! The source's quotas.

use anyhow::Result;
use esker_access::quota::{Entity, Flow, Scope};

use super::settings::{Owner, is_denied};
use crate::clusters::Clusters;

pub async fn plan(clusters: &Clusters) -> Result<Vec<(Entity, Flow, u64)>> {
    let Clusters { source, target, reporter, .. } = clusters;
    let quotas = match source.quotas().await {
        Err(error) if is_denied(&error) => {
            reporter.notice(format!("Quotas are not copied, as they can't be read: {error}."));
            return Ok(Vec::new());
        }
        quotas => quotas?,
    };
    let (present, mut plan) = (target.quotas().await?, Vec::new());
    for (entity, rates) in quotas {
        let owner = Owner { name: format!("Quota of {}", name(&entity)), reporter };
        for (key, rate) in rates {
            let skip = |reason: &str| owner.skip(&key, &rate.to_string(), reason);
            match (key.parse(), present.get(&entity).and_then(|rates| rates.get(&key))) {
                (Err(_), _) => skip("Esker has no such quota"),
                (Ok(flow), None) => plan.push((entity.clone(), flow, rate)),
                (_, Some(own)) if *own != rate => skip(&format!("It is already set to {own} here")),
                _ => {}
            }
        }
    }
    Ok(plan)
}

pub fn name(entity: &Entity) -> String {
    let parts = [("user", &entity.user), ("client id", &entity.client_id)];
    let parts = parts.into_iter().filter_map(|(kind, scope)| match scope {
        Scope::Named(name) => Some(format!("{kind} {name:?}")),
        Scope::Default => Some(format!("each {kind}")),
        Scope::Unnamed => None,
    });
    // Kafka's only other kind of entity.
    parts
        .reduce(|user, client| format!("{user} with {client}"))
        .unwrap_or("IP addresses".to_owned())
}
