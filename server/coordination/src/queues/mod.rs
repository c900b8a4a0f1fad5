//! Work queues. A queue's coordinator, on its shard's leader, leases offsets. Any node can ask for
//! a lease, read the records from their partitions' leaders, and hand them to a worker.
//!
//! | Module | Job |
//! |---|---|
//! | `requests`, `request_ids` | asking a queue's coordinator, so that each request acts once |
//! | `delivery` | leasing and reading records for a worker |
//! | `commands`, `status`, `timestamps` | what HTTP and `esker queue` ask |
//! | `maintenance`, `feed` | what a shard's leader does for its queues by itself |
//! | `dead_letters`, `push`, `backpressure` | dead letters, webhooks, and holding producers back |

pub mod backpressure;
pub mod commands;
pub mod dead_letters;
pub mod delivery;
pub mod feed;
pub mod maintenance;
pub mod push;
pub mod request_ids;
pub mod requests;
pub mod status;
pub mod timestamps;
