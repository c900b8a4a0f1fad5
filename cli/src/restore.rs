//! `esker restore`

use std::fs::{File, TryLockError};
use std::io::IsTerminal;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use esker_server::{Host, RestoreOptions, Restored};
use esker_tiering::Store;
use serde_json::json;
use tokio::runtime::Handle;

use crate::output::{Format, count, remark, table};

#[derive(clap::Args)]
pub struct Args {
    /// The lost cluster's s3://bucket/prefix or file:///path, or none if it had no store
    #[arg(
        long,
        env = "ESKER_OBJECT_STORE",
        value_name = "URL",
        required_unless_present = "from_disk"
    )]
    object_store: Option<String>,
    /// A stopped node's data directory, whose records are added to the store's. It is only read.
    /// Repeat this for each directory that is left
    #[arg(long, value_name = "DIR")]
    from_disk: Vec<PathBuf>,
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
    let Args { object_store, from_disk, data_dir, skip_damaged, take_over, dry_run, store, format } =
        args;
    let object_store = object_store.filter(|url| url != "none");
    ensure!(
        object_store.is_some() || !from_disk.is_empty(),
        "a cluster without a store is restored from its data directories: name them with --from-disk"
    );
    let store = match &object_store {
        Some(url) => {
            // A mistyped path must not become a new directory.
            Store::open_existing(url).await?;
            Some(Store::open(url, &store.into()).await?)
        }
        None => None,
    };
    let _disk_locks: Vec<_> = (from_disk.iter())
        .map(|directory| protect(directory, &data_dir, store.as_ref()))
        .collect::<Result<_>>()?;
    let _lock = if dry_run { None } else { Some(crate::serve::lock(&data_dir)?) };
    if !take_over && store.is_some() && std::io::stderr().is_terminal() {
        remark("Watching the store for signs of a running cluster. This takes 20 seconds.");
    }
    let options = RestoreOptions { skip_damaged, take_over, dry_run };
    let host = Host::system(Handle::current(), Handle::current());
    let Restored {
        partitions,
        rewound_groups,
        deleted_topics,
        empty_partitions,
        skipped,
        rootless,
        sign_of_life,
        records_from_disks,
        aborted_transactions,
    } = esker_server::restore(store, &from_disk, &data_dir, options, &host).await?;

    let (left, moved) = if dry_run { ("Would leave", "would be") } else { ("Left", "is") };
    let (come, stays) = if dry_run { ("would come", "would stay") } else { ("come", "stays") };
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
    for (topic, indexes) in empty_partitions {
        remark(format_args!(
            "Partition(s) {} of {topic:?} {come} back empty: the topic was never tiered, and no \
             --from-disk directory has a usable replica.",
            Vec::from_iter(indexes.iter().map(i32::to_string)).join(", ")
        ));
    }
    for topic in deleted_topics {
        remark(format_args!(
            "Deleted topic {topic:?} {stays} recoverable until its undo.ms is over: see \
             `esker topic list --deleted` in the restored cluster."
        ));
    }
    for group in rewound_groups {
        remark(format_args!(
            "Group {group:?} was ahead of the recovered records, and {moved} moved back."
        ));
    }
    if !from_disk.is_empty() {
        let beyond = if object_store.is_some() { " beyond the store's" } else { "" };
        remark(format_args!("The disks have {}{beyond}.", count(records_from_disks, "offset")));
    }
    if aborted_transactions > 0 {
        let verb = if dry_run { "Would abort" } else { "Aborted" };
        let transactions = count(aborted_transactions, "committed transaction");
        remark(format_args!("{verb} {transactions} that survived only in part."));
    }
    if let Some(sign) = sign_of_life {
        remark(format_args!(
            "The cluster shows signs of life ({sign}). A restore would refuse without --take-over."
        ));
    }
    let rows: Vec<_> = partitions.iter().map(|partition| json!(partition)).collect();
    let (found, table) =
        (count(rows.len(), "partition"), table(&["topic", "partition", "start", "end"], &rows));
    let mut summary = if dry_run {
        format!("A restore would recover {found}. Nothing was changed.")
    } else if object_store.is_none() {
        format!("Recovered {found}. Run `esker serve` with the same --data-dir.")
    } else {
        format!(
            "Recovered {found}, and fenced the old cluster. Run `esker serve` with the same \
             --object-store and --data-dir."
        )
    };
    if !dry_run && object_store.is_some() && !from_disk.is_empty() {
        summary.push_str(
            "\nKeep the --from-disk directories until the restored node has run and `esker tier \
             flush` has succeeded. Only then is what came from them safe in the bucket.",
        );
    }
    format.print(&partitions, format_args!("{table}\n\n{summary}"))
}

/// Makes sure that the restore will not write inside a surviving `directory`, and keeps any node out of
/// it for as long as the result lives.
fn protect(directory: &Path, data_dir: &Path, store: Option<&Store>) -> Result<Option<File>> {
    let place = directory.display();
    let real = directory.canonicalize().with_context(|| format!("can't read {place}"))?;
    let data_dir = std::path::absolute(data_dir)?;
    let existing = data_dir.ancestors().find(|path| path.exists()).unwrap_or(&data_dir);
    // Nothing tells where `..` leads from a directory that has yet to be made.
    let mut new_parts = data_dir.components().skip(existing.components().count());
    ensure!(
        new_parts.all(|part| part != Component::ParentDir),
        "{} has `..` after a directory that does not exist: correct --data-dir",
        data_dir.display()
    );
    ensure!(
        !existing.canonicalize()?.starts_with(&real),
        "{place} is only read: name an empty --data-dir outside it"
    );
    ensure!(
        !store.is_some_and(|store| store.is_inside(&real) || store.is_inside(directory)),
        "{place} is only read, and the object store lies inside it: copy the store elsewhere first"
    );
    let Ok(lock) = File::open(real.join("lock")) else { return Ok(None) };
    ensure!(
        !matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)),
        "{place} is in use by a running esker: stop that first"
    );
    Ok(Some(lock))
}
