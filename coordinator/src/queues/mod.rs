//! Work queues, which Kafka calls share groups.
//!
//! The coordinator leases offsets, and never sees a record. The requesting node reads the records,
//! and reports any offsets that hold nothing to deliver. A lease commits before a worker learns of
//! it, so tries are never undercounted, and a worker can still acknowledge after a failover.
//!
//! | Module | Job |
//! |---|---|
//! | `table` | the shard's queues, and the routing of requests |
//! | `leader`, `index` | what only the leader knows of a queue |
//! | `active` | one queue while a request acts on it |
//! | `answers` | remembered answers, so that a repeated request acts once |
//! | `lease`, `priority` | which records go to which worker |
//! | `settle`, `breaker` | what happens to a record after a try |
//! | `members` | Kafka's share consumers |
//! | `operate`, `report` | what operators and queue maintenance do and see |

mod active;
mod answers;
mod breaker;
mod index;
mod leader;
mod lease;
pub(crate) mod members;
mod operate;
mod priority;
mod report;
mod settle;
pub(crate) mod table;

pub use crate::message::queue::*;
pub use esker_coordinator_state::queue::*;
pub use esker_coordinator_state::queue_answers::*;
