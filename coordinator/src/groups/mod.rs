//! Consumer groups and their offsets, in the classic protocol and in the consumer protocol.

mod capacity;
pub(crate) mod consumers;
pub(crate) mod deleted_topics;
pub(crate) mod describe;
pub(crate) mod embedded;
mod expiry;
pub(crate) mod group;
pub(crate) mod join;
pub(crate) mod markers;
mod members;
mod name_counts;
pub(crate) mod offset_fetch;
pub(crate) mod offsets;
mod pattern;
pub(crate) mod responses;
pub(crate) mod session;
pub(crate) mod table;

pub use pattern::Pattern;

pub use esker_coordinator_state::consumer::{Assignor, Consumer, Membership, Subscription};
pub use esker_coordinator_state::generation::{Generation, MemberAssignment, MemberProfile};
pub use esker_coordinator_state::offsets::Committed;
