//! `esker dump`

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::bootstrap::Bootstrap;
use crate::consume::copy;
use crate::filter::Filter;
use crate::output::{Consent, count, remark};
use crate::position::Position;
use crate::selection::Selection;
use crate::signals::interruptible;

#[derive(clap::Args)]
pub struct Args {
    topic: String,
    /// Where to write JSON Lines, or - for standard output
    file: PathBuf,
    /// The first record to write [default: earliest]
    #[arg(long, value_name = "POS")]
    from: Option<Position>,
    /// Stop before this record
    #[arg(long, value_name = "POS", default_value = "latest")]
    until: Position,
    /// Only this partition; may be repeated
    #[arg(long, value_name = "N")]
    partition: Vec<i32>,
    #[command(flatten)]
    filter: Filter,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    bootstrap: Bootstrap,
}

/// The file appears only once it is whole.
pub async fn run(args: Args) -> Result<()> {
    let Args { topic, file: path, from, until, partition, filter, consent, bootstrap } = args;
    let (client, until) = (bootstrap.connect().await?, Some(until));
    let (follow, json, metadata) = (false, true, false);
    let selection = Selection { topic, from, until, follow, partition, json, metadata, filter };
    if &path == "-" {
        return copy(client, &selection, None).await;
    }
    if let Ok(old) = path.metadata() {
        ensure!(old.is_file(), "{} is not a file; give - for standard output", path.display());
        consent.ask(format_args!("This replaces {}.", path.display()))?;
    }
    let unwritable = || format!("cannot write {}", path.display());
    let mut draft = BufWriter::new(
        NamedTempFile::new_in(path.parent().unwrap_or(Path::new(""))).with_context(unwritable)?,
    );
    let mut written = 0;
    let mut write = |lines: &[u8]| {
        written += lines.iter().filter(|byte| **byte == b'\n').count();
        draft.write_all(lines).with_context(unwritable)
    };
    interruptible(copy(client, &selection, Some(&mut write))).await?;
    let draft = draft.into_inner().map_err(|error| error.into_error()).with_context(unwritable)?;
    draft.as_file().sync_all().and_then(|()| Ok(draft.persist(&path)?)).with_context(unwritable)?;
    remark(format_args!("Wrote {} to {}.", count(written, "record"), path.display()));
    Ok(())
}
