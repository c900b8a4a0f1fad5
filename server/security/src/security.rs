//! What a node needs in order to authenticate and authorize its clients.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use esker_access::sasl::Mechanism;
use esker_access::token::Expected;
use esker_access::{Actor, Secret, principal_of};
use esker_cluster::Cluster;
use prometheus_client::metrics::counter::Counter;

use crate::audit::AuditLog;
use crate::keyring::Keyring;
use crate::meters::Meters;
use crate::passwords::Passwords;
use crate::principal::Principal;

const ANONYMOUS: &str = "ANONYMOUS";

#[derive(Clone, Default)]
pub struct SecurityConfig {
    /// The mechanisms that the SASL listeners offer.
    pub mechanisms: Vec<Mechanism>,
    /// Principals that no ACL binds.
    pub super_users: Vec<String>,
    /// The name and password of an administrator to create if the cluster has no ACLs.
    pub first_admin: Option<(String, Secret)>,
    /// Where the issuer's keys are, as a path or an HTTP URL, and what a token must say.
    pub tokens: Option<(String, Expected)>,
    /// After this long, a client has to log in again.
    pub session_time_max: Option<Duration>,
}

pub struct Security {
    pub(crate) cluster: Arc<Cluster>,
    pub config: SecurityConfig,
    /// Whether ACLs are in force.
    pub controls_access: bool,
    pub audit: AuditLog,
    pub failed_logins: Counter,
    pub denials: Counter,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) meters: Meters,
    pub(crate) passwords: Passwords,
}

impl Security {
    pub fn new(
        cluster: Arc<Cluster>,
        config: SecurityConfig,
        controls_access: bool,
    ) -> Arc<Security> {
        Arc::new(Security {
            cluster,
            config,
            controls_access,
            audit: AuditLog::default(),
            failed_logins: Counter::default(),
            denials: Counter::default(),
            keyring: Arc::default(),
            meters: Meters::default(),
            passwords: Passwords::default(),
        })
    }

    /// With no `user`, the principal is anonymous.
    pub fn principal(&self, user: Option<&str>, address: IpAddr) -> Principal {
        let principal = principal_of(user.unwrap_or(ANONYMOUS));
        let is_restricted = self.controls_access && !self.config.super_users.contains(&principal);
        let actor = Actor { principal, address: address.to_canonical() };
        Principal { actor, is_restricted, serial: None, expires: None }
    }

    /// The principal that has this [`Principal::signature`], unless its user has been removed.
    pub fn recall(&self, signature: &str) -> Option<Principal> {
        let [serial, address, name] = Vec::from_iter(signature.rsplitn(3, ' ')).try_into().ok()?;
        let principal = self.principal(Some(name.split_once(':')?.1), address.parse().ok()?);
        Some(Principal { serial: serial.parse().ok(), ..principal })
            .filter(|it| !self.is_removed(it))
    }

    /// Whether the user that the principal logged in as has been removed since.
    pub fn is_removed(&self, principal: &Principal) -> bool {
        let serial_now =
            || self.cluster.catalog().access.users.get(principal.user()).map(|it| it.serial);
        principal.serial.is_some() && principal.serial != serial_now()
    }
}
