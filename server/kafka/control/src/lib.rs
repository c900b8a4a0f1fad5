//! Kafka's APIs other than Produce and Fetch: logins, metadata, groups, transactions and admin.
//!
//! | Module | Job |
//! |---|---|
//! | `dispatch` | from a request to its handler |
//! | [`guard`] | the permission that each API needs |
//! | `api` | the handlers |
//! | `cost`, `decoded_memory`, `fan_out`, `response_room` | bounds on the work and memory of a request |
//! | `broker`, `session`, `memory` | what a node and a connection remember |

mod api;
mod broker;
mod cost;
mod decoded_memory;
mod dispatch;
mod fan_out;
pub mod guard;
mod memory;
mod requests;
mod response_room;
pub mod responses;
mod sasl_state;
mod session;
mod share_sessions;

pub use api::forwarded_offsets::register_calls;
pub use api::offsets_topic;
pub use api::transactions::is_passing;
pub use broker::{Broker, BrokerConfig, Endpoint};
pub use cost::Cost;
pub use decoded_memory::{DecodedMemory, MemoryShare};
pub use dispatch::{ConnectionError, begin, refuse};
pub use memory::Budget;
pub use session::{Caller, Pause, Session};
