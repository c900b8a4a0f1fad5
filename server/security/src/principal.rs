//! Who sent a request.

use std::net::IpAddr;

use esker_access::Actor;
use tokio::time::Instant;

#[derive(Clone, Debug)]
pub struct Principal {
    pub actor: Actor,
    /// Whether ACLs apply to this principal.
    pub is_restricted: bool,
    /// The serial of the stored user, if the client logged in with a password.
    pub(crate) serial: Option<u64>,
    pub expires: Option<Instant>,
}

impl Principal {
    /// The principal for work that a node does on its own initiative.
    pub fn node() -> Principal {
        let actor = Actor { principal: "Node:".into(), address: IpAddr::from([0; 4]) };
        Principal { actor, is_restricted: false, serial: None, expires: None }
    }

    pub fn user(&self) -> &str {
        self.actor.principal.split_once(':').unwrap_or_default().1
    }

    /// Identifies the principal to `Security::recall`, for work that continues after the client has
    /// left.
    pub fn signature(&self) -> String {
        let serial = self.serial.map_or("-".to_owned(), |it| it.to_string());
        format!("{} {} {serial}", self.actor.principal, self.actor.address)
    }
}
