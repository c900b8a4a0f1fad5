//! A lag tool, which follows a group's position in `__consumer_offsets`.

use esker_metadata::catalog::shard_of;

use super::{Client, retry};
use crate::rng;

const TOPIC: &str = "__consumer_offsets";

impl Client {
    pub async fn watch_position(mut self, group: usize) {
        while self.rest(8).await {
            let rereads = rng::chance(10);
            if self.read_offsets_topic(group, rereads).await.is_none() {
                self.back_off().await;
            }
        }
    }

    /// The reader must reach the last commit from wherever the faults have left it.
    pub async fn audit_offsets_topic(&mut self, group: usize) {
        while !retry!(self.read_offsets_topic(group, false)) {}
        let mut history = self.cluster.history.lock();
        let position = history.offsets_topics[group].position;
        history.positions[group].fetched(position.unwrap_or(-1));
    }

    /// Returns whether the reader has reached the end.
    async fn read_offsets_topic(&mut self, group: usize, rereads: bool) -> Option<bool> {
        let from = if rereads { 0 } else { self.cluster.history.lock().offsets_topics[group].next };
        let partition = shard_of(&group.to_string()) as i32;
        let (fetched, end) = self.fetch_committed(TOPIC, partition, from).await?;
        let records = fetched.records().expect("a batch of __consumer_offsets is malformed");
        self.cluster.history.lock().offsets_topics[group].fetched(group, records);
        Some(fetched.next >= end)
    }
}
