//! Checks that the manual, the alerts and the dashboard match the program.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use esker_tests::{Port, assert_has, eventually, http, tools};
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::*;

fn read(path: &str) -> String {
    fs::read_to_string(tools::source("..").join(path)).unwrap()
}

async fn scrape(node: &Esker) -> String {
    http::get(&node.http_address(), "/metrics").await.unwrap().body
}

/// With `ESKER_REWRITE=1`, this test rewrites `docs/reference.md`.
#[tokio::test]
async fn the_reference_is_what_the_program_says() {
    let node = Esker::new().start().await;
    let mut page =
        "# Reference\n\nThis page is [generated](testing.md#the-manual) from the program.\n"
            .to_owned();
    page += &(esker(&node, "reference").await
        + "\n## Metrics\n\n| Name | Type | Meaning |\n|---|---|---|\n");
    let scraped = scrape(&node).await;
    let comments =
        |kind| scraped.lines().filter_map(move |line| line.strip_prefix(kind)?.split_once(' '));
    for ((name, help), (_, kind)) in comments("# HELP ").zip(comments("# TYPE ")) {
        page += &format!(
            "| `{name}{}` | {kind} | {help} |\n",
            if kind == "counter" { "_total" } else { "" }
        );
    }
    if std::env::var_os("ESKER_REWRITE").is_some() {
        fs::write(tools::source("../docs/reference.md"), &page).unwrap();
    }
    assert!(
        read("docs/reference.md") == page,
        "docs/reference.md is out of date: run this test with ESKER_REWRITE=1"
    );
}

#[tokio::test]
async fn alerts_and_panels_name_only_series_that_exist() {
    let node = Esker::new().start().await;
    esker(&node, "queue create q --topic t").await;
    let (alerts, dashboard, runbook) =
        (read("deploy/alerts.yaml"), read("deploy/dashboard.json"), read("docs/runbook.md"));
    let words = [&alerts, &dashboard]
        .map(|it| it.split(|letter: char| !letter.is_alphanumeric() && letter != '_'));
    let mut missing: BTreeSet<_> =
        words.into_iter().flatten().filter(|word| word.starts_with("esker_")).collect();
    assert!(missing.len() > 30);
    eventually(&format!("there is a series of each of {missing:?}"), async || {
        scrape(&node)
            .await
            .lines()
            .for_each(|line| _ = missing.remove(line.split(['{', ' ']).next().unwrap()));
        missing.is_empty()
    })
    .await;

    let sections: Vec<_> = runbook
        .lines()
        .filter_map(|line| Some(line.strip_prefix("## ")?.to_lowercase().replace(' ', "-")))
        .collect();
    for alert in alerts.split("- alert: ").skip(1) {
        let section = alert.split("docs/runbook.md#").nth(1).and_then(|rest| rest.lines().next());
        assert!(section.is_some_and(|it| sections.iter().any(|known| known == it)), "{alert}");
        assert_has(
            &read("deploy/alerts.test.yaml"),
            &format!("alertname: {}\n", alert.lines().next().unwrap()),
        );
    }

    let panels = serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].take();
    let targets =
        panels.as_array().unwrap().iter().filter_map(|it| it["targets"].as_array()).flatten();
    let rules = targets.zip(0..).map(|(it, number)| json!({"record": format!("panel{number}"), "expr": it["expr"].as_str().unwrap().replace("$__rate_interval", "1m")}));
    let file = NamedTempFile::new().unwrap();
    fs::write(
        &file,
        json!({"groups": [{"name": "panels", "rules": Value::from_iter(rules)}]}).to_string(),
    )
    .unwrap();
    Process::run(
        Command::new(tools::installed("promtool/usr/bin/promtool"))
            .args(["check", "rules"])
            .arg(file.path()),
        "",
    )
    .await;
}

/// Runs the commands of `docs/quick-start.md` as written, except for the ports. The last block is
/// run with the node stopped.
#[tokio::test]
async fn the_quick_starts_commands_run() {
    let (page, [kafka, http]) = (read("docs/quick-start.md"), [(); 2].map(|()| Port::reserve()));
    let mut blocks: Vec<_> =
        page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
    assert_eq!(blocks.remove(0), "esker serve\n");
    let last = blocks.pop().unwrap();
    let script = format!(
        "trap 'jobs -p | xargs -r kill' EXIT; esker serve &
        curl -sf --retry 60 --retry-delay 1 --retry-all-errors 127.0.0.1:9644/ready
        {}kill $!; wait $!; echo stopped\n{last}",
        blocks.concat()
    );
    let script = script
        .replace("127.0.0.1:9092", &kafka.to_string())
        .replace("127.0.0.1:9644", &http.to_string());
    let (folder, directory) = (
        Path::new(tools::esker().get_program()).parent().unwrap().to_owned(),
        TempDir::new().unwrap(),
    );
    let mut shell = Command::new("bash");
    shell
        .env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()))
        .env("no_proxy", "*");
    shell.envs(
        [("ESKER_LISTEN", &kafka), ("ESKER_BOOTSTRAP", &kafka), ("ESKER_HTTP_LISTEN", &http)]
            .map(|(name, port)| (name, port.to_string())),
    );
    let printed =
        Process::run(shell.current_dir(&directory).args(["-euo", "pipefail", "-c", &script]), "")
            .await;
    for expected in
        ["It is keeping up", "shipped 1000", "1 of 1 answer", "stopped\n998\n999\n1000\n"]
    {
        assert_has(&printed, expected);
    }
}
