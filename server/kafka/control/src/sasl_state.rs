//! How far a connection's SASL login has come.

use esker_access::sasl::Mechanism;
use esker_access::scram::ServerExchange;

pub enum SaslState {
    /// The listener has no SASL.
    Off,
    Resting,
    Exchanging {
        mechanism: Mechanism,
        is_bare: bool,
        challenge: Option<Box<ServerExchange>>,
    },
    Failed,
}

impl SaslState {
    pub fn new(is_on: bool) -> SaslState {
        if is_on { SaslState::Resting } else { SaslState::Off }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self, SaslState::Exchanging { .. })
    }

    pub fn expects_bare_message(&self) -> bool {
        matches!(self, SaslState::Exchanging { is_bare: true, .. })
    }

    pub fn has_failed(&self) -> bool {
        matches!(self, SaslState::Failed)
    }
}
