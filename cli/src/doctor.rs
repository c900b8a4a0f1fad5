//! `esker doctor`

use anyhow::{Result, ensure};
use esker_tiering::{Store, StoreOptions, Verdict};
use serde_json::json;

use crate::output::{Format, count, table};

#[derive(clap::Args)]
pub struct Args {
    /// The store to check: s3://bucket/prefix or file:///path
    #[arg(long, value_name = "URL", env = "ESKER_OBJECT_STORE")]
    object_store: String,
    /// Try this storage class, as `esker serve` would use it
    #[arg(long, value_name = "CLASS", env = "ESKER_STORAGE_CLASS")]
    storage_class: Option<String>,
    /// Try this encryption: AES256, aws:kms or aws:kms:dsse
    #[arg(long, value_name = "KIND", env = "ESKER_SERVER_SIDE_ENCRYPTION")]
    server_side_encryption: Option<String>,
    /// Try this KMS key
    #[arg(long, value_name = "KEY", env = "ESKER_KMS_KEY")]
    kms_key: Option<String>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { storage_class, server_side_encryption: encryption, kms_key, .. } = args;
    let options = StoreOptions { storage_class, encryption, kms_key };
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
