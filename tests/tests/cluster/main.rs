//! Clusters of real `esker` processes on MinIO, with a switchboard between them.
//!
//! A test tells its story on stderr, which `--nocapture` shows as it happens. A wait that fails says
//! what it saw last, and each process then shows the end of its log.

mod caching;
mod catching_up;
mod checker;
mod cluster;
mod disks;
mod faults;
mod forming;
mod load;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/log.rs"]
mod log;
mod majority;
mod names;
mod operating;
mod panics;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/program.rs"]
mod program;
mod pulse;
mod racks;
mod replicas;
mod rollback;
mod rover;
mod sectors;
mod shim;
mod soak;
mod stock;
mod streams;
mod switchboard;
mod syncs;
mod transactions;
mod wait;
