//! Checks and repairs Kafka's topics, before the clients go back to them.

use anyhow::{Result, ensure};
use esker_client::Record;
use esker_segment::batch::Compression;

use super::mirror::Back;
use super::records::Batch;
use crate::batches;
use crate::clusters::check_no_lag;
use crate::compare::{Comparison, Copies, Direction};
use crate::event::Summary;
use crate::groups::Commit;
use crate::journal::{Entry, Fact};
use crate::offset_map::Anchor;
use crate::topic::{Topic, each};

impl Back {
    pub async fn cut_over(&self, topics: &[Topic]) -> Result<Summary> {
        let check_caught_up = async |topic: &Topic| check_no_lag(self.lag(topic).await?);
        let translation = self.translation();
        each(topics, &check_caught_up).await?;
        let groups = self.clusters.copy_groups(topics, &translation, Commit::All).await?;
        self.clusters.check_groups(&groups, topics, &translation).await?;
        let compared = each(topics, &async |topic| self.compare_and_repair(topic).await).await;
        // A record that either side has taken meanwhile would also show as a difference.
        each(topics, &check_caught_up).await?;
        let compared_records = compared?.into_iter().sum();
        self.clusters.check_groups(&groups, topics, &translation).await?;
        // A group may have made its first commit during the comparison.
        let groups = self.clusters.copy_groups(topics, &translation, Commit::All).await?;
        self.clusters.check_groups(&groups, topics, &translation).await?;
        each(topics, &async |topic| self.copy_record_age_max(topic).await).await?;
        each(topics, &async |topic| self.record_return(topic).await).await?;
        Ok(Summary { topics: topics.len(), groups: groups.len(), compared_records })
    }

    /// Returns how many records are the same on both sides.
    async fn compare_and_repair(&self, topic: &Topic) -> Result<u64> {
        let mut total = 0;
        for (partition, position) in self.positions(topic).await? {
            let map = self.journal.history(topic.ids, partition).map.clone();
            let clusters = &self.clusters;
            let copies = Copies { clusters, topic, partition, map, direction: Direction::Back };
            let Comparison { equal_records, repairs } = copies.compare().await?;
            for indexes in batches::split(&repairs, topic.batch_bytes_max) {
                self.produce_repairs(&copies, position, &repairs[indexes]).await?;
            }
            copies.report_repairs(&repairs);
            total += equal_records;
        }
        Ok(total)
    }

    async fn produce_repairs(
        &self,
        copies: &Copies<'_>,
        esker_end: i64,
        records: &[Record],
    ) -> Result<()> {
        let Copies { topic, partition, .. } = *copies;
        check_no_lag(self.lag(topic).await?)?;
        let target = self.journal.history(topic.ids, partition).map.end;
        let anchors = vec![Anchor { target, source: esker_end, is_repair: true }];
        // A large record may fit only when it is compressed, and every Kafka takes gzip.
        let fits = batches::build(records).finish().len() <= topic.batch_bytes_max;
        let compression = if fits { Compression::None } else { Compression::Gzip };
        let batch = Batch { records, anchors, compression };
        let is_stored = self.produce(topic, partition, batch).await?;
        ensure!(
            is_stored,
            "Kafka did not confirm a repair: stop any other mirror, and cut over again"
        );
        Ok(())
    }

    /// A later run must not move the groups back to where they are in Esker.
    async fn record_return(&self, topic: &Topic) -> Result<()> {
        let entries = self.positions(topic).await?.into_iter().map(|(partition, esker_end)| {
            Entry::new(topic, partition, Fact::Returned { esker_end })
        });
        self.journal.append(entries.collect()).await
    }
}
