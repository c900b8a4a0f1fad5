//! A server that cannot start says why and what to do, in one sentence.

use std::fs;
use std::net::TcpListener;

use esker_tests::{Esker, Minio, Port, Process};
use tempfile::NamedTempFile;

/// Waits for the process to fail, and returns its error message, which must contain each of
/// `parts`.
async fn failure_message(process: &mut Process, parts: &[&str]) -> String {
    let status = process.wait().await;
    let message = process.stderr();
    assert!(matches!(status.code(), Some(1 | 2)), "{status}: {message}");
    assert_eq!(process.stdout(), "");
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
    message
}

async fn assert_one_sentence(process: &mut Process, parts: &[&str]) {
    let message = failure_message(process, parts).await;
    assert_eq!(message.lines().count(), 1, "{message}");
}

pub async fn assert_refuses(mut esker: Esker, parts: &[&str]) {
    esker.spawn();
    assert_one_sentence(esker.process(), parts).await;
}

/// Spawns a server with the data directory of `directory_of`, and the given addresses.
fn spawn_server(directory_of: &Esker, kafka_address: &str, http_address: &str) -> Process {
    let flags = ["serve", "--listen", kafka_address, "--http-listen", http_address, "--data-dir"];
    Process::spawn(directory_of.command(&flags).arg(directory_of.data_directory()))
}

#[tokio::test]
async fn a_misspelt_flag() {
    let mut esker = Esker::new().flag("--object-stor", "none");
    esker.spawn();
    failure_message(esker.process(), &["'--object-stor'", "'--object-store'"]).await;
}

#[tokio::test]
async fn a_store_of_an_unknown_kind() {
    let mut esker = Esker::new().flag("--object-store", "tape://shelf");
    esker.spawn();
    failure_message(esker.process(), &["tape://shelf", "s3://"]).await;
}

#[tokio::test]
async fn an_unknown_key_in_the_config_file() {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, "rakc = \"north\"\n").unwrap();
    let esker = Esker::new().flag("--config", file.path().to_str().unwrap());
    assert_refuses(esker, &["rakc", "rack"]).await;
}

#[tokio::test]
async fn a_port_in_use() {
    let (taken, free) = (Port::reserve(), Port::reserve());
    let _owner = TcpListener::bind(taken.address()).unwrap();
    let (esker, taken, free) = (Esker::new(), taken.to_string(), free.to_string());
    assert_one_sentence(&mut spawn_server(&esker, &taken, &free), &[&taken, "in use", "--listen"])
        .await;
    let parts = [&taken, "in use", "--http-listen"];
    assert_one_sentence(&mut spawn_server(&esker, &free, &taken), &parts).await;
}

#[tokio::test]
async fn a_locked_data_directory() {
    let mut owner = Esker::new().start().await;
    let ports = [Port::reserve(), Port::reserve()];
    let mut second = spawn_server(&owner, &ports[0].to_string(), &ports[1].to_string());
    let directory = owner.data_directory();
    assert_one_sentence(&mut second, &[directory.to_str().unwrap(), "--data-dir"]).await;
    owner.assert_quiet();
}

#[tokio::test]
async fn a_missing_bucket_or_a_refused_key() {
    let minio = Minio::start().await;
    let without_bucket = Esker::new().flag("--object-store", "s3://absent/esker");
    assert_refuses(
        without_bucket.variable("AWS_ENDPOINT_URL", &minio.endpoint()),
        &["absent", "create"],
    )
    .await;

    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"] {
        let mut with_wrong_key = Esker::new().on(&minio).variable(name, "not-the-key");
        with_wrong_key.spawn();
        assert_one_sentence(with_wrong_key.process(), &["refuse", "AWS_"]).await;
        assert!(name.ends_with("_ID") || !with_wrong_key.log().contains("not-the-key"));
    }
}
