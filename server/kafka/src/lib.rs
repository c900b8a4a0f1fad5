//! The Kafka listener: connections, and the two APIs that carry records. `esker_kafka_control` serves
//! all other APIs.
//!
//! | Module | Job |
//! |---|---|
//! | `connection` | reading requests and writing responses, within limits |
//! | `large_request`, `starvation` | keeping one client from holding up the others |
//! | `dispatch` | from a request to its handler |
//! | `produce`, `fetch` | the handlers |
//! | `guard` | the permissions that they need |
//! | `server`, `first_batches` | what a node and a connection remember |

mod connection;
mod dispatch;
mod fetch;
mod first_batches;
mod guard;
mod large_request;
mod produce;
mod server;
mod starvation;

pub use esker_kafka_control::{Broker, BrokerConfig, Endpoint, register_calls};
pub use server::KafkaServer;
