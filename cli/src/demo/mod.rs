//! `esker demo`: starts its own nodes in a temporary directory, and leaves nothing behind.

mod dataset;
mod failover;
mod history;
mod nodes;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use crate::output::say;
use crate::signals::interruptible;
use dataset::Dataset;
use nodes::Nodes;

const SIZE_MIN: ByteSize = ByteSize::mib(1);

#[derive(clap::Args)]
pub struct Args {
    /// How much to write
    #[arg(long, default_value = "256MiB")]
    size: ByteSize,
    /// 1 shows history moving to the object store, and an undo; 3 shows a leader being killed
    #[arg(long, value_name = "N", default_value = "1", value_parser = ["1", "3"])]
    nodes: String,
}

pub async fn run(args: Args) -> Result<()> {
    ensure!(
        args.size >= SIZE_MIN,
        "there is too little to show; give a --size of {SIZE_MIN} or more"
    );
    let directory = tempfile::Builder::new().prefix("esker-demo-").tempdir();
    let directory = directory.context("cannot make a temporary directory; set TMPDIR")?;
    let mut nodes = Nodes::new(directory.path());
    let dataset = Dataset::new(args.size.0);
    let shown = interruptible(async {
        match args.nodes.as_str() {
            "1" => history::show(&mut nodes, &dataset).await,
            _ => failover::show(&mut nodes, &dataset).await,
        }
    });
    let shown = shown.await;
    // The nodes go first, or they would write into the directory as it is removed.
    let stopped = nodes.stop().await;
    shown.and(stopped)?;
    directory.close().context("cannot remove the demo's directory")?;
    say("\nAll is cleaned up. `esker serve` starts a node that you can keep.")
}
