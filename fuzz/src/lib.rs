//! Fuzz targets. Each feeds its input to production code, which must neither panic, hang nor take
//! memory without bound. `fuzz/run` drives them with libFuzzer, and the tests replay its findings.

mod batches;
mod encode;
mod forge;
mod fragments;
mod logins;
mod manifests;
mod node;
mod peers;
mod pipes;
mod requests;
mod segments;
mod tails;

pub use node::retire;

pub struct Target {
    pub name: &'static str,
    /// Says whether the input was accepted.
    pub run: fn(&[u8]) -> bool,
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub static TARGETS: [Target; 8] = [
    Target { name: "requests", run: requests::run, seeds: requests::seeds },
    Target { name: "logins", run: logins::run, seeds: logins::seeds },
    Target { name: "batches", run: batches::run, seeds: batches::seeds },
    Target { name: "peers", run: peers::run, seeds: peers::seeds },
    Target { name: "segments", run: segments::run, seeds: segments::seeds },
    Target { name: "fragments", run: fragments::run, seeds: fragments::seeds },
    Target { name: "manifests", run: manifests::run, seeds: manifests::seeds },
    Target { name: "tails", run: tails::run, seeds: tails::seeds },
];
