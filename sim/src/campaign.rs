//! Runs many seeds, each in a process of its own, and sums them up.

use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use parking_lot::Mutex;

use crate::bugs::Bug;
use crate::rare::Rare;

/// How many seeds a hunt may take.
const HUNT_SEEDS_MAX: u64 = 500;

#[derive(Default)]
struct Tally {
    passed: u64,
    failed: u64,
    simulated_ms: u64,
    reached: BTreeMap<String, u64>,
}

/// The words after `passed`, or why the seed failed.
fn replay(seed: u64, flags: &[&str]) -> Result<Result<String, String>> {
    // This is the running program, even if it has been built again since.
    let output = Command::new("/proc/self/exe")
        .args(["replay", &seed.to_string(), "--quiet"])
        .args(flags)
        .output();
    let output = output.context("can't start a process")?;
    let (out, error) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    Ok(match out.strip_prefix("passed ") {
        Some(words) if output.status.success() => Ok(words.trim().to_owned()),
        _ if error.is_empty() => Err(format!("it was ended by {}", output.status)),
        _ => Err(error.trim().to_owned()),
    })
}

/// Runs `work` on each of `items`, `jobs` at a time.
fn in_parallel<T>(
    jobs: usize,
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let items = Mutex::new(items);
    let job = || std::iter::from_fn(|| items.lock().next()).try_for_each(&work);
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..jobs).map(|_| scope.spawn(job)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a job does not panic"))
    })
}

pub fn run(
    seeds: Range<u64>,
    time_max: Option<Duration>,
    nodes: Option<u8>,
    jobs: usize,
) -> Result<()> {
    let nodes_flag = nodes.map(|nodes| format!("--nodes={nodes}"));
    let flags = Vec::from_iter(nodes_flag.as_deref());
    let (began, tally) = (Instant::now(), Mutex::new(Tally::default()));
    let in_time = seeds.clone().take_while(|_| time_max.is_none_or(|max| began.elapsed() < max));
    in_parallel(jobs, in_time, |seed| {
        let outcome = replay(seed, &flags)?;
        let mut tally = tally.lock();
        match outcome {
            Ok(words) => {
                let mut words = words.split(' ').skip(1);
                tally.passed += 1;
                tally.simulated_ms += words.next().unwrap_or_default().parse::<u64>()?;
                words.for_each(|state| *tally.reached.entry(state.to_owned()).or_default() += 1);
            }
            Err(reason) => {
                tally.failed += 1;
                println!("seed {seed} failed: {reason}");
            }
        }
        Ok(())
    })?;
    let Tally { passed, failed, simulated_ms, reached } = tally.into_inner();
    println!(
        "{passed} seeds passed and {failed} failed, from seed {} on: {} s of simulated time in {} s\n\n  Seeds  State",
        seeds.start,
        simulated_ms / 1000,
        began.elapsed().as_secs()
    );
    for state in Rare::value_variants().iter().filter_map(Rare::to_possible_value) {
        let count = reached.get(state.get_name()).unwrap_or(&0);
        println!("{count:7}  {}", state.get_help().cloned().unwrap_or_default());
    }
    if failed > 0 {
        let arguments = [&["SEED"][..], &flags[..]].concat().join(" ");
        bail!("to see what happened in a seed, run `sim/run replay {arguments}`");
    }
    Ok(())
}

/// A bug is caught by a seed that fails with it, and passes without it.
pub fn hunt(bugs: &[&'static Bug], jobs: usize) -> Result<()> {
    in_parallel(jobs, bugs.iter(), |Bug { name, .. }| {
        for seed in 0..HUNT_SEEDS_MAX {
            let Err(reason) = replay(seed, &["--bug", name])? else { continue };
            if let Err(reason) = replay(seed, &["--bug", name, "--unplanted"])? {
                bail!("seed {seed} fails with `--bug {name} --unplanted`: {reason}");
            }
            println!("{name} is caught by seed {seed}: {reason}");
            return Ok(());
        }
        bail!("{name} is not caught in {HUNT_SEEDS_MAX} seeds")
    })
}
