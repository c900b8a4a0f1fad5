//! `consume`'s filters, `dump`, `load` and `inspect`.

use std::fs;
use std::process::Command;

use esker_tests::{assert_has, eventually, files_under, tools};
use serde_json::json;
use tempfile::TempDir;

use super::*;

async fn node_with_unusual_records() -> Esker {
    let node = Esker::new().start().await;
    esker(&node, "topic create t --partitions 3 --retention forever").await;
    let headers = json!([{"key": "h", "value": "1"}, {"key": "h", "value": null}, {"key_base64": "/g==", "value_base64": "/wA="}]);
    let records = [
        json!({"partition": 0, "key": "a", "value": "line\n\u{1b}[2J", "headers": headers, "timestamp": 2_000_000}),
        json!({"partition": 0, "key": "", "value": null, "timestamp": -1}),
        json!({"partition": 0, "key": "b", "value": "", "headers": {"h": "2"}, "timestamp": 1000}),
        json!({"partition": 2, "key_base64": "gA==", "value_base64": "/w==", "timestamp": -5}),
    ];
    produce(&node, "t", records).await;
    node
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort();
    lines
}

#[tokio::test]
async fn consume_filters_records_and_commits_no_offsets() {
    let node = node_with_unusual_records().await;
    let offsets = async |filter| {
        let printed = esker(&node, &format!("consume t --metadata {filter}")).await;
        printed.lines().map(|line| line.split('\t').nth(1).unwrap().to_owned()).collect::<String>()
    };
    for (filter, expected) in [
        ("--key b --key a", "02"),
        ("--key=", "1"),
        ("--header h", "02"),
        ("--header h=2", "2"),
        ("--header h=2 --header h=1", ""),
        ("--since 1970-01-01T00:00:02Z", "0"),
        ("--since 1970-01-01T00:00:00Z --before 1970-01-01T00:00:02Z", "2"),
    ] {
        assert_eq!(offsets(filter).await, expected, "{filter}");
    }
    let shown =
        "0\t0\t1970-01-01T00:33:20.000Z\ta\th=1,h=-,\u{fffd}=\u{fffd}\\u{0}\tline\\n\\u{1b}[2J\n";
    assert_eq!(esker(&node, "consume t --metadata --key a").await, shown);
    assert!(!try_esker(&node, "consume t --key a --group g").await.0);
    assert_eq!(esker(&node, "group list --json").await, "[]\n");
}

#[tokio::test]
async fn on_a_terminal_a_destructive_command_warns_and_asks_for_confirmation() {
    let node = node_with_unusual_records().await;
    esker(&node, "queue create q --topic t").await;
    esker(&node, "topic create untiered --set remote.storage.enable=false").await;
    esker(&node, "topic create paused").await;
    esker(&node, "topic alter paused --set remote.log.copy.disable=true").await;
    let run_on_terminal = async |line: &str, typed| {
        let line = format!(
            "{} {line} --bootstrap {}",
            tools::esker().get_program().display(),
            node.bootstrap()
        );
        let mut terminal = Process::spawn(Command::new("script").args([
            "--quiet",
            "--return",
            "--command",
            &line,
            "/dev/null",
        ]));
        terminal.finish_input(typed);
        (terminal.wait().await.success(), terminal.stdout())
    };
    for (line, warning) in [
        ("topic delete t", "every record in its 3 partitions"),
        ("topic truncate t", "the oldest 4 records"),
        // The batch without a timestamp was appended just now.
        (
            "topic alter t --retention 1h",
            "the oldest 3 records of t. Some are not yet read by \"q\"",
        ),
        ("topic alter t --set retention.bytes=0", "the oldest 4 records"),
        ("topic alter t --set cleanup.policy=compact", "may delete"),
        ("topic alter t --set undo.ms=1000", "may erase records that were removed from t"),
        ("cluster set log.undo.ms=0", "may erase records that were removed from t"),
        ("topic delete paused", "can undo this for 1day. Go on?"),
        (
            "topic truncate paused",
            "uploads are off, so only if every deleted record is in the store",
        ),
        ("topic alter paused --set undo.ms=0", "may erase records that were removed from paused"),
        ("topic delete untiered", "This can't be undone."),
        ("queue purge q", "gives up 4 records"),
        ("queue drop q t:0:0", "gives up one record"),
        ("queue delete q", "has 4 unfinished records"),
    ] {
        let (succeeded, message) = run_on_terminal(line, "\n").await;
        assert!(
            !succeeded && message.contains(warning) && message.contains("nothing was changed"),
            "{line}: {message}"
        );
    }
    assert_eq!(esker(&node, "dump t -").await.lines().count(), 4);
    let (succeeded, message) = run_on_terminal("topic alter t --set undo.ms=90000000", "\n").await;
    assert!(succeeded && !message.contains("Go on?"), "a longer undo.ms: {message}");
    esker(&node, "topic delete paused").await;
    assert_has(&esker(&node, "topic recover paused").await, "Recovered paused");
    assert!(run_on_terminal("topic truncate t", "y\n").await.0);
    assert_eq!(esker(&node, "dump t -").await, "");
}

