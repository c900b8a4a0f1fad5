//! `esker doctor`

use anyhow::{Result, ensure};
use esker_tiering::{Store, Verdict};
use serde_json::json;

use crate::output::{Format, count, table};

#[derive(clap::Args)]
pub struct Args {
    /// The store to check: s3://bucket/prefix or file:///path
    #[arg(long, value_name = "URL", env = "ESKER_OBJECT_STORE")]
    object_store: String,
    #[command(flatten)]
    store: crate::store::Options,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args) -> Result<()> {
    let options = args.store.into();
    let findings =
        Store::open(&args.object_store, &options).await?.examine(fastrand::u64(..)).await;
    let mut rows = Vec::new();
    for finding in &findings {
        rows.push(json!(finding));
        let step = |step| json!({"check": "", "verdict": "", "detail": format!("Next: {step}.")});
        rows.extend(finding.next_step.as_ref().map(step));
    }
    args.format.print(&findings, table(&["check", "verdict", "detail"], &rows))?;
    let faults = findings.iter().filter(|finding| finding.verdict == Verdict::Fault).count();
    ensure!(
        faults == 0,
        "{} is not fit for use: {} failed",
        args.object_store,
        count(faults, "check")
    );
    Ok(())
}
