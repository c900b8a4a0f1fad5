//! One MirrorMaker 2 copies records, topic settings and group offsets both ways between Esker and
//! Apache Kafka.

use std::fs;
use std::ops::Range;

use esker_client::{Client, OffsetQuery, Producer, Record};
use esker_tests::{Deployment, Kafka, KafkaOptions, Process, Shape, tools};
use tempfile::NamedTempFile;

use crate::log::create_topic;
use crate::read::read_topic;
use crate::wait::{expect, until};

const TOPIC: &str = "orders";
const GROUP: &str = "billing";
const PARTITIONS: [i32; 2] = [0, 1];
const SETTINGS: [(&str, &str); 4] = [
    ("cleanup.policy", "compact,delete"),
    ("compression.type", "lz4"),
    ("max.message.bytes", "2000000"),
    ("retention.ms", "86400000"),
];

/// MirrorMaker syncs the settings of a new copy only once it has listed the target's topics again,
/// so that interval is shortened along with the others.
fn start_mirror_maker(esker: &Deployment, kafka: &Deployment, file: &NamedTempFile) -> Process {
    let mut settings = format!(
        "clusters=esker,kafka
        esker->kafka.enabled=true
        kafka->esker.enabled=true
        topics={TOPIC}
        groups={GROUP}
        replication.factor=-1
        checkpoints.topic.replication.factor=-1
        heartbeats.topic.replication.factor=-1
        offset-syncs.topic.replication.factor=-1
        config.storage.replication.factor=-1
        offset.storage.replication.factor=-1
        status.storage.replication.factor=-1
        offset.storage.partitions=1
        status.storage.partitions=1
        plugin.discovery=service_load
        offset.lag.max=0
        refresh.topics.interval.seconds=1
        sync.group.offsets.enabled=true
        sync.group.offsets.interval.seconds=1
        emit.checkpoints.interval.seconds=1
        sync.topic.configs.interval.seconds=1\n"
    );
    for (alias, deployment) in [("esker", esker), ("kafka", kafka)] {
        settings += &format!(
            "{alias}.bootstrap.servers={}
            {alias}.plugin.discovery=service_load
            {alias}.offset.flush.interval.ms=1000\n",
            deployment.bootstrap()
        );
    }
    fs::write(file, settings).unwrap();
    let class_path = [tools::installed("mirror_maker").join("*")];
    let class = "org.apache.kafka.connect.mirror.MirrorMaker";
    Process::spawn(tools::java_on(&class_path, tools::SMALL_JVM, class).arg(file.path()))
}

/// One direction of mirroring: [`TOPIC`] in the source is `copy` in the target.
struct Flow<'a> {
    source: &'a Client,
    target: &'a Client,
    copy: &'a str,
}

impl Flow<'_> {
    /// Writes records with keys of their own, and commits the group's offsets after them.
    async fn write(&self, keys: Range<i64>) {
        let mut producer = Producer::new(self.source, TOPIC).await.unwrap();
        let now_ms = jiff::Timestamp::now().as_millisecond();
        for key in keys {
            let record = Record {
                timestamp_ms: now_ms - key * 1000,
                key: Some(format!("order {key}").into()),
                value: (key % 10 != 0).then(|| format!("{key} for {}", self.copy).into()),
                headers: vec![("trace".into(), Some(key.to_string().into()))],
            };
            producer.send(None, &record).await.unwrap();
        }
        producer.flush().await.unwrap();
        let ends = self.source.offsets(TOPIC, &PARTITIONS, OffsetQuery::End).await.unwrap();
        self.source.commit(GROUP, TOPIC, &ends).await.unwrap();
    }

    /// The copy starts empty, so its records and its group have the same offsets as the source's.
    async fn await_records_and_group(&self) {
        let committed = self.source.committed(GROUP).await.unwrap().remove(TOPIC).unwrap();
        until(&format!("the group has its offsets in {}", self.copy), async || {
            let translated = self.target.committed(GROUP).await.unwrap().remove(self.copy);
            expect(translated, |translated| translated.as_ref() == Some(&committed))
        })
        .await;
        assert_eq!(read_topic(self.target, self.copy).await, read_topic(self.source, TOPIC).await);
    }

    async fn await_setting(&self, key: &str, value: &str) {
        until(&format!("{} has {key}={value}", self.copy), async || {
            let setting = self.target.settings(self.copy).await.unwrap().remove(key);
            expect(setting.and_then(|it| it.value), |found| found.as_deref() == Some(value))
        })
        .await;
    }

    async fn change_settings(&self) {
        let changes = [
            ("retention.ms".to_owned(), Some("172800000".to_owned())),
            ("compression.type".to_owned(), None),
        ];
        self.source.alter_settings(TOPIC, &changes).await.unwrap();
        self.await_setting("retention.ms", "172800000").await;
        self.await_setting("compression.type", "producer").await;
    }
}

#[tokio::test]
async fn records_settings_and_group_offsets_are_copied_both_ways() {
    let (esker, kafka) =
        tokio::join!(Deployment::start(Shape::Cluster), Kafka::start(KafkaOptions::default()));
    let kafka = Deployment::Kafka(kafka);
    let (on_esker, on_kafka) = (esker.client().await, kafka.client().await);
    let flows = [
        Flow { source: &on_kafka, target: &on_esker, copy: "kafka.orders" },
        Flow { source: &on_esker, target: &on_kafka, copy: "esker.orders" },
    ];
    for flow in &flows {
        create_topic(flow.source, TOPIC, PARTITIONS.len() as i32, &SETTINGS).await;
        flow.write(0..100).await;
    }

    let settings_file = NamedTempFile::new().unwrap();
    let mut mirror_maker = start_mirror_maker(&esker, &kafka, &settings_file);
    for flow in &flows {
        flow.await_records_and_group().await;
        for (key, value) in SETTINGS {
            flow.await_setting(key, value).await;
        }
        flow.change_settings().await;
        flow.write(100..200).await;
        flow.await_records_and_group().await;
    }
    mirror_maker.assert_running();
    esker.finish_without_crash();
}