#[tokio::test]
async fn a_dump_loads_back_exactly_however_it_was_saved() {
    let (node, directory) = (node_with_unusual_records().await, TempDir::new().unwrap());
    let file = directory.path().join("t.jsonl").display().to_string();
    esker(&node, &format!("dump t {file}")).await;
    let dumped = fs::read_to_string(&file).unwrap();
    assert_eq!(
        esker(&node, "dump t - --partition 0 --from 1 --until 2").await.trim(),
        sorted(&dumped)[1]
    );
    let (_, _, message) = try_esker(&node, &format!("load copy {file}")).await;
    assert_has(&message, "keeps its records for ever");
    assert_eq!(
        (dumped.lines().count(), sorted(&esker(&node, "dump copy -").await)),
        (4, sorted(&dumped))
    );

    fs::write(&file, format!("\u{feff}{}", dumped.trim().replace('\n', "\r\n\r\n"))).unwrap();
    assert_has(
        &try_esker(&node, &format!("load copy {file}")).await.2,
        "Loaded 0 records into copy. An earlier run had loaded 4",
    );
    assert_has(
        &try_esker(&node, &format!("load copy {file} --again second")).await.2,
        "Loaded 4 records",
    );

    esker(&node, "topic create narrow").await;
    assert_has(&try_esker(&node, &format!("load narrow {file}")).await.2, "--repartition");
    fs::write(&file, format!("{dumped}\n{{\"valeu\": 1}}\n")).unwrap();
    let (succeeded, _, message) =
        try_esker(&node, &format!("load narrow {file} --repartition")).await;
    assert!(!succeeded && message.contains("t.jsonl, line 6: unknown field `valeu`"), "{message}");
    fs::write(&file, json!({"value": "x".repeat(12_000)}).to_string()).unwrap();
    esker(&node, &format!("load tight {file} --set max.message.bytes=8192 --compression zstd"))
        .await;
    assert_eq!(esker(&node, "consume tight").await.len(), 12_001);
    let mut random = fastrand::Rng::with_seed(1);
    for (line, compression, cause) in [
        (json!({"value": "x".repeat(2 << 20)}), "none", "too large"),
        (
            json!({"value": String::from_iter((0..3 << 19).map(|_| random.alphanumeric()))}),
            "lz4",
            "too large",
        ),
        (json!({"value": 1, "timestamp": hours_ago(-2)}), "none", "stamped further"),
    ] {
        fs::write(&file, format!("{dumped}{line}")).unwrap();
        assert_has(
            &try_esker(
                &node,
                &format!("load narrow {file} --repartition --compression {compression}"),
            )
            .await
            .2,
            &format!("line 5 is {cause}"),
        );
    }
    assert_eq!(esker(&node, "consume narrow").await, "");
}

#[tokio::test]
async fn a_killed_load_resumes_without_duplicates() {
    let (mut node, directory) = (Esker::new().start().await, TempDir::new().unwrap());
    let file = directory.path().join("t.jsonl").display().to_string();
    let line = |it: usize| {
        format!("{}\n", json!({"key": it.is_multiple_of(2).then_some(it), "value": it % 15_000}))
    };
    fs::write(&file, (0..30_000).map(line).collect::<String>()).unwrap();
    esker(&node, "topic create t --partitions 3").await;
    let count = async |node: &Esker| esker(node, "consume t").await.lines().count();
    for _ in 0..2 {
        let (before, mut load) =
            (count(&node).await, spawn(&node, &format!("load t {file} --rate 200")));
        eventually("the load has started", async || count(&node).await > before).await;
        load.kill();
        node.kill();
        node.restart().await;
    }
    assert!(count(&node).await < 30_000, "--rate did not slow the load");
    esker(&node, &format!("load t {file}")).await;
    let expected: String = (0..30_000).map(|it| format!("{}\n", it % 15_000)).collect();
    assert!(sorted(&esker(&node, "consume t").await) == sorted(&expected));

    let piped =
        format!("set -o pipefail; $0 dump t - --bootstrap {} | head -n 1", node.bootstrap());
    let mut shell =
        Process::spawn(Command::new("bash").args(["-c", &piped]).arg(tools::esker().get_program()));
    assert!(shell.wait().await.success());
    assert_eq!((shell.stdout().lines().count(), shell.stderr().as_str()), (1, ""));
}

