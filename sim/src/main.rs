//! Runs whole clusters of the production server, with clients and an object store, on one thread
//! and on simulated time. A seed decides everything, so whatever goes wrong can be replayed.
//!
//! | Module | Job |
//! |---|---|
//! | `plan`, `topic`, `faults`, `nemesis`, `scenario` | what a seed draws, the faults, their injection, and the phases of a run |
//! | `world`, `timeline`, `clock`, `rng` | hosts, network and store, and their time and randomness |
//! | `clients`, `checker` | who uses the cluster, and what their answers must satisfy |
//! | `bugs` | mistakes to plant, which check the checker |
//! | `seed`, `campaign`, `trace`, `rare` | one run, many runs, and what is reported of them |

mod bugs;
mod campaign;
mod checker;
mod clients;
mod clock;
mod faults;
mod nemesis;
mod plan;
mod rare;
mod rng;
mod scenario;
mod seed;
mod timeline;
mod topic;
mod trace;
mod world;

use std::num::NonZero;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tracing_subscriber::filter::Targets;

use bugs::{BUGS, Bug};

/// Esker's simulator
#[derive(Parser)]
#[expect(clippy::large_enum_variant, reason = "there is only ever one")]
enum Command {
    /// Runs seed after seed, and reports the failures and the rare states that were reached
    Run {
        /// The first seed
        #[arg(long, default_value_t = 0)]
        from: u64,
        /// Stops after this many seeds
        #[arg(long, required_unless_present = "time")]
        seeds: Option<u64>,
        /// Starts no seed after this long, such as `8h`
        #[arg(long, value_parser = humantime::parse_duration)]
        time: Option<Duration>,
        /// Starts each cluster with this many nodes, in place of the one to five that its seed draws
        #[arg(long, value_parser = nodes())]
        nodes: Option<u8>,
        #[command(flatten)]
        jobs: Jobs,
    },
    /// Runs one seed, and prints all that happens
    Replay {
        seed: u64,
        /// Starts the cluster with this many nodes, as `run` does
        #[arg(long, value_parser = nodes(), conflicts_with = "bug")]
        nodes: Option<u8>,
        /// Plants this bug, as `hunt` does
        #[arg(long, value_parser = bug())]
        bug: Option<&'static Bug>,
        /// Injects the faults that provoke the bug, but leaves the code as it is
        #[arg(long, requires = "bug")]
        unplanted: bool,
        /// Prints only the outcome
        #[arg(long)]
        quiet: bool,
        /// Prints these logs of libraries too, such as `openraft=info`
        #[arg(long, default_value = "off")]
        log: Targets,
    },
    /// Plants each bug in turn, and looks for a seed that catches it
    Hunt {
        /// The default is all of them
        #[arg(value_parser = bug())]
        bugs: Vec<&'static Bug>,
        #[command(flatten)]
        jobs: Jobs,
    },
}

#[derive(clap::Args)]
struct Jobs {
    /// How many seeds run at once. The default is one for each core
    #[arg(long)]
    jobs: Option<NonZero<usize>>,
}

impl Jobs {
    fn count(self) -> usize {
        self.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get)
    }
}

fn nodes() -> impl TypedValueParser<Value = u8> {
    clap::value_parser!(u8).range(3..=i64::from(plan::NODES_MAX))
}

fn bug() -> impl TypedValueParser<Value = &'static Bug> {
    let names = PossibleValuesParser::new(BUGS.iter().map(|bug| bug.name));
    names.try_map(|name| BUGS.iter().find(|bug| bug.name == name).ok_or("there is no such bug"))
}

fn main() -> Result<()> {
    ensure!(esker_host::rig::CAN_BE_RIGGED, "a release build can't be simulated: use `sim/run`");
    match Command::parse() {
        Command::Run { from, seeds, time, nodes, jobs } => {
            let seeds = from..from.saturating_add(seeds.unwrap_or(u64::MAX));
            campaign::run(seeds, time, nodes, jobs.count())
        }
        Command::Replay { seed, nodes, bug, unplanted, quiet, log } => {
            let hunt = bug.map(|bug| (bug, !unplanted));
            seed::run(seed::Run { seed, nodes, hunt, is_printed: !quiet, libraries: log })
        }
        Command::Hunt { bugs, jobs } if bugs.is_empty() => {
            campaign::hunt(&Vec::from_iter(BUGS), jobs.count())
        }
        Command::Hunt { bugs, jobs } => campaign::hunt(&bugs, jobs.count()),
    }
}
