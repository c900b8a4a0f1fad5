//! The security setup that runs once the catalog is current, before clients are let in.

use std::sync::Arc;
use std::time::Duration;

use esker_access::scram::{Credential, Hash};
use esker_access::{Change, random_word};
use esker_cluster::NodeError;
use esker_metadata::catalog::Command;
use esker_types::NodeOption::{AdminPasswordFile, Sasl, SuperUsers};
use tokio::time::sleep;

use crate::principal::Principal;
use crate::security::Security;

const RETRY: Duration = Duration::from_millis(100);

/// Gets the issuer's keys, and makes the first administrator. The catalog must be current.
pub async fn start_security(security: &Arc<Security>) -> Result<(), NodeError> {
    let config = &security.config;
    if let Some((source, _)) = &config.tokens {
        security.keyring.start(source.clone(), &security.cluster.tasks).await?;
    }
    if let Some((name, password)) =
        config.first_admin.as_ref().filter(|_| !security.cluster.config.read_only)
    {
        while security.cluster.catalog().access.acls.count() == 0 {
            let credentials = Hash::ALL.map(|hash| Credential::new(hash, password)).into();
            let first =
                Change::FirstAdmin { name: name.clone(), credentials, decoy_key: random_word() };
            if security
                .change_catalog(&Principal::node(), Command::Access(first), false)
                .await
                .is_err()
            {
                sleep(RETRY).await;
            }
        }
    }
    let has_acls = security.cluster.catalog().access.acls.count() > 0;
    if !security.controls_access && has_acls {
        tracing::warn!("the cluster has ACLs, which this node ignores: add {Sasl}");
    }
    if security.controls_access && !has_acls && config.super_users.is_empty() {
        let cause = format!(
            "nobody may do anything: name an administrator with {AdminPasswordFile} or \
                     {SuperUsers}"
        );
        match security.cluster.config.seeds.is_empty() {
            true => return Err(NodeError(cause)),
            // Another node may be about to create the administrator.
            false => tracing::warn!("{cause}"),
        }
    }
    Ok(())
}
