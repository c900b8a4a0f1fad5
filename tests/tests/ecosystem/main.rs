//! Outside software against three nodes on MinIO. `tests/ecosystem` installs the software, and runs
//! these scenarios.
//!
//! The quick scenarios belong to the end-to-end tests. They take their deployment from
//! `ESKER_TEST_SHAPE`, which the script sets to `cluster`.

#[expect(dead_code, reason = "the cluster tests use the rest")]
#[path = "../cluster/cluster.rs"]
mod cluster;
#[path = "../end_to_end/compacted_topics.rs"]
mod compacted_topics;
#[path = "../end_to_end/connect.rs"]
mod connect;
#[path = "../end_to_end/connect_worker.rs"]
mod connect_worker;
mod debezium;
mod flink;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/log.rs"]
mod log;
mod mirror_maker;
mod postgres;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/program.rs"]
mod program;
#[path = "../end_to_end/read.rs"]
mod read;
#[path = "../cluster/rotating_client.rs"]
mod rotating_client;
mod spark;
#[path = "../cluster/wait.rs"]
mod wait;
