//! A client inside each node. It writes and reads through the node's own listener, in a partition that
//! the node leads, and now and then follows its record into the bucket.

use std::sync::Arc;
use std::time::Duration;

use esker_client::{Connection, check, text};
use esker_metadata::catalog::{Command, Layout};
use esker_metadata::settings::Alteration;
use esker_metadata::topic_name::CANARY;
use esker_partition::Partition;
use esker_protocol::message;
use esker_security::Principal;
use esker_segment::batch::{Batches, Builder, HEADER_BYTES};
use esker_tiering::Reader;
use esker_types::{Offset, TopicId};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use crate::monitor::{CanaryConfig, Monitor};

/// One probe in this many also checks the bucket.
const BUCKET_STRIDE: u64 = 40;
const PROBE_TIME_MAX: Duration = Duration::from_secs(10);
const ELECTION_TIME_MAX: Duration = Duration::from_secs(5);
const BUCKET_TIME_MAX: Duration = Duration::from_secs(30);
const PARTITIONS_PER_NODE_MAX: usize = 3;
const READ_BYTES_MAX: usize = 1 << 20;
const SETTINGS: [(&str, &str); 3] =
    [("retention.ms", "3600000"), ("segment.ms", "1200000"), ("fragment.ms", "1200000")];

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The partition, the offset and the batch that a probe wrote.
struct WrittenBatch(Arc<Partition>, i64, bytes::Bytes);

pub async fn run(monitor: Arc<Monitor>, mut bound: std::net::SocketAddr) {
    let Some(CanaryConfig { interval, address, credentials }) = monitor.config.canary.clone()
    else {
        return;
    };
    if credentials.is_none() && (monitor.security.controls_access || monitor.config.has_tls) {
        monitor.canary.lock().is_locked_out = true;
        return;
    }
    if bound.ip().is_unspecified() {
        bound.set_ip(if bound.is_ipv4() {
            [127, 0, 0, 1].into()
        } else {
            std::net::Ipv6Addr::LOCALHOST.into()
        });
    }
    // A certificate is for the advertised name, which may otherwise mean nothing on this machine.
    let advertised = credentials
        .as_ref()
        .and(monitor.config.advertise.as_ref())
        .map(|(host, port)| format!("{host}:{port}"));
    let (address, credentials) =
        (advertised.or(address).unwrap_or(bound.to_string()), credentials.unwrap_or_default());
    let mut is_bucket_due = false;
    for count in 0_u64.. {
        sleep(interval).await;
        let probing = async {
            probe(&monitor, &Connection::open_with(&address, credentials.clone()).await?).await
        };
        let probed = run_counted(&monitor, "log", PROBE_TIME_MAX, probing).await;
        monitor.canary.lock().error = probed.as_ref().err().cloned();
        is_bucket_due |= count.is_multiple_of(BUCKET_STRIDE);
        match probed {
            Ok(Some(written)) if is_bucket_due && written.0.state.uploader().is_some() => {
                let began = Instant::now();
                let error = run_counted(
                    &monitor,
                    "bucket",
                    BUCKET_TIME_MAX,
                    probe_bucket(&monitor, written),
                )
                .await
                .err();
                let seen = &mut *monitor.canary.lock();
                seen.bucket_ms = error.is_none().then(|| began.elapsed().as_secs_f64() * 1000.0);
                is_bucket_due = error.is_some();
                seen.bucket_error = error;
            }
            Ok(None) => *monitor.canary.lock() = Default::default(),
            _ => {}
        }
    }
}

async fn run_counted<T>(
    monitor: &Monitor,
    path: &'static str,
    limit: Duration,
    work: impl Future<Output = Outcome<T>>,
) -> Result<T, String> {
    let outcome = timeout(limit, work)
        .await
        .unwrap_or_else(|_| Err(format!("there was no answer in {limit:?}").into()));
    let counters = &monitor.metrics.canary[path];
    counters.probes.inc();
    counters.errors.inc_by(outcome.is_err().into());
    outcome.map_err(|error| error.to_string())
}

