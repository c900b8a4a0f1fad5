//! Every topic setting that Kafka describes: which values it takes, how it is described and
//! deleted, and what the settings for compression do to a batch.

use std::collections::BTreeSet;

use esker_client::text;
use esker_segment::batch::{Builder, Compression};
use esker_tests::Deployment;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::{CreateTopicsResponse, DescribeConfigsRequest};

use super::probe::Probe;
use super::records::{self, RECORDS_PER_BATCH, fetch, fetch_at, produce_request, random_batch};
use super::topics::{
    DELETE, RESOURCE_TOPIC, SET, alter_request, create_request, new_topic, with_setting,
};
use crate::log::{CODECS, FOREVER, LONG_AGO_MS, create_topic, new_producer_id};

const LATEST_ROUND: i16 = 20;
/// Kafka describes none of these: it hides the first, and has removed or never had the others.
const UNDESCRIBED: [&str; 5] = [
    "internal.segment.bytes",
    "message.downconversion.enable",
    "message.format.version",
    "message.timestamp.difference.max.ms",
    "no.such.setting",
];
/// Each is tried for every setting. The first that a setting takes is then stored and described.
const VALUES: &str = "true|0.25|compact,delete|LogAppendTime|lz4|0:1,1:1|5|7777777\
    |false|TRUE|yes||*|*,0:1|0:1,,1:1|0:x|delete|delete,delete|Delete|CreateTime|producer\
    |uncompressed|none|gzip|snappy|zstd|ZSTD|1.0|1.01|-0.1|0.5f|1e-2|NaN|inf| 6 |+6\
    |-9223372036854775808|-2147483649|-2147483648|-131073|-131072|-3|-2|-1|0|1|3|4|9|10|17|18|22|23\
    |1048575|1048576|2147483639|2147483640|2147483647|2147483648|9223372036854775807\
    |9223372036854775808";

/// The names to try, from Kafka's own description of a topic.
pub async fn names(kafka: &Deployment, other: &Deployment) -> Vec<String> {
    let client = kafka.client().await;
    create_topic(&client, "listed", 1, &[]).await;
    create_topic(&other.client().await, "listed", 1, &[]).await;
    let (ours, kafkas) = (synonyms(other).await, synonyms(kafka).await);
    assert!(kafkas.contains(&("max.message.bytes".into(), "message.max.bytes".into())));
    // Kafka lists its own defaults in hours, and the interval of its flusher.
    let has_twin = |name: &str| name.ends_with(".hours") || name.contains(".scheduler.");
    let missing = Vec::from_iter(kafkas.difference(&ours).filter(|(_, name)| !has_twin(name)));
    assert!(missing.is_empty(), "Kafka has these names for defaults: {missing:?}");
    let described = client.settings("listed").await.unwrap();
    assert!(described.contains_key("retention.ms"), "{described:?}");
    described.into_keys().chain(UNDESCRIBED.map(String::from)).collect()
}

/// Each topic setting, with each name under which it has a default.
async fn synonyms(deployment: &Deployment) -> BTreeSet<(String, String)> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(RESOURCE_TOPIC)
        .with_resource_name(text("listed"))
        .with_configuration_keys(None);
    let request = DescribeConfigsRequest::default()
        .with_resources(vec![resource])
        .with_include_synonyms(true);
    let broker = deployment.client().await.any_broker().await.unwrap();
    let settings = broker.call(&request).await.unwrap().results.remove(0).configs;
    let pairs = settings.iter().flat_map(|setting| {
        setting.synonyms.iter().map(|synonym| (setting.name.to_string(), synonym.name.to_string()))
    });
    pairs.collect()
}

