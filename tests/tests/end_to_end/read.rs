//! Reads a whole topic with Esker's own client.

use esker_client::{Client, Consumer, OffsetQuery, Record};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored {
    pub partition: i32,
    pub offset: i64,
    pub record: Record,
}

/// The committed records that a topic has now, in order of partition and offset.
pub async fn read_topic(client: &Client, topic: &str) -> Vec<Stored> {
    let partitions = client.topic(topic).await.unwrap().indexes();
    let offsets = async |query| client.offsets(topic, &partitions, query).await.unwrap();
    let (starts, ends) = (offsets(OffsetQuery::Earliest).await, offsets(OffsetQuery::Latest).await);
    let mut consumer = Consumer::new(client, topic, starts);
    let mut stored = Vec::new();
    while ends.iter().any(|(partition, end)| consumer.positions()[partition] < *end) {
        for fetched in consumer.poll().await.unwrap() {
            let partition = fetched.partition;
            let records = fetched.records().unwrap().into_iter();
            stored.extend(records.map(|(offset, record)| Stored { partition, offset, record }));
        }
    }
    stored.sort_by_key(|each| each.partition);
    stored
}
