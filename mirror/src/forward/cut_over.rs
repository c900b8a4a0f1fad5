//! Checks and repairs the copies, and then opens them to writers.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use esker_api_types::operator::Copy;
use esker_client::OffsetQuery;
use esker_segment::batch::{self, Header};

use super::mirror::Forward;
use crate::batches;
use crate::clusters::check_no_lag;
use crate::compare::{Comparison, Copies, Direction};
use crate::configuration::Plan;
use crate::event::Summary;
use crate::groups::Commit;
use crate::journal::{Entry, Fact};
use crate::offset_map::OffsetMap;
use crate::topic::{MIRRORED, Topic, each};

impl Forward {
    /// Changes nothing for writers until every check has passed.
    pub async fn cut_over(&self, topics: &[Topic]) -> Result<Summary> {
        // A second cut-over must not bring back an ACL or a setting that has been removed here.
        if topics.is_empty() {
            return Ok(Summary { topics: 0, groups: 0, compared_records: 0 });
        }
        let check_caught_up = async |topic: &Topic| check_no_lag(self.lag(topic).await?);
        let same_offset = |_: &Topic, _: i32, offset: i64| offset;
        each(topics, &check_caught_up).await?;
        let groups = self.copy_groups(topics, Commit::All).await?;
        self.clusters.check_groups(&groups, topics, &same_offset).await?;
        // This first plan only finds a conflict early. The source's ACLs may change meanwhile.
        Plan::new(&self.clusters).await?;
        self.journal.create().await?;
        let compared = each(topics, &async |topic| self.compare_and_repair(topic).await).await?;
        each(topics, &check_caught_up).await?;
        self.clusters.check_groups(&groups, topics, &same_offset).await?;
        // A group may have made its first commit during the comparison.
        let groups = self.copy_groups(topics, Commit::All).await?;
        self.clusters.check_groups(&groups, topics, &same_offset).await?;

        each(topics, &async |topic| self.record_ends(topic).await).await?;
        Plan::new(&self.clusters).await?.apply(&self.clusters).await?;
        each(topics, &async |topic| self.open(topic).await).await?;
        let compared_records = compared.into_iter().sum();
        Ok(Summary { topics: topics.len(), groups: groups.len(), compared_records })
    }

    /// Returns how many records are the same on both sides.
    async fn compare_and_repair(&self, topic: &Topic) -> Result<u64> {
        let mut total = 0;
        for (partition, end) in topic.offsets(&self.clusters.source, OffsetQuery::End).await? {
            let (clusters, map) = (&self.clusters, OffsetMap::identity(end));
            let copies = Copies { clusters, topic, partition, map, direction: Direction::Forward };
            self.check_source_ends_at(&copies).await?;
            if topic.is_compacted {
                self.abort_open_transactions(&copies).await?;
            }
            let Comparison { equal_records, repairs } = copies.compare().await?;
            for indexes in batches::split(&repairs, topic.batch_bytes_max) {
                self.append_repair(&copies, batches::build(&repairs[indexes]).finish()).await?;
            }
            copies.report_repairs(&repairs);
            total += equal_records;
        }
        Ok(total)
    }

    /// The source has no open transaction, so it has compacted away the marker of any that is open
    /// here. It does so only once none of the transaction's records is left.
    async fn abort_open_transactions(&self, copies: &Copies<'_>) -> Result<()> {
        let (target, name, partition) =
            (&self.clusters.target, &copies.topic.name, copies.partition);
        let mut aborted_at = None;
        loop {
            let end = target.offset(name, partition, OffsetQuery::End).await?;
            let stable = target.offset(name, partition, OffsetQuery::Latest).await?;
            // The comparison reports a transaction that the marker has not ended.
            if stable >= end || aborted_at == Some(stable) {
                return Ok(());
            }
            let first = target.batch_header(name, partition, stable).await?;
            let first = first.with_context(|| format!("offset {stable} can't be read"))?;
            let now_ms = jiff::Timestamp::now().as_millisecond();
            let marker = batch::end_marker(first.producer_id, first.producer_epoch, false, now_ms);
            self.append_repair(copies, marker).await?;
            aborted_at = Some(stable);
            self.clusters.reporter.notice(format!(
                "Partition {name}-{partition}: aborted the transaction at offset {stable}, whose \
                 records and marker the source has compacted away."
            ));
        }
    }

    /// The batch takes offsets that the source has not used. The journal says so first, or a later
    /// run would refuse a copy that is longer than its source.
    async fn append_repair(&self, copies: &Copies<'_>, batch: Bytes) -> Result<()> {
        let Copies { topic, partition, .. } = *copies;
        let from = self.check_source_ends_at(copies).await?;
        let until = from + i64::from(Header::parse(&batch)?.record_count);
        let fact = Fact::CutOver { kafka_end: copies.map.end, esker_end: until };
        self.journal.append(vec![Entry::new(topic, partition, fact)]).await?;

        let mut batch = batch.to_vec();
        batch[..size_of::<i64>()].copy_from_slice(&from.to_be_bytes());
        let copy = Copy { topic: topic.name.clone(), partition, from, until, log_start: None };
        let end = self.clusters.target.copy(copy, batch.into()).await?;
        ensure!(end == until, "another mirror writes to it: stop that one, and cut over again");
        Ok(())
    }

    /// Checks that the source has not grown, and that all of it is copied. Returns the copy's end.
    async fn check_source_ends_at(&self, copies: &Copies<'_>) -> Result<i64> {
        let (name, partition) = (&copies.topic.name, copies.partition);
        let here = self.clusters.target.offset(name, partition, OffsetQuery::End).await?;
        let there = self.clusters.source.offset(name, partition, OffsetQuery::End).await?;
        check_no_lag(there - here.min(copies.map.end))?;
        Ok(here)
    }

    /// Notes where the way back would begin.
    async fn record_ends(&self, topic: &Topic) -> Result<()> {
        let here = topic.offsets(&self.clusters.target, OffsetQuery::End).await?;
        let mut entries = Vec::new();
        for (partition, kafka_end) in topic.offsets(&self.clusters.source, OffsetQuery::End).await?
        {
            let esker_end = here[&partition];
            // Repairs make the copy longer, which could hide the source's latest records.
            let history = self.journal.history(topic.ids, partition);
            let is_repaired = history.esker_end() == esker_end;
            let copied_end = if is_repaired { history.kafka_end() } else { esker_end };
            check_no_lag(kafka_end - copied_end)?;
            entries.push(Entry::new(topic, partition, Fact::CutOver { kafka_end, esker_end }));
        }
        self.journal.append(entries).await
    }

    async fn open(&self, topic: &Topic) -> Result<()> {
        for index in &topic.partitions {
            self.clusters.target.seal_copy(&topic.name, *index).await?;
        }
        let opened = [(MIRRORED.to_owned(), Some("false".to_owned()))];
        Ok(self.clusters.target.alter_settings(&topic.name, &opened).await?)
    }
}
