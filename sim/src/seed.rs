//! Runs one seed. It takes a whole process, since Tokio seeds its runtimes from a global counter,
//! and a crashed node leaves memory behind.

use std::io::Write;

use clap::ValueEnum;
use esker_host::rig::Rig;
use rustix::process::{Resource, Rlimit, setrlimit};
use tracing_subscriber::filter::Targets;

use crate::bugs::Bug;
use crate::plan::{DRAWN_NODES_MAX, Plan};
use crate::{rng, scenario, timeline, trace};

/// A task that never yields stops simulated time, so only this CPU limit can end the run. A
/// chosen cluster gets it once for each five of its nodes.
const CPU_SECONDS_MAX: u64 = 120;
/// Unoptimised futures need a large stack.
const STACK_BYTES: usize = 64 << 20;

pub struct Run {
    pub seed: u64,
    /// Replaces the number of nodes that the seed would draw.
    pub nodes: Option<u8>,
    /// The bug that the plan is bent for, and whether it is planted.
    pub hunt: Option<(&'static Bug, bool)>,
    pub is_printed: bool,
    pub libraries: Targets,
}

/// The last line printed is `passed CHECKSUM MILLISECONDS STATE...`. A failure exits with 1, and
/// its reason is on standard error.
pub fn run(run: Run) -> anyhow::Result<()> {
    let shares = run.nodes.map_or(1, |nodes| nodes.div_ceil(DRAWN_NODES_MAX));
    let cpu_seconds = Some(CPU_SECONDS_MAX * u64::from(shares));
    setrlimit(Resource::Cpu, Rlimit { current: cpu_seconds, maximum: cpu_seconds }).ok();
    std::panic::set_hook(Box::new(|panic| {
        let (words, place) = (panic.payload_as_str().unwrap_or("a panic"), panic.location());
        let place = place.map(|it| format!(" ({}:{})", it.file(), it.line())).unwrap_or_default();
        writeln!(
            std::io::stderr(),
            "{}",
            trace::stamped(format_args!("{words}{place}")).trim_start()
        )
        .ok();
        if std::env::var_os("RUST_BACKTRACE").is_some_and(|it| it == "full") {
            eprintln!("{}", std::backtrace::Backtrace::force_capture());
        }
        std::process::exit(1);
    }));
    // A new thread's hash maps don't depend on how many the arguments' parser has made.
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(|| simulate(run))?;
    thread.join().map_err(|_| anyhow::anyhow!("the simulation has panicked"))
}

fn simulate(Run { seed, nodes, hunt, is_printed, libraries }: Run) {
    trace::begin(is_printed, libraries);
    rng::seed(seed);
    let mut plan = Plan::draw(hunt.map(|(bug, _)| bug.faults), nodes);
    hunt.inspect(|(bug, _)| (bug.adjust)(&mut plan));
    let bug = hunt.filter(|(_, is_planted)| *is_planted).map(|(bug, _)| bug.name);
    Rig { bug, shrinks_limits: plan.shrinks_limits }.install();
    std::mem::forget(scenario::run(plan));

    let (checksum, reached) = trace::end();
    let states = reached
        .iter()
        .filter_map(|state| Some(format!(" {}", state.to_possible_value()?.get_name())));
    println!("passed {checksum:08x} {}{}", timeline::now(), states.collect::<String>());
    // What is left on the timeline can't be dropped with the thread's other variables.
    std::process::exit(0)
}
