//! The `esker` binary: the server, and the commands that talk to it.

mod acl;
mod bench;
mod bootstrap;
mod cluster;
mod cluster_settings;
mod consume;
mod demo;
mod doctor;
mod dump;
mod failure;
mod filter;
mod flag_names;
mod group;
mod inspect;
mod lag;
mod lines;
mod load;
mod manual;
mod mirror;
mod output;
mod position;
mod produce;
mod progress;
mod queue;
mod quota;
mod replay;
mod restart;
mod restore;
mod selection;
mod serve;
mod signals;
mod store;
mod tier;
mod topic;
mod undo;
mod user;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// A log server for Kafka clients that keeps its history in an object store.
#[derive(Parser)]
#[command(name = "esker", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node
    Serve(Box<serve::Args>),
    /// Create, inspect, change and delete topics
    Topic(topic::Args),
    /// Write each line of standard input as a record
    Produce(produce::Args),
    /// Print a topic's records, one a line
    Consume(consume::Args),
    /// Write a topic's records to a file, exactly
    Dump(dump::Args),
    /// Write a file's records to a topic, resuming where an earlier run stopped
    Load(load::Args),
    /// Decode a segment, a fragment or a manifest, with no server
    Inspect(inspect::Args),
    /// Print a topic's records from the object store, with no server
    Replay(replay::Args),
    /// Rebuild a lost cluster from its object store
    Restore(restore::Args),
    /// Copy a live Kafka cluster, with its offsets, and cut over from it
    Mirror(mirror::Args),
    /// Inspect, move and delete consumer groups
    Group(group::Args),
    /// Make, inspect and work on queues
    Queue(Box<queue::Args>),
    /// Inspect, flush, verify and sweep the object store
    Tier(tier::Args),
    /// Inspect the nodes, and move partitions between them
    Cluster(cluster::Args),
    /// List, make and delete users
    User(user::Args),
    /// List, add and remove ACLs
    Acl(acl::Args),
    /// Limit how fast clients write and read
    Quota(quota::Args),
    /// Find what is wrong with a cluster or an object store, and what to do next
    Doctor(doctor::Args),
    /// Measure the throughput and latency of Esker or Apache Kafka
    Bench(Box<bench::Args>),
    /// Watch Esker work, with nothing to set up
    Demo(demo::Args),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man {
        /// Write one for each command here instead
        directory: Option<std::path::PathBuf>,
    },
    /// Print the flags and settings, as Markdown
    #[command(hide = true)]
    Reference,
}

fn main() -> ExitCode {
    esker_types::NodeOption::set_spelling(flag_names::flag_of);
    let result = parse().and_then(run);
    result.map_or_else(|error| failure::report(&error), |()| ExitCode::SUCCESS)
}

fn parse() -> Result<Command> {
    let command = Arguments::parse().command;
    let Command::Serve(args) = &command else { return Ok(command) };
    let Some(path) = &args.config else { return Ok(command) };
    let mut outcome = Ok(());
    let parser = Arguments::command().mut_subcommand("serve", |serve| {
        serve::with_defaults_from(path, serve.clone())
            .map_err(|error| outcome = Err(error))
            .unwrap_or(serve)
    });
    outcome?;
    Ok(Arguments::from_arg_matches(&parser.get_matches())?.command)
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(args) => serve::run(*args),
        Command::Restore(args) => block_on(restore::run(args)),
        Command::Topic(args) => block_on(topic::run(args)),
        Command::Produce(args) => block_on(produce::run(args)),
        Command::Consume(args) => block_on_with_worker(consume::run(args)),
        Command::Dump(args) => block_on_with_worker(dump::run(args)),
        Command::Load(args) => block_on_with_worker(load::run(args)),
        Command::Inspect(args) => inspect::run(args),
        Command::Completions { shell } => manual::completions(Arguments::command(), shell),
        Command::Man { directory } => manual::man(Arguments::command(), directory.as_deref()),
        Command::Reference => manual::reference(&Arguments::command()),
        Command::Replay(args) => block_on_with_worker(replay::run(args)),
        Command::Mirror(args) => block_on_with_worker(mirror::run(args)),
        Command::Group(args) => block_on(group::run(args)),
        Command::Queue(args) => block_on(queue::run(*args)),
        Command::Tier(args) => block_on(tier::run(args)),
        Command::Cluster(args) => block_on(cluster::run(args)),
        Command::User(args) => block_on(user::run(args)),
        Command::Acl(args) => block_on(acl::run(args)),
        Command::Quota(args) => block_on(quota::run(args)),
        Command::Doctor(args) => block_on(doctor::run(args)),
        Command::Bench(args) => block_on(bench::run(*args)),
        Command::Demo(args) => block_on_with_worker(demo::run(args)),
    }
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
    Arguments::command().debug_assert();
}

#[test]
fn every_option_is_a_flag() {
    use esker_types::NodeOption;
    use strum::IntoEnumIterator;

    let program = Arguments::command();
    let commands = [&["serve"][..], &["restore"], &["mirror"], &["queue", "peek"]].map(|names| {
        names.iter().fold(&program, |command, name| command.find_subcommand(name).unwrap())
    });
    let arguments = commands.iter().flat_map(|command| command.get_arguments());
    let flags: Vec<_> = arguments.filter_map(|it| Some(format!("--{}", it.get_long()?))).collect();
    for option in NodeOption::iter() {
        assert!(flags.iter().any(|flag| flag == flag_names::flag_of(option)), "{option:?}");
    }
}
