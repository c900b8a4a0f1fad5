//! `esker doctor`

use anyhow::{Result, ensure};
use esker_tiering::{Severity, Store};
use serde_json::json;

use crate::bootstrap::Bootstrap;
use crate::output::{Format, count, table};

#[derive(clap::Args)]
pub struct Args {
    /// Check this store from here, and the cluster only if --bootstrap is given too
    #[arg(long, value_name = "URL")]
    object_store: Option<String>,
    #[command(flatten)]
    store: crate::store::Options,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    bootstrap: Bootstrap,
}

pub async fn run(args: Args) -> Result<()> {
    let mut findings = Vec::new();
    if args.object_store.is_none() || args.bootstrap.is_given() {
        findings = esker_server::diagnose(&args.bootstrap.connect().await?.health().await?);
    }
    if let Some(url) = &args.object_store {
        findings
            .extend(Store::open(url, &args.store.into()).await?.examine(fastrand::u64(..)).await);
    }
    let mut rows = Vec::new();
    for finding in &findings {
        rows.push(json!(finding));
        let step = |step| json!({"check": "", "verdict": "", "detail": format!("Next: {step}.")});
        rows.extend(finding.next_step.as_ref().map(step));
    }
    let printed = args.format.print(&findings, table(&["check", "verdict", "detail"], &rows));
    let faults = findings.iter().filter(|finding| finding.verdict == Severity::Fault).count();
    ensure!(faults == 0, "{} failed", count(faults, "check"));
    printed
}
