//! The inputs and outputs of one step of the coordinator.

use esker_access::Actor;
use esker_metadata::catalog::Catalog;
use kafka_protocol::ResponseError;

use crate::limits::Limits;
use crate::message::request::Response;
use esker_coordinator_state::change::Change;
use esker_coordinator_state::require;
use esker_coordinator_state::shard::CoordinatorState;
use esker_coordinator_state::transaction::Ending;

/// Timeouts run on the monotonic clock. Only what outlives a leader uses the time of day.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub monotonic_ms: u64,
    /// For times that are stored. It may be ahead of the true time.
    pub wall_ms: i64,
    /// For deciding that a stored time is long enough ago. It may be behind the true time.
    pub expiry_ms: i64,
}

/// The caller's id for a request. It comes back with the reply.
pub type Ticket = u64;

/// What comes with a request.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub ticket: Ticket,
    pub version: i16,
    pub client_id: &'a str,
    /// As DescribeGroups shows it. Kafka writes `/127.0.0.1`.
    pub client_host: &'a str,
    /// The principal that sent the request, or `None` if it may do everything.
    pub restricted: Option<&'a Actor>,
    /// Random bits, new for each call. A new member's id is made from them.
    pub random: u128,
}

#[derive(Debug, Default)]
#[must_use]
pub struct Step {
    pub changes: Vec<Change>,
    pub replies: Vec<(Ticket, Response)>,
    pub endings: Vec<Ending>,
}

/// The step that is being built, and what the state machines may read while they build it.
pub(crate) struct Context<'a> {
    pub now: Now,
    pub limits: &'a Limits,
    pub catalog: &'a Catalog,
    /// This copy is ahead of the replicated state by the changes that have yet to commit.
    pub state: &'a mut CoordinatorState,
    pub step: Step,
}

impl Context<'_> {
    pub(crate) fn record(&mut self, change: Change) {
        self.state.apply(change.clone());
        self.step.changes.push(change);
    }

    pub(crate) fn reply(&mut self, ticket: Ticket, response: impl Into<Response>) {
        self.step.replies.push((ticket, response.into()));
    }

    pub(crate) fn after(&self, delay_ms: u64) -> u64 {
        self.now.monotonic_ms.saturating_add(delay_ms)
    }

    /// A catalog older than the offsets would make their topics look deleted.
    pub(crate) fn check_catalog(&self) -> Result<(), ResponseError> {
        let current = self.catalog.version >= self.state.catalog_version;
        require(current, ResponseError::CoordinatorLoadInProgress)
    }
}
