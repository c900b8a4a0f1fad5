//! The `esker` binary: the server, and the commands that talk to it.

mod bench;
mod bootstrap;
mod cluster;
mod consume;
mod demo;
mod doctor;
mod failure;
mod group;
mod json_line;
mod output;
mod position;
mod produce;
mod progress;
mod replay;
mod selection;
mod signals;
mod tier;
mod topic;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// A log server for Kafka clients that keeps its history in an object store.
#[derive(Parser)]
#[command(name = "esker", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create, inspect, change and delete topics
    Topic(topic::Args),
    /// Write each line of standard input as a record
    Produce(produce::Args),
    /// Print a topic's records, one a line
    Consume(consume::Args),
    /// Print a topic's records from the object store, with no server
    Replay(replay::Args),
    /// Inspect, move and delete consumer groups
    Group(group::Args),
    /// Inspect, flush, verify and sweep the object store
    Tier(tier::Args),
    /// Inspect the nodes, and move partitions between them
    Cluster(cluster::Args),
    /// Check an object store's permissions and rules
    Doctor(doctor::Args),
    /// Measure the throughput and latency of Esker or Apache Kafka
    Bench(Box<bench::Args>),
    /// Watch Esker work, with nothing to set up
    Demo(demo::Args),
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Topic(args) => block_on(topic::run(args)),
        Command::Produce(args) => block_on(produce::run(args)),
        Command::Consume(args) => block_on_with_worker(consume::run(args)),
        Command::Replay(args) => block_on_with_worker(replay::run(args)),
        Command::Group(args) => block_on(group::run(args)),
        Command::Tier(args) => block_on(tier::run(args)),
        Command::Cluster(args) => block_on(cluster::run(args)),
        Command::Doctor(args) => block_on(doctor::run(args)),
        Command::Bench(args) => block_on(bench::run(*args)),
        Command::Demo(args) => block_on_with_worker(demo::run(args)),
    };
    result.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS)
}

fn block_on(command: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

/// The worker keeps sockets and heartbeats going while the command is busy, or blocked on a pipe.
fn block_on_with_worker(command: impl Future<Output = Result<()>>) -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(1).enable_all().build()?.block_on(command)
}

#[test]
fn the_flags_are_consistent() {
    <Arguments as clap::CommandFactory>::command().debug_assert();
}
