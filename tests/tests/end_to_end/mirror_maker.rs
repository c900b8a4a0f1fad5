//! Apache Kafka's MirrorMaker 2, from a real Kafka into Esker.

use std::fs;
use std::path::Path;

use esker_client::{Client, OffsetQuery};
use esker_segment::batch::{Batches, Builder, Compression};
use esker_tests::{Esker, Kafka, KafkaOptions, Port, Process, WAIT_LIMIT, eventually, tools};
use tempfile::TempDir;

use crate::log::{Log, create_topic};

const KEYS: i64 = 1000;
const MONTH_MS: i64 = 30 * 24 * 3_600_000;

fn start_mirror_maker(source: &str, target: &str, port: &Port, directory: &Path) -> Process {
    let converter = "org.apache.kafka.connect.converters.ByteArrayConverter";
    let worker = format!(
        "bootstrap.servers={target}
        listeners=http://{port}
        key.converter={converter}
        value.converter={converter}
        plugin.discovery=service_load
        offset.storage.file.filename={}",
        directory.join("offsets").display()
    );
    let connector = format!(
        "name=mirror
        connector.class=org.apache.kafka.connect.mirror.MirrorSourceConnector
        source.cluster.alias=kafka
        source.cluster.bootstrap.servers={source}
        target.cluster.alias=esker
        target.cluster.bootstrap.servers={target}
        topics=table,events
        replication.factor=1
        offset-syncs.topic.replication.factor=1
        sync.topic.acls.enabled=false
        sync.topic.configs.interval.seconds=1"
    );
    let mut command = tools::mirror_maker();
    for (name, settings) in [("worker", worker), ("connector", connector)] {
        let file = directory.join(format!("{name}.properties"));
        fs::write(&file, settings).unwrap();
        command.arg(file);
    }
    Process::spawn(&mut command)
}

#[tokio::test]
async fn mirror_maker_copies_a_compacted_compressed_topic_and_syncs_settings() {
    let (kafka, mut node) =
        tokio::join!(Kafka::start(KafkaOptions::default()), Esker::new().start());
    let connect = async |address: String| {
        Client::connect(&address).await.unwrap().with_retry_timeout(WAIT_LIMIT)
    };
    let (source, target) = (connect(kafka.bootstrap()).await, connect(node.bootstrap()).await);
    let definition = [
        ("cleanup.policy", "compact"),
        ("compression.type", "lz4"),
        ("segment.index.bytes", "1048576"),
    ];
    let table = Log::create(&source, "table", &definition).await;
    create_topic(&source, "events", 1, &[("retention.ms", "86400000")]).await;
    let month_ago_ms = jiff::Timestamp::now().as_millisecond() - MONTH_MS;
    let mut builder = Builder::new();
    for key in 0..KEYS {
        builder.push(month_ago_ms, Some(key.to_string().as_bytes()), Some(b"value"), &[]);
    }
    table.produce(builder.finish()).await.unwrap();

    let (port, directory) = (Port::reserve(), TempDir::new().unwrap());
    let mut mirror_maker =
        start_mirror_maker(&kafka.bootstrap(), &node.bootstrap(), &port, directory.path());
    let without_retries = target.clone().with_retry_timeout(std::time::Duration::ZERO);
    eventually("the table is copied", async || {
        mirror_maker.assert_running();
        without_retries.offset("kafka.table", 0, OffsetQuery::End).await == Ok(KEYS)
    })
    .await;
    let setting = async |topic, key: &str| target.settings(topic).await.unwrap().remove(key)?.value;
    for (key, value) in definition {
        assert_eq!(setting("kafka.table", key).await.as_deref(), Some(value), "{key}");
    }

    let longer_retention = [("retention.ms".to_owned(), Some(MONTH_MS.to_string()))];
    source.alter_settings("events", &longer_retention).await.unwrap();
    eventually("the longer retention applies", async || {
        setting("kafka.events", "retention.ms").await == longer_retention[0].1
    })
    .await;

    assert_eq!(node.run(&["consume", "kafka.table"]).await.lines().count(), KEYS as usize);
    let copy = Log { client: target.clone(), topic: "kafka.table".into(), entries: Vec::new() };
    let fetched = copy.fetch(0).await.unwrap();
    let mut codecs = Vec::from_iter(Batches(&fetched).map(|it| it.unwrap().0.compression()));
    codecs.dedup();
    assert_eq!(codecs, [Ok(Compression::Lz4)]);
    node.assert_no_crash();
}
