//! How much to run, and on what.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::Range;
use std::time::Duration;

use bytesize::ByteSize;

use crate::servers::Product;

#[derive(clap::Args)]
pub struct Plan {
    /// How many times each figure is measured
    #[arg(long, value_name = "N", default_value = "5")]
    rounds: NonZeroU32,
    /// Leave Apache Kafka out
    #[arg(long)]
    without_kafka: bool,
    /// Leave Esker out of the rows that have both, to try Kafka's settings
    #[arg(long, conflicts_with = "without_kafka")]
    without_esker: bool,
    /// Divide sizes, counts and times by this, to try the scenarios quickly. No target is judged
    #[arg(long, value_name = "N", default_value = "1")]
    shrink: NonZeroU32,
}

impl Plan {
    pub fn products(&self) -> Vec<Product> {
        let all = [(Product::Esker, self.without_esker), (Product::Kafka, self.without_kafka)];
        all.into_iter().filter(|(_, left_out)| !left_out).map(|(product, _)| product).collect()
    }

    pub fn rounds(&self) -> Range<u32> {
        0..self.rounds.get()
    }

    /// The order in which the `sides` run, over all rounds. No side always goes first.
    pub fn turns(&self, sides: usize) -> impl Iterator<Item = usize> {
        let rounds = self.rounds().map(|round| round as usize);
        rounds.flat_map(move |round| (0..sides).map(move |turn| (round + turn) % sides))
    }

    pub fn is_shrunk(&self) -> bool {
        self.shrink.get() > 1
    }

    pub fn mib(&self, mib: u32) -> ByteSize {
        ByteSize::mib(self.count(mib) as u64)
    }

    pub fn count(&self, count: u32) -> i32 {
        count.div_ceil(self.shrink.get()) as i32
    }

    pub fn seconds(&self, seconds: u32) -> Duration {
        Duration::from_secs(self.count(seconds) as u64)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} round(s); a figure is the median, and then the range", self.rounds)?;
        if self.is_shrunk() {
            write!(out, ". **Shrunk {} times: the figures mean nothing**", self.shrink)?;
        }
        Ok(())
    }
}
