//! The Kafka listener: connections, and a handler for each API.
//!
//! | Module | Job |
//! |---|---|
//! | `connection`, `session`, `memory` | reading requests and writing responses, within limits |
//! | `dispatch` | from a request to its handler |
//! | `guard` | the permission that each API needs |
//! | `api` | the handlers |

mod api;
mod broker;
mod connection;
mod dispatch;
mod first_batches;
mod guard;
mod memory;
mod requests;
mod responses;
mod sasl_state;
mod session;
mod share_sessions;

pub use api::forwarded_offsets::register_calls;
pub use broker::{Broker, BrokerConfig, Endpoint};