pub async fn script(probe: &mut Probe<'_>, names: &[String]) {
    probe.round = LATEST_ROUND;
    for name in names {
        let accepted = try_values(probe, name).await;
        let topic = with_setting(new_topic(name, 1), name, accepted);
        let topic = if accepted.is_some() { topic } else { new_topic(name, 1) };
        probe.ask(&format!("with {name}"), create_request([topic])).await;
    }
    probe.settle().await;
    for name in names {
        describe(probe, "a given", name).await;
        // Kafka turns tiering off only together with this.
        let consent = (SET, "remote.log.delete.on.disable", Some("true"));
        let mut changes = vec![(DELETE, name.as_str(), None)];
        changes.extend((name == "remote.storage.enable").then_some(consent));
        probe.ask(&format!("delete {name}"), alter_request(name, &changes)).await;
    }
    let all = Vec::from_iter(names.iter().map(|name| (DELETE, name.as_str(), None)));
    probe.ask("delete all, as MirrorMaker does", alter_request("listed", &all)).await;
    probe.settle().await;
    for name in names {
        describe(probe, "the default of", name).await;
    }
    recompress(probe).await;
    limit_sizes(probe).await;
}

/// Returns the first value that is accepted.
async fn try_values(probe: &mut Probe<'_>, name: &str) -> Option<&'static str> {
    let topic_for = |place: usize, value: &str| {
        format!("dry-{place}-{}", value.replace(|it: char| !it.is_ascii_alphanumeric(), "-"))
    };
    let values = || VALUES.split('|').enumerate();
    let topics = values().map(|(place, value)| {
        with_setting(new_topic(&topic_for(place, value), 1), name, Some(value))
    });
    let pending = probe.send(&create_request(topics).with_validate_only(true)).await;
    let tidy = |answer: &mut CreateTopicsResponse| {
        answer.topics.iter_mut().for_each(|topic| topic.configs = None);
    };
    let answer = probe.receive(&format!("values of {name}"), pending, tidy).await;
    let is_accepted = |topic: String| {
        answer.topics.iter().any(|it| it.name.as_str() == topic && it.error_code == 0)
    };
    values().find(|(place, value)| is_accepted(topic_for(*place, value))).map(|(_, value)| value)
}

/// Each setting has a topic of its own name.
async fn describe(probe: &mut Probe<'_>, what: &str, name: &str) {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(RESOURCE_TOPIC)
        .with_resource_name(text(name))
        .with_configuration_keys(Some(vec![text(name)]));
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    probe.ask(&format!("{what} {name}"), request).await;
}

async fn recompress(probe: &mut Probe<'_>) {
    for target in ["uncompressed", "gzip", "snappy", "lz4", "zstd"] {
        let name = format!("stored-as-{target}");
        let place =
            records::new_topic(probe, &name, 1, &[FOREVER, ("compression.type", target)]).await;
        let producer_id = new_producer_id(&probe.client).await;
        for (codec, step) in CODECS.into_iter().zip(0..) {
            // The oldest version of Produce may not send zstd, whatever the topic stores.
            probe.round = if codec == Compression::Zstd { LATEST_ROUND } else { 0 };
            let builder = Builder::new().producer(producer_id, 0, step * RECORDS_PER_BATCH);
            let batch = Some(random_batch(&mut probe.rng, builder.compression(codec)));
            for what in ["a batch", "a repeat"] {
                let request = produce_request(place, -1, batch.clone());
                probe.ask(&format!("{what} in {codec:?}, {name}"), request).await;
            }
        }
        for round in [0, LATEST_ROUND] {
            probe.round = round;
            fetch(probe, &name, fetch_at(place, 0)).await;
        }
    }
}

async fn limit_sizes(probe: &mut Probe<'_>) {
    let expanding = [FOREVER, ("compression.type", "uncompressed"), ("max.message.bytes", "1000")];
    let limited = [FOREVER, ("max.decompressed.message.bytes", "1000")];
    let shrinking = [limited[0], limited[1], ("compression.type", "gzip")];
    for (name, settings) in
        [("expanding", &expanding[..]), ("limited", &limited), ("shrinking", &shrinking)]
    {
        let place = records::new_topic(probe, name, 1, settings).await;
        for codec in [Compression::None, Compression::Zstd] {
            // The first two are around a batch of 1000 bytes, and the others around such a record.
            for size_bytes in [930, 931, 993, 994] {
                let mut builder = Builder::new().compression(codec);
                builder.push(LONG_AGO_MS, None, Some(&vec![0; size_bytes]), &[]);
                let request = produce_request(place, -1, Some(builder.finish()));
                probe.ask(&format!("{name}, {size_bytes} bytes in {codec:?}"), request).await;
            }
        }
    }
}
