//! One run of a worker's command, from leasing the record to settling it.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use esker_api_types::json_line;
use esker_api_types::queue::{Delivery, QueueCommand};
use esker_client::Client;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, Command};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::show::name;
use super::work_flags::Args;
use crate::output::{ensure_open, remark};

/// Linux refuses to start a program with a variable of 128 KiB.
const VARIABLE_BYTES_MAX: usize = 32 << 10;
const LAST_LINE_BYTES_MAX: usize = 200;
/// What a job left running may keep its standard error open.
const LAST_LINE_WAIT: Duration = Duration::from_millis(100);

pub struct Job<'a> {
    pub client: &'a Client,
    pub args: &'a Args,
    pub delivery: Delivery,
}

impl Job<'_> {
    /// An error is a failure of the worker rather than of the job, and stops the worker.
    pub async fn run(self, is_unwanted: bool, cut: &CancellationToken) -> Result<()> {
        let leases = Vec::from_iter(self.delivery.lease.clone());
        let (order, outcome) = match (!is_unwanted).then(|| self.start()).transpose() {
            Ok(Some(child)) => match (self.watch(child, leases, cut).await, ensure_open()) {
                // The job failed because the worker's output is closed, as every later job would.
                (QueueCommand::Nack { leases, .. }, Err(closed)) => {
                    (QueueCommand::Release { leases }, Err(closed))
                }
                ended => ended,
            },
            unstarted => (QueueCommand::Release { leases }, unstarted.map(drop)),
        };
        if let QueueCommand::Nack { error: Some(error), .. } = &order {
            remark(format_args!(
                "{}, try {}: {}",
                name(&self.delivery),
                self.delivery.tries,
                error.escape_debug()
            ));
        }
        match self.client.settle(&self.args.queue, order).await {
            Ok(lost) if lost.is_empty() => {}
            Ok(_) => remark(format_args!(
                "{}: its lease had ended, so it may run again.",
                name(&self.delivery)
            )),
            Err(error) if error.is_retriable() => {
                remark(format_args!("{} may run again: {error}.", name(&self.delivery)))
            }
            Err(error) => return Err(error.into()),
        }
        outcome
    }

    fn start(&self) -> Result<Child> {
        let Delivery { topic, tries, record: shown, .. } = &self.delivery;
        let (_, record) = json_line::parse(&shown.to_string(), 0)?;
        let variables = [
            ("ESKER_QUEUE", Some(self.args.queue.clone())),
            ("ESKER_TOPIC", Some(topic.clone())),
            ("ESKER_PARTITION", Some(shown["partition"].to_string())),
            ("ESKER_OFFSET", Some(shown["offset"].to_string())),
            ("ESKER_TRY", Some(tries.to_string())),
            ("ESKER_KEY", shown["key"].as_str().map(str::to_owned)),
            ("ESKER_HEADERS", Some(shown["headers"].to_string())),
            ("ESKER_SASL_PASSWORD", None),
        ];
        let mut command = Command::new(&self.args.command[0]);
        for (name, value) in variables {
            match value.filter(|it| it.len() <= VARIABLE_BYTES_MAX && !it.contains('\0')) {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        // In a group of its own, it is spared the terminal's Ctrl-C, and is killed with its children.
        command
            .args(&self.args.command[1..])
            .process_group(0)
            .stdin(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command
            .spawn()
            .with_context(|| format!("cannot run {}", self.args.command[0].display()))?;
        let mut input = child.stdin.take().context("the command has no input")?;
        // A command need not read it.
        tokio::spawn(async move { input.write_all(&record.value.unwrap_or_default()).await });
        Ok(child)
    }

    async fn watch(
        &self,
        mut child: Child,
        leases: Vec<String>,
        cut: &CancellationToken,
    ) -> QueueCommand {
        let last_line = tokio::spawn(relay(child.stderr.take()));
        let failure = tokio::select! {
            status = child.wait() => match status {
                Ok(status) if status.success() => return QueueCommand::Ack { leases },
                status => Some(status.map_or_else(|error| error.to_string(), |status| status.to_string())),
            },
            () = sleep(self.args.timeout) => Some(format!("killed after {}", humantime::format_duration(self.args.timeout))),
            () = self.keep(&leases) => None,
            () = cut.cancelled() => None,
        };
        if let Some(group) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
            _ = kill_process_group(group, Signal::KILL);
            _ = child.wait().await;
        }
        let Some(mut error) = failure else { return QueueCommand::Release { leases } };
        if let Ok(Ok(Some(words))) = timeout(LAST_LINE_WAIT, last_line).await {
            error = format!("{error}: {words}");
        }
        QueueCommand::Nack { leases, error: Some(error), delay_ms: None, reject: false }
    }

    /// Ends if the lease is lost.
    async fn keep(&self, leases: &[String]) {
        let left_ms = self.delivery.left_ms.max(100) as u32;
        loop {
            sleep(Duration::from_millis(left_ms.into()) / 3).await;
            let order = QueueCommand::Extend { leases: leases.to_vec(), lease_ms: None };
            if self.client.settle(&self.args.queue, order).await.is_ok_and(|lost| !lost.is_empty())
            {
                return;
            }
        }
    }
}

/// Passes a job's standard error on, and gives its last line.
async fn relay(output: Option<ChildStderr>) -> Option<String> {
    let (mut output, mut tail, mut chunk) = (output?, Vec::new(), vec![0; 8192]);
    while let Ok(read @ 1..) = output.read(&mut chunk).await {
        _ = std::io::stderr().write_all(&chunk[..read]);
        tail.extend(&chunk[..read]);
        tail.drain(..tail.len().saturating_sub(LAST_LINE_BYTES_MAX));
    }
    String::from_utf8_lossy(&tail).trim().lines().last().map(str::to_owned)
}
