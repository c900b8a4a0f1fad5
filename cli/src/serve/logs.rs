//! Where a node's log and its audit log go.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result};
use esker_server::AUDIT_TARGET;
use tracing::Level;
use tracing_appender::rolling::{RollingFileAppender, Rotation};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

const AUDIT_DAYS: usize = 90;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

pub fn start(level: Level, form: LogFormat, audit_directory: Option<&Path>) -> Result<()> {
    let filter = Targets::new().with_default(Level::WARN).with_target("esker", level);
    // Their failures come back as errors, and are reported in Esker's terms.
    let filter =
        filter.with_targets(["openraft", "aws", "object_store"].map(|it| (it, LevelFilter::OFF)));
    let lines = fmt::layer().with_target(false).with_writer(io::stderr);
    let lines = match form {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).with_filter(filter).boxed(),
        LogFormat::Json => {
            lines.json().flatten_event(true).with_span_list(false).with_filter(filter).boxed()
        }
    };
    let audit = audit_directory.map(|directory| {
        let files =
            RollingFileAppender::builder().rotation(Rotation::DAILY).max_log_files(AUDIT_DAYS);
        let files = super::directory::make_private(directory)
            .and_then(|()| {
                files
                    .filename_prefix("audit")
                    .filename_suffix("jsonl")
                    .build(directory)
                    .map_err(io::Error::other)
            })
            .with_context(|| format!("can't write the audit log in {}", directory.display()))?;
        let json = fmt::layer().json().flatten_event(true).with_level(false).with_target(false);
        let only = Targets::new().with_target(AUDIT_TARGET, Level::INFO);
        anyhow::Ok(json.with_span_list(false).with_writer(files).with_filter(only))
    });
    tracing_subscriber::registry().with(lines).with(audit.transpose()?).init();
    Ok(())
}
