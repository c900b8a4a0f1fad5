//! What an earlier Esker stored still opens.
//!
//! A fixture is the data directory of a killed node, with its bucket under `objects/`. It has a topic
//! `events`, whose values count from 0 to 249. The first 200 are only in the bucket, and the rest
//! only on the disk. A fixture never changes: a new format gets one more.

use std::fs;
use std::io::Read;
use std::path::Path;

use esker_tests::{Esker, Process, files_under};

use crate::startup::assert_refuses;

const FIXTURES: [&str; 1] = ["format-1"];

/// A node that is yet to be started, with the fixture's files whose names start with `prefix`.
fn node_with(fixture: &str, prefix: &str) -> Esker {
    let (esker, fixtures) = (Esker::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures"));
    let source = fixtures.join(fixture);
    for (name, _) in files_under(&source).iter().filter(|(name, _)| name.starts_with(prefix)) {
        let copy = esker.data_directory().join(name);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(source.join(name), copy).unwrap();
    }
    esker
}

async fn assert_goes_on_from(esker: Esker, end: usize) {
    let mut esker = esker.start().await;
    let mut produce = esker.command(&["produce", "events", "--bootstrap", &esker.bootstrap()]);
    Process::run(&mut produce, &format!("{end}\n")).await;
    let values: String = (0..=end).map(|value| format!("{value}\n")).collect();
    assert_eq!(esker.run(&["consume", "events"]).await, values);
    esker.assert_quiet();
}

#[tokio::test]
async fn a_stored_data_directory_opens() {
    for fixture in FIXTURES {
        assert_goes_on_from(node_with(fixture, ""), 250).await;
    }
}

#[tokio::test]
async fn a_stored_bucket_is_restored() {
    for fixture in FIXTURES {
        let esker = node_with(fixture, "objects");
        let data = esker.data_directory();
        let store = format!("file://{}/objects", data.display());
        let mut restore = esker.command(&["restore", "--object-store", &store, "--data-dir"]);
        Process::run(restore.arg(data), "").await;
        assert_goes_on_from(esker, 200).await;
    }
}

#[tokio::test]
async fn a_newer_format_is_refused_by_name_and_left_as_it_is() {
    let esker = node_with(FIXTURES[0], "");
    let (path, mut newer) = (esker.data_directory().join("journal-0"), Vec::new());
    esker_segment::envelope::Format { magic: *b"EJNL", version: 99 }.wrap(&[b"news"], &mut newer);
    fs::write(&path, &newer).unwrap();
    // The directory goes with the node, and the open file stays.
    let mut file = fs::File::open(&path).unwrap();
    assert_refuses(esker, &["journal-0", "99"]).await;
    let mut left = Vec::new();
    file.read_to_end(&mut left).unwrap();
    assert_eq!(left, newer);
}
