//! The HTTP listener: the JSON API, the console, and the pages for probes and for Prometheus.
//!
//! | Module | Job |
//! |---|---|
//! | `listener`, `body`, `guard` | connections, memory, and requests from foreign web pages |
//! | `routes`, `route`, `permit` | every route, and the permission that it needs |
//! | `openapi` | the test that generates `openapi.json` from the routes |
//! | `records`, `topics`, `queues`, `monitoring`, `console` | the handlers |

mod backend;
mod body;
mod console;
mod error;
mod guard;
mod listener;
mod monitoring;
#[cfg(test)]
mod openapi;
mod permit;
mod queues;
mod records;
mod route;
mod routes;
mod topics;

pub use backend::{Backend, HttpConfig, ReadyBackend};
pub use routes::listen;