#[tokio::test]
async fn on_a_terminal_the_prompt_says_what_would_be_lost_and_answering_no_changes_nothing() {
    let node = Esker::new().start().await;
    esker(&node, "queue create q --topic t").await;
    produce(&node, "t", (0..3).map(|it| json!({"value": it, "timestamp": hours_ago(2)}))).await;
    esker(&node, "group seek g --topic t --to earliest").await;
    for (line, warning) in [
        ("group seek g --to latest", "skip 3 records"),
        ("group delete g", "its positions in 1 topic"),
        ("queue alter q --max-age 1h", "skips up to 3 unfinished records"),
        ("queue alter q --topic u", "leaves 3 unfinished records behind"),
        ("queue purge q", "gives up 3 records"),
        ("topic truncate t --until 2", "2 records"),
        ("topic alter t --retention 1h", "Go on?"),
        ("cluster set log.retention.ms=1", "deletes the oldest 3 records of t."),
        ("cluster set log.retention.bytes=999999", "every topic that has no retention.bytes"),
        ("cluster set offsets.retention.minutes=5", "have not used for 5 minutes"),
        ("topic delete t", "Go on?"),
    ] {
        let mut terminal = Command::new("script");
        terminal.args(["-qc", &format!("$ESKER {line}"), "/dev/null"]).env("SHELL", "/bin/sh");
        terminal
            .env("ESKER", tools::esker().get_program())
            .env("ESKER_BOOTSTRAP", node.bootstrap());
        let shown = Process::run(&mut terminal, "n\n").await;
        assert_has(&shown, warning);
        assert_has(&shown, "nothing was changed");
    }
    assert_eq!(esker(&node, "consume t --group g").await, "0\n1\n2\n");
    assert_eq!(esker(&node, "queue work q --until-empty -- cat").await, "012");
}

#[tokio::test]
async fn inspect_decodes_what_is_stored_and_finds_damage() {
    let (node, fixture) = (Esker::new(), tools::source("fixtures/format-1"));
    let find = |part: &str, end: &str| {
        let files = files_under(&fixture)
            .into_iter()
            .map(|file| file.0)
            .filter(|name| name.contains(part) && name.ends_with(end));
        fixture.join(files.min().unwrap()).display().to_string()
    };
    let inspect = async |file: &str| {
        serde_json::from_str::<Value>(&esker(&node, &format!("inspect {file} --json")).await)
            .unwrap()
    };
    let (segment, fragment) = (find("logs/2fc7", ".segment"), find("", ".fragment"));
    let root = inspect(&find("/roots/", "")).await;
    assert_eq!((&root["kind"], &root["entries"][0]["next_offset"]), (&json!("root"), &json!(100)));
    assert!(fragment.contains(root["entries"][0]["id"].as_str().unwrap()));
    assert_eq!(esker(&node, &format!("inspect {fragment} --records")).await.lines().count(), 100);
    let decoded = inspect(&segment).await;
    let record_count =
        decoded["end_offset"].as_u64().unwrap() - decoded["start_offset"].as_u64().unwrap();
    assert_eq!(
        esker(&node, &format!("inspect {segment} --records")).await.lines().count() as u64,
        record_count
    );

    let copy = tempfile::NamedTempFile::new().unwrap();
    for file in [segment, fragment] {
        let whole = fs::read(file).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for (bytes, cause) in [
            (&flipped[..], "at byte"),
            (&whole[..whole.len() - 3], "is damaged"),
            (&whole[..9], "cut short"),
            (b"text", "not a segment"),
        ] {
            fs::write(&copy, bytes).unwrap();
            let (succeeded, _, message) =
                try_esker(&node, &format!("inspect {}", copy.path().display())).await;
            assert!(!succeeded && message.contains(cause), "{cause}: {message}");
        }
    }
}
