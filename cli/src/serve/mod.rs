//! `esker serve`

mod access;
mod address;
mod directory;
mod file;
mod flags;
mod limits;
mod listener;
mod logs;
mod process;
mod tls;

use anyhow::Result;
use esker_host::Threads;
use esker_server::{Addresses, Host};
use tokio::signal::unix::{SignalKind, signal};

pub use directory::lock;
pub use file::with_defaults_from;
pub use flags::Args;

use crate::output::say;
use process::Runtimes;

pub fn run(args: Args) -> Result<()> {
    let Runtimes { foreground, background, heartbeats } = process::prepare(args.threads)?;
    let served = foreground[0].block_on(async {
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
        logs::start(args.log, args.log_format, args.audit_directory().as_deref())?;
        let config = background.spawn(args.into_config()).await??;
        let ready = |Addresses { kafka, http }| {
            let http = http.map(|http| format!(", http {http}")).unwrap_or_default();
            _ = say(format_args!("esker is ready: kafka {kafka}{http}"))
        };
        let host = Host::system(background.handle().clone(), heartbeats.handle().clone());
        let threads = Threads::new(foreground.iter().map(|it| it.handle().clone()).collect());
        Ok(esker_server::serve(config, Host { threads, ..host }, Box::new(ready), Box::pin(stop))
            .await?)
    });
    // All data that must be durable is synced. Dropping a runtime could wait on a hung store request.
    std::mem::forget((foreground, background, heartbeats));
    served
}
