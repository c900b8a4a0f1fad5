//! A mirror from Kafka to Esker, and how far it has come.

use std::collections::BTreeMap;

use anyhow::Result;
use esker_client::OffsetQuery;

use crate::clusters::Clusters;
use crate::groups::Commit;
use crate::journal::Journal;
use crate::topic::Topic;

pub struct Forward {
    pub clusters: Clusters,
    pub journal: Journal,
}

impl Forward {
    /// The offsets that the source has and the copy lacks.
    pub async fn lag(&self, topic: &Topic) -> Result<i64> {
        let here = topic.offsets(&self.clusters.target, OffsetQuery::End).await?;
        let there = topic.offsets(&self.clusters.source, OffsetQuery::End).await?;
        Ok(there.iter().map(|(index, end)| (end - here[index]).max(0)).sum())
    }

    /// A position beyond the copy's end is held back to that end.
    pub async fn copy_groups(&self, topics: &[Topic], commit: Commit) -> Result<Vec<String>> {
        let mut ends = BTreeMap::new();
        for topic in topics {
            ends.insert(&topic.name, topic.offsets(&self.clusters.target, OffsetQuery::End).await?);
        }
        let held_back =
            |topic: &Topic, partition: i32, offset: i64| offset.min(ends[&topic.name][&partition]);
        self.clusters.copy_groups(topics, &held_back, commit).await
    }
}
