//! `esker restore`

use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::Result;
use esker_server::{Host, RestoreOptions, Restored};
use esker_tiering::Store;
use serde_json::json;
use tokio::runtime::Handle;

use crate::output::{Format, count, remark, table};

#[derive(clap::Args)]
pub struct Args {
    /// The lost cluster's s3://bucket/prefix or file:///path
    #[arg(long, env = "ESKER_OBJECT_STORE", value_name = "URL")]
    object_store: String,
    /// An empty directory, for the `esker serve` that follows
    #[arg(long, env = "ESKER_DATA_DIR", value_name = "DIR", default_value = "./esker-data")]
    data_dir: PathBuf,
    /// Leave out topics, group offsets and secrets whose manifests or documents are damaged
    #[arg(long)]
    skip_damaged: bool,
    /// Don't watch for signs of life: a cluster that still runs stops for good, and loses what it
    /// has not published
    #[arg(long)]
    take_over: bool,
    /// Report what would come back, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    store: crate::store::Options,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { object_store, data_dir, skip_damaged, take_over, dry_run, store, format } = args;
    // A mistyped path must not become a new directory.
    Store::open_existing(&object_store).await?;
    let store = Store::open(&object_store, &store.into()).await?;
    let _lock = if dry_run { None } else { Some(crate::serve::lock(&data_dir)?) };
    if !take_over && std::io::stderr().is_terminal() {
        remark("Watching the store for signs of a running cluster. This takes 20 seconds.");
    }
    let options = RestoreOptions { skip_damaged, take_over, dry_run };
    let host = Host::system(Handle::current(), Handle::current());
    let Restored { partitions, rewound_groups, skipped, rootless, sign_of_life } =
        esker_server::restore(store, &data_dir, options, &host).await?;

    let (left, moved) = if dry_run { ("Would leave", "would be") } else { ("Left", "is") };
    for what in skipped {
        remark(format_args!("{left} out {what}."));
    }
    for (topic, partition) in rootless {
        remark(format_args!(
            "Partition {partition} of {topic:?} has fragments but no root. It comes back empty, and \
             `esker serve` deletes the fragments. If its root was lost, put a copy back and \
             restore again first."
        ));
    }
    for group in rewound_groups {
        remark(format_args!(
            "Group {group:?} was ahead of the recovered records, and {moved} moved back."
        ));
    }
    if let Some(sign) = sign_of_life {
        remark(format_args!(
            "The cluster shows signs of life ({sign}). A restore would refuse without --take-over."
        ));
    }
    let rows: Vec<_> = partitions.iter().map(|partition| json!(partition)).collect();
    let (found, table) =
        (count(rows.len(), "partition"), table(&["topic", "partition", "start", "end"], &rows));
    let summary = if dry_run {
        format!("A restore would recover {found}. Nothing was changed.")
    } else {
        format!(
            "Recovered {found}, and fenced the old cluster. Run `esker serve` with the same \
             --object-store and --data-dir."
        )
    };
    format.print(&partitions, format_args!("{table}\n\n{summary}"))
}
