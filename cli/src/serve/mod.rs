//! `esker serve`

mod file;
mod flags;
mod limits;
mod process;
mod tls;

use std::fs::{self, File, TryLockError};
use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Result, bail};
use esker_server::{Addresses, Host};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

pub use file::with_defaults_from;
pub use flags::Args;

use crate::output::say;
use process::Runtimes;

pub fn run(args: Args) -> Result<()> {
    let filter = Targets::new().with_default(Level::WARN).with_target("esker", args.log);
    // Their failures come back as errors, and are reported in Esker's terms.
    let filter =
        filter.with_targets(["openraft", "aws", "object_store"].map(|it| (it, LevelFilter::OFF)));
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(filter)
        .with(lines.with_ansi(std::io::stderr().is_terminal()))
        .init();

    let Runtimes { foreground, background, pulse } = process::prepare()?;
    let served = foreground.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let stop = async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        args.check()?;
        let _lock = lock(&args.data_dir)?;
        let config = background.spawn(args.into_config()).await??;
        let ready = |Addresses { kafka, http }| {
            let http = http.map(|http| format!(", http {http}")).unwrap_or_default();
            _ = say(format_args!("esker is ready: kafka {kafka}{http}"))
        };
        let host = Host::system(background.handle().clone(), pulse.handle().clone());
        Ok(esker_server::serve(config, host, ready, stop).await?)
    });
    // What has to be durable is. A request to the store may be hanging.
    std::mem::forget((foreground, background, pulse));
    served
}

/// Makes the data directory if need be, and holds it for as long as the result lives.
pub fn lock(directory: &Path) -> Result<File> {
    let place = directory.display();
    let opened = fs::create_dir_all(directory).and_then(|()| {
        File::open(directory.join(".."))?.sync_all()?;
        File::create(directory.join("lock"))
    });
    match opened.map_err(TryLockError::Error).and_then(|file| file.try_lock().map(|()| file)) {
        Ok(file) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "{place} is in use by another esker: stop that one, or name another with --data-dir"
            )
        }
        Err(TryLockError::Error(error)) => {
            bail!("can't write to {place} ({error}): name another directory with --data-dir")
        }
    }
}
