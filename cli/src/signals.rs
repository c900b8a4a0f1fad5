//! Lets a command clean up when it is told to stop.

use std::fmt;
use std::process::ExitCode;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Debug)]
pub struct Interrupted(SignalKind);

impl Interrupted {
    /// What a shell reports for a process that the signal killed.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(128 + self.0.as_raw_value() as u8)
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// Runs `work`, and drops it with [`Interrupted`] at Ctrl-C, SIGTERM or a hang-up. A second signal
/// ends the process, in case cleaning up waits on a server that is gone.
pub async fn interruptible<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
    let signals = kinds.into_iter().map(|kind| Ok((kind, signal(kind)?)));
    let mut signals = signals.collect::<Result<Vec<_>>>()?;
    let result = tokio::select! {
        // Ctrl-C also reaches child processes, and their end is not the cause.
        biased;
        kind = next(&mut signals) => Err(Interrupted(kind).into()),
        result = work => result,
    };
    tokio::spawn(async move { std::process::exit(128 + next(&mut signals).await.as_raw_value()) });
    result
}

async fn next(signals: &mut [(SignalKind, Signal)]) -> SignalKind {
    std::future::poll_fn(|context| {
        let mut signals = signals.iter_mut();
        let raised = signals
            .find_map(|(kind, signal)| signal.poll_recv(context).is_ready().then_some(*kind));
        raised.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
    })
    .await
}
