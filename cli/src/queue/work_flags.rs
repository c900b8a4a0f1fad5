//! The flags of `esker queue work`.

use std::ffi::OsString;
use std::time::Duration;

use humantime::parse_duration;

#[derive(clap::Args)]
pub struct Args {
    pub(super) queue: String,
    /// How many jobs run at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    pub(super) concurrency: u32,
    /// Kill a job after this long, and count the try as failed
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_duration)]
    pub(super) timeout: Duration,
    /// After SIGTERM, how long running jobs may take before they are killed and given back untried
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = parse_duration)]
    pub(super) grace: Duration,
    /// End once the queue has nothing unfinished
    #[arg(long)]
    pub(super) until_empty: bool,
    /// The command to run, without a shell. Exit status 0 acknowledges the record
    #[arg(last = true, required = true, value_name = "COMMAND")]
    pub(super) command: Vec<OsString>,
}
