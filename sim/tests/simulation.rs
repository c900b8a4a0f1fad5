//! The simulator, run as its user would run it. `.ci/run` has an optimised build do much more.

use std::process::Command;

fn simulate(arguments: &str) -> String {
    let output =
        Command::new(env!("CARGO_BIN_EXE_esker-sim")).args(arguments.split(' ')).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "esker-sim {arguments}\n{out}{error}");
    out
}

#[test]
fn seeds_pass() {
    assert!(simulate("run --seeds 4").starts_with("4 seeds passed"));
}

#[test]
fn a_run_has_the_chosen_number_of_nodes() {
    assert!(simulate("replay 0 --nodes 6").contains("Plan { nodes: 6,"));
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    let mut outcomes = Vec::new();
    for seed in 0..2 {
        let [first, second] = [(); 2].map(|()| simulate(&format!("replay {seed}")));
        first.lines().zip(second.lines()).for_each(|(first, second)| assert_eq!(first, second));
        // The last line has a checksum of every byte that was sent, which printing must not change.
        let outcome = simulate(&format!("replay {seed} --quiet"));
        assert!(
            first.ends_with(&outcome) && !outcomes.contains(&outcome),
            "seed {seed}: {outcome}"
        );
        outcomes.push(outcome);
    }
}
