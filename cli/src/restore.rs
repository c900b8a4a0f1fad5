//! `esker restore`

use std::path::PathBuf;

use anyhow::Result;
use esker_server::{Host, Restored};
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
    /// Leave out topics and group offsets whose manifests or documents are damaged
    #[arg(long)]
    skip_damaged: bool,
    #[command(flatten)]
    store: crate::store::Options,
    #[command(flatten)]
    format: Format,
}

pub async fn run(Args { object_store, data_dir, skip_damaged, store, format }: Args) -> Result<()> {
    // A mistyped path must not become a new directory.
    Store::open_existing(&object_store).await?;
    let store = Store::open(&object_store, &store.into()).await?;
    let _lock = crate::serve::lock(&data_dir)?;
    let Restored { partitions, rewound_groups, skipped } = esker_server::restore(
        store,
        &data_dir,
        skip_damaged,
        &Host::system(Handle::current(), Handle::current()),
    )
    .await?;
    skipped.iter().for_each(|what| remark(format_args!("Left out {what}.")));
    for group in rewound_groups {
        remark(format_args!(
            "Group {group:?} was ahead of the recovered records, and is moved back."
        ));
    }
    let rows: Vec<_> = partitions.iter().map(|partition| json!(partition)).collect();
    let (found, table) =
        (count(rows.len(), "partition"), table(&["topic", "partition", "start", "end"], &rows));
    let next = "Run `esker serve` with the same --object-store and --data-dir.";
    format.print(
        &partitions,
        format_args!("{table}\n\nRecovered {found}, and fenced the old cluster. {next}"),
    )
}
