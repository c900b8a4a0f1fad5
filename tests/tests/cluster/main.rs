//! Clusters of real `esker` processes on MinIO, with a proxy (`PeerProxy`) that can partition
//! them.
//!
//! A test logs its steps to stderr, which `--nocapture` shows as they happen. A wait that fails
//! says what it saw last, and each process then shows the end of its log.

mod aborts;
mod caching;
mod catching_up;
mod checker;
mod cluster;
mod compaction;
mod disks;
mod dormancy;
mod faults;
mod fetch_sessions;
mod five_nodes;
mod forming;
mod full_disks;
mod heartbeats;
mod large_shard;
mod load;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/log.rs"]
mod log;
mod majority;
mod mappings;
mod offset_fetch;
mod operating;
mod panics;
mod peer_proxy;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/program.rs"]
mod program;
#[path = "../end_to_end/quiet_session.rs"]
mod quiet_session;
mod racks;
mod replicas;
mod restart;
mod rollback;
mod rotating_client;
mod sectors;
mod shim;
mod slow_disk;
mod slow_dns;
mod soak;
mod stock;
mod streams;
mod syncs;
#[path = "../end_to_end/formats/pinned/transactional_producer.rs"]
mod transactional_producer;
mod transactions;
mod two_replicas;
mod wait;