/// Ensures that one of the canary topic's partitions prefers this node, and returns a partition
/// that the node leads. Nodes that race here agree at the next probe.
async fn ensure_partition(monitor: &Monitor) -> Outcome<Option<Arc<Partition>>> {
    let catalog = monitor.cluster.catalog();
    let (nodes, topic) = (catalog.nodes.len(), catalog.topics.by_name(CANARY));
    let is_draining = catalog.nodes.get(&monitor.cluster.id()).is_none_or(|it| it.draining);
    let command = match topic {
        None => Some(Command::CreateTopic {
            id: TopicId(Uuid::from_u128(monitor.cluster.host.random.u128())),
            name: CANARY.to_owned(),
            layout: Layout::Spread { partitions: nodes as i32, replication_factor: -1 },
            settings: SETTINGS.map(|(name, value)| Alteration::set(name, Some(value))).into(),
        }),
        Some(topic)
            if is_draining
                || topic
                    .partitions
                    .iter()
                    .any(|it| it.replicas.first() == Some(&monitor.cluster.id())) =>
        {
            None
        }
        Some(topic) => (topic.partitions.len() < PARTITIONS_PER_NODE_MAX * nodes).then(|| {
            Command::AddPartitions {
                topic: topic.id,
                total: (topic.partitions.len() + nodes) as i32,
                assignment: None,
            }
        }),
    };
    if let Some(command) = command
        && let Err(error) =
            monitor.security.change_catalog(&Principal::node(), command, false).await
        && monitor.cluster.catalog().version == catalog.version
    {
        return Err(format!("its topic can't be made: {error}").into());
    }
    let catalog = monitor.cluster.catalog();
    let ids = Vec::from_iter(
        catalog.topics.by_name(CANARY).into_iter().flat_map(|it| it.partition_ids()),
    );
    // A new topic has yet to elect its leaders.
    let elected = async {
        while ids.iter().all(|id| monitor.cluster.leader(*id).is_none()) {
            sleep(ELECTION_TIME_MAX / 100).await;
        }
    };
    timeout(ELECTION_TIME_MAX, elected).await.or(Err("no partition of its topic has a leader"))?;
    Ok(ids.iter().filter_map(|id| monitor.partitions.get(*id)).find(|it| it.leading().is_some()))
}

/// Writes a record and reads it back. A node that leads none of the partitions is only asked for
/// metadata.
async fn probe(monitor: &Monitor, connection: &Connection) -> Outcome<Option<WrittenBatch>> {
    let Some(partition) = ensure_partition(monitor).await? else {
        connection
            .call(&message!(kafka_protocol::messages::MetadataRequest {
                topics: (Some(Vec::new()))
            }))
            .await?;
        return Ok(None);
    };
    let (index, mut batch) = (partition.id.index, Builder::new());
    batch.push(
        monitor.cluster.host.clock.now_ms(),
        None,
        Some(monitor.cluster.host.random.u64().to_string().as_bytes()),
        &[],
    );
    let (batch, began) = (batch.finish(), Instant::now());
    let exchange = async {
        let offset = connection.produce(CANARY, index, -1, batch.clone()).await?.await?;
        let published = began.elapsed();
        let request = message!(FetchRequest {
            max_wait_ms: 5000,
            min_bytes: 1,
            topics: [FetchTopic {
                topic: (text(CANARY)),
                partitions: [FetchPartition {
                    partition: (index),
                    fetch_offset: (offset),
                    partition_max_bytes: 1024
                }]
            }]
        });
        let answer = connection
            .call_at(12, &request)
            .await?
            .responses
            .into_iter()
            .flat_map(|it| it.partitions)
            .next()
            .unwrap_or_default();
        check(answer.error_code, None)?;
        compare(&answer.records.unwrap_or_default(), offset, &batch).map(|()| (offset, published))
    };
    let (offset, published) = match exchange.await {
        // The leader has changed. Clients go to the new leader, and that node's canary probes it.
        Err(_) if partition.leading().is_none() => return Ok(None),
        outcome => outcome?,
    };
    let (delay, seen) = (began.elapsed(), &mut *monitor.canary.lock());
    monitor.metrics.canary_publish_seconds.observe(published.as_secs_f64());
    monitor.metrics.canary_delay_seconds.observe(delay.as_secs_f64());
    [seen.publish_ms, seen.delay_ms] = [published, delay].map(|it| Some(it.as_secs_f64() * 1000.0));
    Ok(Some(WrittenBatch(partition, offset, batch)))
}

fn compare(read: &[u8], offset: i64, written: &[u8]) -> Outcome<()> {
    let found = Batches(read).flatten().find(|(header, _)| header.base_offset.0 == offset);
    let is_same = found.is_some_and(|(_, batch)| batch[HEADER_BYTES..] == written[HEADER_BYTES..]);
    if !is_same {
        return Err(format!("offset {offset} does not read back as it was written").into());
    }
    Ok(())
}

/// Reads the batch from the bucket as a reader without the cluster would: from the published root,
/// and with no cache.
async fn probe_bucket(
    monitor: &Monitor,
    WrittenBatch(partition, offset, batch): WrittenBatch,
) -> Outcome<()> {
    let (archive, uploader) =
        monitor.archive.as_ref().zip(partition.state.uploader()).ok_or("it is not uploading")?;
    uploader.flush(Offset(offset + 1)).await?;
    let root = archive
        .bucket()
        .read_root(partition.id)
        .await?
        .ok_or("no root is published")?
        .published
        .root;
    let reader = Reader::new(
        archive.bucket().clone(),
        16 * READ_BYTES_MAX as u64,
        monitor.cluster.host.background.clone(),
    );
    compare(
        &reader.read(partition.id, root, Offset(offset), READ_BYTES_MAX, true).await?.concat(),
        offset,
        &batch,
    )
}
