//! libFuzzer around the target that `ESKER_FUZZ_TARGET` names. Its seeds go into `corpus`.

#![no_main]

use std::sync::LazyLock;

use esker_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("ESKER_FUZZ_TARGET").expect("fuzz/run names the target");
    TARGETS.iter().find(|target| target.name == name).expect("there is such a target")
});

fn sow() {
    for (number, seed) in (TARGET.seeds)().iter().enumerate() {
        std::fs::write(format!("corpus/seed-{number}"), seed).expect("fuzz/run makes the corpus");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(), |input: &[u8]| {
    (TARGET.run)(input);
});
