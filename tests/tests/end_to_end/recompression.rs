//! A topic's `compression.type`, with stock clients, transactions, levels and little memory.

use std::fs;

use esker_client::Client;
use esker_segment::batch::{Batches, Builder, Compression};
use esker_tests::{Esker, Process, WAIT_LIMIT};

use crate::log::{CODECS, Entry, FOREVER, LONG_AGO_MS, Log, batch, create_topic};
use crate::program::Program;

async fn connect(node: &Esker) -> Client {
    Client::connect(&node.bootstrap()).await.unwrap().with_retry_timeout(WAIT_LIMIT)
}

#[tokio::test]
async fn stock_clients_read_every_codec_and_transactions_stay_intact() {
    let mut node = Esker::new().start().await;
    let (client, bootstrap) = (connect(&node).await, node.bootstrap());
    let log = Log::create(&client, "payments", &[]).await;
    let names = ["uncompressed", "gzip", "snappy", "lz4", "zstd"];
    for (name, codec) in names.into_iter().zip(CODECS) {
        log.set("compression.type", name).await;
        // Restart, because a running partition applies a new setting slightly later than the
        // catalog does.
        node.kill();
        node.restart().await;
        let from = log.offset(crate::log::LATEST).await;
        let mut transact = Program::FranzGo.command("transact", &bootstrap, &["payments", "payer"]);
        Process::run(transact.args(["0:undone", "abort", &format!("0:{name}"), "commit"]), "")
            .await;
        let fetched = log.fetch(from).await.unwrap();
        let headers = Batches(&fetched).map(|it| it.unwrap().0).filter(|it| !it.is_control());
        let stored = Vec::from_iter(headers.map(|it| (it.compression(), it.is_transactional())));
        assert_eq!(stored, [(Ok(codec), true), (Ok(codec), true)]);
    }
    assert_eq!(Vec::from_iter(node.run(&["consume", "payments"]).await.lines()), names);
    let mut kcat = std::process::Command::new("kcat");
    kcat.args(["-C", "-e", "-q", "-b", &bootstrap, "-t", "payments"]);
    assert_eq!(Vec::from_iter(Process::run(&mut kcat, "").await.lines()), names);
    let class = "org.apache.kafka.tools.consumer.ConsoleConsumer";
    let mut java = esker_tests::tools::java(esker_tests::tools::SMALL_JVM, class);
    java.args(["--bootstrap-server", &bootstrap, "--topic", "payments", "--from-beginning"]);
    java.args(["--isolation-level", "read_committed", "--max-messages", "5"]);
    let printed = Process::run(&mut java, "").await;
    assert!(printed.ends_with(&(names.join("\n") + "\n")), "{printed}");
    node.assert_no_crash();
}

#[tokio::test]
async fn a_higher_level_stores_fewer_bytes() {
    let node = Esker::new().start().await;
    let client = connect(&node).await;
    let entry = |number: i64| Entry {
        timestamp_ms: LONG_AGO_MS,
        value: format!("order {} of customer {}", number * number, number % 97).into_bytes(),
    };
    for (codec, levels) in [("gzip", ["1", "9"]), ("zstd", ["-50", "22"])] {
        let mut sizes = Vec::new();
        for level in levels {
            let key = format!("compression.{codec}.level");
            let settings = [FOREVER, ("compression.type", codec), (&key, level)];
            let mut log = Log::create(&client, &format!("{codec}{level}"), &settings).await;
            log.append(Compression::Lz4, (0..2000).map(entry).collect()).await;
            log.assert_holds_from(0).await;
            sizes.push(log.fetch(0).await.unwrap().len());
        }
        assert!(sizes[1] < sizes[0], "{codec}: {sizes:?}");
    }
}

#[tokio::test]
async fn small_requests_that_expand_stay_within_the_memory_limit() {
    const BATCHES: usize = 200;
    let mut node = Esker::new().flag("--request-memory", "16MiB").start().await;
    let client = connect(&node).await;
    let settings =
        [FOREVER, ("compression.type", "uncompressed"), ("remote.storage.enable", "false")];
    create_topic(&client, "zeros", 1, &settings).await;
    let status = format!("/proc/{}/status", node.process().id());
    let peak_kib = || -> usize {
        let status = fs::read_to_string(&status).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        line.trim().trim_end_matches(" kB").parse().unwrap()
    };
    let before_kib = peak_kib();

    let zeros = [Entry { timestamp_ms: LONG_AGO_MS, value: vec![0; 1_000_000] }];
    let batch = batch(Builder::new().compression(Compression::Zstd), &zeros);
    let leader = client.leader("zeros", 0).await.unwrap().with_timeout(WAIT_LIMIT);
    let mut replies = Vec::new();
    for _ in 0..BATCHES {
        replies.push(leader.produce("zeros", 0, -1, batch.clone()).await.unwrap());
    }
    for (reply, offset) in replies.into_iter().zip(0_i64..) {
        assert_eq!(reply.await, Ok(offset));
    }
    let grown_kib = peak_kib() - before_kib;
    assert!(grown_kib < 100 << 10, "the node grew by {grown_kib} KiB");
    node.assert_no_crash();
}
