//! An operator's tasks: monitoring, finding faults, and handling the data.

mod console;
mod data;
mod manual;
mod watching;

use esker_tests::{Esker, Process};
use serde_json::Value;

fn spawn(node: &Esker, line: &str) -> Process {
    Process::spawn(
        node.command(&[]).env("ESKER_BOOTSTRAP", node.bootstrap()).args(line.split_whitespace()),
    )
}

/// Runs an `esker` command, and returns whether it succeeded, its stdout and its stderr.
async fn try_esker(node: &Esker, line: &str) -> (bool, String, String) {
    let mut process = spawn(node, line);
    (process.wait().await.success(), process.stdout(), process.stderr())
}

async fn esker(node: &Esker, line: &str) -> String {
    let (succeeded, out, error) = try_esker(node, line).await;
    assert!(succeeded, "esker {line}: {error}");
    out
}

async fn produce(node: &Esker, topic: &str, records: impl IntoIterator<Item = Value>) {
    let lines: String = records.into_iter().map(|it| format!("{it}\n")).collect();
    Process::run(
        &mut node.command(&["produce", topic, "--json", "--bootstrap", &node.bootstrap()]),
        &lines,
    )
    .await;
}

fn hours_ago(hours: i64) -> i64 {
    jiff::Timestamp::now().as_millisecond() - hours * 3_600_000
}
