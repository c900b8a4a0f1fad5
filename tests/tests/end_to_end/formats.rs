//! This build can still open the data that an earlier Esker stored.
//!
//! A fixture is the data directory of a killed node, with its bucket under `objects/`. It has a
//! topic `events`, whose values count from 0 to 249. The first 200 are only in the bucket, and the
//! rest only on the disk. A fixture never changes: each new format gets a new fixture.

mod feature_level;
mod peer_version;
mod pinned;

use std::fs;
use std::path::Path;
use std::process::Command;

use esker_metadata::catalog::{Catalog, FeatureLevel};
use esker_tests::{Esker, Process, assert_has, eventually, files_under};
use esker_types::envelope::{Format, FormatError};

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

fn store_of(esker: &Esker) -> String {
    format!("file://{}/objects", esker.data_directory().display())
}

async fn assert_log_continues_from(esker: Esker, end: usize) {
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
        assert_log_continues_from(node_with(fixture, ""), 250).await;
    }
}

/// The first release reads `identity` up to version 1, and exits if it finds a later version.
#[tokio::test]
async fn the_first_release_cannot_open_an_upgraded_data_directory() {
    let mut esker = node_with(FIXTURES[0], "").start().await;
    let path = esker.data_directory().join("identity");
    let upgraded = fs::read(&path).unwrap();
    let (first_release, mut rest) = (Format { magic: *b"ESID", version: 1 }, &upgraded[..]);
    while let Ok((_, next)) = first_release.open(rest) {
        rest = next;
    }
    assert_eq!(first_release.open(rest), Err(FormatError::Newer { found: 2, known: 1 }));

    esker.kill();
    esker.restart().await;
    assert_eq!(fs::read(&path).unwrap(), upgraded, "the file grows with each start");
}

#[tokio::test]
async fn a_stored_bucket_is_restored() {
    for fixture in FIXTURES {
        let esker = node_with(fixture, "objects");
        let (data, store) = (esker.data_directory(), store_of(&esker));
        let mut restore =
            esker.command(&["restore", "--take-over", "--object-store", &store, "--data-dir"]);
        Process::run(restore.arg(data), "").await;
        assert_log_continues_from(esker, 200).await;
    }
}

/// A node on the first fixture, one of whose files begins with an envelope of version 99.
struct NodeWithNewerFile {
    esker: Esker,
    name: String,
    bytes: Vec<u8>,
}

impl NodeWithNewerFile {
    /// Changes the first file whose name has that `start` and `end`.
    fn at((start, end): (&str, &str)) -> NodeWithNewerFile {
        let esker = node_with(FIXTURES[0], "");
        let data = esker.data_directory();
        let mut names = files_under(&data).into_iter().map(|(name, _)| name);
        let name = names.find(|it| it.starts_with(start) && it.ends_with(end)).unwrap();
        let (old, mut bytes) = (fs::read(data.join(&name)).unwrap(), Vec::new());
        let magic = *old.first_chunk().unwrap();
        let (body, rest) = Format { magic, version: 1 }.open(&old).unwrap();
        Format { magic, version: 99 }.wrap(&[body], &mut bytes);
        bytes.extend(rest);
        // Empty the journal, because replaying it would restore the old bytes.
        fs::write(data.join("journal-0"), []).unwrap();
        fs::write(data.join(&name), &bytes).unwrap();
        NodeWithNewerFile { esker, name, bytes }
    }

    fn assert_refused_in(&self, message: &str) {
        let file = self.name.rsplit('/').next().unwrap();
        let refusal = format!("{file}: it has format version 99");
        assert!(message.contains(&refusal), "{refusal:?} is not in {message:?}");
        assert!(!message.contains("damaged") && !message.contains("repair it"), "{message}");
        let bytes_on_disk = fs::read(self.esker.data_directory().join(&self.name)).unwrap();
        assert!(bytes_on_disk == self.bytes, "{} has changed", self.name);
    }

    async fn assert_fails(&self, command: &mut Command) {
        let mut process = Process::spawn(command);
        assert_eq!(process.wait().await.code(), Some(1), "{}", self.name);
        self.assert_refused_in(&(process.stdout() + &process.stderr()));
    }
}

#[tokio::test]
async fn a_node_file_in_a_newer_format_prevents_startup() {
    let files = [("identity", ""), ("journal-0", ""), ("held/catalog", "")];
    for file in files.into_iter().chain([("logs/catalog", "state"), ("logs/catalog", "segment")]) {
        let mut newer = NodeWithNewerFile::at(file);
        newer.esker.spawn();
        assert_eq!(newer.esker.process().wait().await.code(), Some(1), "{file:?}");
        newer.assert_refused_in(&newer.esker.log());
    }
}

#[tokio::test]
async fn a_partition_file_in_a_newer_format_keeps_the_partition_offline() {
    for file in [("held/2fc", ""), ("logs/2fc", "state"), ("logs/2fc", "segment")] {
        let mut newer = NodeWithNewerFile::at(file);
        newer.esker.restart().await;
        eventually("the replica is offline", async || newer.esker.log().contains("offline")).await;
        assert!(newer.esker.terminate().await.success());
        newer.assert_refused_in(&newer.esker.log());
    }
}

#[tokio::test]
async fn a_restore_does_not_skip_a_newer_object_as_damaged() {
    let (catalog, root) = ("01-00000000000000000003", "01-00000000000000000002");
    for object in [("objects/owners", ""), ("objects", catalog), ("objects", root)] {
        let (newer, restored) = (NodeWithNewerFile::at(object), Esker::new());
        let mut restore = restored.command(&["restore", "--skip-damaged", "--data-dir"]);
        restore.arg(restored.data_directory()).args(["--object-store", &store_of(&newer.esker)]);
        newer.assert_fails(&mut restore).await;
    }
}

#[tokio::test]
async fn a_bucket_of_a_later_feature_level_is_neither_restored_nor_served() {
    let source = node_with(FIXTURES[0], "objects");
    let (store, files) = (store_of(&source), files_under(&source.data_directory()));
    let (name, _) = files.iter().find(|(name, _)| name.contains("state/catalog")).unwrap();
    let (path, format) =
        (source.data_directory().join(name), Format { magic: *b"ESKD", version: 1 });
    let (catalog, _) = format.decode::<Catalog>(&fs::read(&path).unwrap()).unwrap();
    fs::write(path, format.encode(&Catalog { feature_level: FeatureLevel(99), ..catalog }))
        .unwrap();
    let before = files_under(&source.data_directory());
    let refusal = "the bucket's cluster is at feature level 99";

    let target = Esker::new();
    let mut restore = target.command(&["restore", "--skip-damaged", "--object-store", &store]);
    let mut restore = Process::spawn(restore.arg("--data-dir").arg(target.data_directory()));
    assert_eq!(restore.wait().await.code(), Some(1));
    assert_has(&restore.stderr(), refusal);

    let mut reader =
        Esker::new().flag("--object-store", &store).variable("ESKER_READ_ONLY", "true");
    reader.spawn();
    assert_eq!(reader.process().wait().await.code(), Some(1));
    assert_has(&reader.log(), refusal);
    assert_eq!(files_under(&source.data_directory()), before);
}

#[tokio::test]
async fn a_newer_fragment_is_not_repaired_as_damaged() {
    let mut newer = NodeWithNewerFile::at(("objects", "fragment"));
    newer.esker.restart().await;
    let verify = ["tier", "verify", "--bootstrap", &newer.esker.bootstrap()];
    newer.assert_fails(&mut newer.esker.command(&verify)).await;
}
