//! `esker queue work`, and the example that uses it.

use std::path::Path;
use std::process::Command;

use esker_tests::{Process, assert_has, tools};
use tempfile::TempDir;

use super::*;

fn worker(node: &Esker, flags: &str, script: &str) -> Process {
    let mut command = node.command(&["queue", "work", "q", "--bootstrap", &node.bootstrap()]);
    Process::spawn(command.args(flags.split_whitespace()).args(["--", "sh", "-c", script]))
}

async fn last_error(node: &Esker) -> Value {
    await_status(node, json!({"dead": 1})).await;
    call_ok(node, "GET", "queues/q/records?dead=true", "").await["records"][0]["last_error"].clone()
}

#[tokio::test]
async fn the_command_runs_once_for_each_delivery() {
    let node = node_with_queue("--topic t --tries 2 --backoff 200ms").await;
    let records =
        json!([{"key": "$(date); `x`", "value_base64": "/wA="}, {"key": "bad", "value": ""}]);
    call_ok(&node, "POST", "topics/t/records", &records.to_string()).await;
    let script = r#"test "$ESKER_KEY" != bad || { echo no good >&2; exit 3; }; echo "$ESKER_KEY:$ESKER_OFFSET:$ESKER_TRY$(od -An -tx1)""#;
    let mut worker = worker(&node, "--concurrency 2 --until-empty", script);
    assert!(worker.wait().await.success());
    assert_eq!(worker.stdout(), "$(date); `x`:0:1 ff 00\n");
    assert_has(&worker.stderr(), "t:0:1, try 2: exit status: 3: no good");
    assert_eq!(last_error(&node).await, "exit status: 3: no good");
}

#[tokio::test]
async fn a_job_keeps_its_lease_until_its_timeout() {
    let node = node_with_queue("--topic t --tries 1 --lease 3s").await;
    publish(&node, "t", ["slow"]).await;
    assert!(worker(&node, "--timeout 5s --until-empty", "sleep 600").wait().await.success());
    assert_eq!(last_error(&node).await, "killed after 5s");
}

#[tokio::test]
async fn sigterm_lets_jobs_finish_and_releases_the_other_records() {
    let (node, directory) = (node_with_queue("--topic t").await, TempDir::new().unwrap());
    publish(&node, "t", ["go", "never", "unstarted"]).await;
    let script = format!(
        "cd {}; it=$(cat); echo $it; until test -e $it; do sleep 0.05; done",
        directory.path().display()
    );
    let mut worker = worker(&node, "--concurrency 2 --grace 5s", &script);
    eventually("two jobs run", async || worker.stdout().lines().count() == 2).await;
    worker.ask_to_stop();
    eventually("the worker starts to stop", async || {
        worker.stderr().contains("Stopping, with 2 jobs running")
    })
    .await;
    std::fs::write(directory.path().join("go"), "").unwrap();
    assert!(worker.wait().await.success());
    let left = pull(&node, 9).await;
    assert_eq!((values(&left), &left[0]["tries"]), (vec!["never", "unstarted"], &json!(1)));
}

#[tokio::test]
async fn a_command_that_cannot_start_costs_no_try() {
    let node = node_with_queue("--topic t").await;
    publish(&node, "t", ["job"]).await;
    let mut worker = Process::spawn(&mut node.command(&[
        "queue",
        "work",
        "q",
        "--bootstrap",
        &node.bootstrap(),
        "--",
        "./absent",
    ]));
    assert!(!worker.wait().await.success());
    assert_has(&worker.stderr(), "cannot run ./absent");
    assert_eq!(pull(&node, 1).await[0]["tries"], 1);
}

#[tokio::test]
async fn a_closed_stdout_ends_a_worker_or_consume_follow_and_costs_no_try() {
    let node = node_with_queue("--topic t --tries 1").await;
    publish(&node, "t", ["job"]).await;
    for line in ["queue work q -- yes", "consume t --follow"] {
        let mut shell = Command::new("bash");
        shell.args(["-c", &format!("set -o pipefail; $0 {line} | head -n 1")]);
        shell.arg(tools::esker().get_program()).env("ESKER_BOOTSTRAP", node.bootstrap());
        let mut shell = Process::spawn(&mut shell);
        assert!(shell.wait().await.success());
        assert_eq!((shell.stdout().lines().count(), shell.stderr().as_str()), (1, ""));
    }
    assert_eq!(pull(&node, 1).await[0]["tries"], 1);
}

#[tokio::test]
async fn the_example_runs() {
    let node = Esker::new().start().await;
    let folder = Path::new(tools::esker().get_program()).parent().unwrap().display().to_string();
    let mut example = Command::new(tools::source("../examples/queues"));
    example.env("PATH", format!("{folder}:{}", std::env::var("PATH").unwrap()));
    let printed = Process::run(example.env("ESKER_BOOTSTRAP", node.bootstrap()), "").await;
    let mails: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix("mailed ")).collect();
    assert_eq!(mails[..2], ["a password reset", "a receipt for order 1"], "{printed}");
    assert_eq!(mails.last(), Some(&"newsletter 5"));
    [
        "indexed order ???",
        "cannot bill order ???",
        "Sent 1 record back",
        "billed order ??? by hand",
    ]
    .iter()
    .for_each(|it| assert_has(&printed, it));
}
