//! Encodes Kafka requests, including those that prepare a new node for fuzzing.

use esker_protocol::{SERVED, encode_request, message};
use esker_segment::batch::Compression;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Request, StrBytes};

use crate::forge;

pub fn text<T: From<StrBytes>>(text: &'static str) -> T {
    StrBytes::from_static_str(text).into()
}

/// The request in each version that has the fields which it sets, oldest first.
pub fn frames<T: Request>(request: T) -> Vec<Vec<u8>> {
    let served = SERVED.iter().find(|served| served.key as i16 == T::KEY).expect("it is served");
    let encoded = (served.min..=served.max).flat_map(|it| encode_request(&request, it, 0, ""));
    encoded.map(|frame| frame[4..].to_vec()).collect()
}

pub fn create_topic() -> Vec<Vec<u8>> {
    use create_topics_request::*;
    frames(message!(CreateTopicsRequest {
        topics: [CreatableTopic {
            name: (text("t")),
            num_partitions: 1,
            replication_factor: 1,
            configs: [CreatableTopicConfig {
                name: (text("retention.ms")),
                value: (Some(text("-1")))
            }]
        }]
    }))
}

pub fn produce() -> Vec<Vec<u8>> {
    use produce_request::*;
    let records = Some(forge::batch(Compression::None, 0).into());
    frames(message!(ProduceRequest {
        acks: 1,
        topic_data: [TopicProduceData {
            name: (text("t")),
            partition_data: [PartitionProduceData { records: (records) }]
        }]
    }))
}

pub fn preparation() -> [Vec<u8>; 2] {
    [create_topic().remove(0), produce().remove(0)]
}
