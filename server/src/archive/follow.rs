//! A read-only node's topics, users and ACLs, copied from the catalog that another cluster publishes.
//!
//! Users lie under `secrets/`. Only a node that takes passwords reads them.

use std::sync::Arc;
use std::time::Duration;

use esker_access::sasl::Mechanism;
use esker_coordinator::catalog::Command;

use super::{Archive, read_catalog, read_public_catalog, unused};
use crate::Error;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(2);

/// The catalog that was last copied.
#[derive(Default)]
pub struct Followed {
    /// Its generation and version.
    revision: Option<(u32, u64)>,
    /// The node needs its users, and could not read them.
    lacks_users: bool,
}

pub async fn run(node: Arc<Node>, archive: Arc<Archive>, mut followed: Followed) {
    let mut was_well = true;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let outcome = step(&node, &archive, &mut followed).await;
        if let (true, Err(error)) = (std::mem::replace(&mut was_well, outcome.is_ok()), outcome) {
            tracing::warn!("can't follow the bucket's catalog: {error}");
        }
    }
}

pub async fn step(node: &Node, archive: &Archive, followed: &mut Followed) -> Result<(), Error> {
    let bucket = archive.bucket();
    let mut published = read_public_catalog(bucket).await?.ok_or_else(|| unused(&bucket.store))?;
    let is_new = Some(published.revision) > followed.revision;
    if !is_new && !followed.lacks_users {
        return Ok(());
    }
    let mut lacks_users = false;
    if published.lacks_secrets && takes_passwords(node) {
        match read_catalog(bucket).await {
            Ok(whole) => published = whole.ok_or_else(|| unused(&bucket.store))?,
            Err(error @ esker_tiering::Error::Unavailable(_)) => return Err(error.into()),
            Err(_) if !is_new => return Ok(()),
            // The users that the node has may have been removed since, so it drops them.
            Err(error) => {
                lacks_users = true;
                if !followed.lacks_users {
                    tracing::warn!(
                        "nobody can log in with a password until this node can read secrets/ in \
                         the store: {error}"
                    );
                }
            }
        }
    }
    let catalog = published.catalog;
    let follow =
        Command::Follow { topics: catalog.topics, node: node.id(), access: catalog.access };
    node.cluster.submit(&follow).await.map_err(|failure| Error(failure.to_string()))?;
    *followed = Followed { revision: Some(published.revision), lacks_users };
    Ok(())
}

fn takes_passwords(node: &Node) -> bool {
    node.config.endpoints().any(|endpoint| endpoint.sasl)
        && node.config.security.mechanisms.iter().any(|it| *it != Mechanism::OauthBearer)
}
