//! Copies batches as they are: aborted ones and markers too, but none of a transaction that is open.

use anyhow::{Result, ensure};
use esker_api_types::operator::Copy;
use esker_client::{Error, Fetched, OffsetQuery, Offsets};
use futures::future::try_join_all;
use tokio::time::Instant;

use super::mirror::Forward;
use crate::clusters::TURN_MAX;
use crate::topic::Topic;

impl Forward {
    /// Takes one turn. Returns whether the copy has all that the source had when the turn began.
    pub async fn copy(&self, topic: &Topic) -> Result<bool> {
        let (mut positions, ends) = self.partitions_behind(topic).await?;
        if positions.is_empty() {
            return Ok(true);
        }
        let mut starts = topic.offsets(&self.clusters.source, OffsetQuery::Earliest).await?;
        starts.retain(|index, start| positions.get(index).is_some_and(|at| at < start));
        let mut pieces = self.emptied(topic, &starts).await?;
        let mut wanted = positions.clone();
        wanted.extend(&starts);
        let mut consumer = self.clusters.take_consumer(topic, wanted);

        let (began, mut is_caught_up) = (Instant::now(), true);
        loop {
            let copies = pieces.iter().map(|piece| self.append(topic, piece, &positions, &starts));
            let copied = try_join_all(copies).await?;
            for (Fetched { partition, next, .. }, end) in pieces.into_iter().zip(copied) {
                positions.insert(partition, end);
                // A retry, or another mirror, can leave the copy elsewhere. The next turn finds it.
                if end != next || end >= ends[&partition] {
                    is_caught_up &= end >= ends[&partition];
                    positions.remove(&partition);
                    consumer.unassign(partition);
                }
            }
            if positions.is_empty() || began.elapsed() >= TURN_MAX {
                break;
            }
            pieces = match consumer.poll().await {
                // Its start has moved since the turn began, which the next turn finds too.
                Err(Error::OutOfRange { partition, .. }) => {
                    is_caught_up = false;
                    positions.remove(&partition);
                    consumer.unassign(partition);
                    Vec::new()
                }
                fetched => fetched?,
            };
        }
        self.clusters.return_consumer(consumer);
        Ok(is_caught_up && positions.is_empty())
    }

    /// The copy's end in each partition that is behind, and the source's stable ends.
    async fn partitions_behind(&self, topic: &Topic) -> Result<(Offsets, Offsets)> {
        // In this order, a copy that is ahead is not merely one that another mirror has just fed.
        let mut positions = topic.offsets(&self.clusters.target, OffsetQuery::End).await?;
        let ends = topic.offsets(&self.clusters.source, OffsetQuery::Latest).await?;
        for (&index, &position) in positions.iter().filter(|(index, at)| **at > ends[index]) {
            let end = self.clusters.source.offset(&topic.name, index, OffsetQuery::End).await?;
            let history = self.journal.history(topic.ids, index);
            let is_repaired = end == history.kafka_end() && position <= history.esker_end();
            ensure!(
                position <= end || is_repaired,
                "partition {index} is longer here than in the source, which may have been made \
                 again: delete the topic here, and mirror again"
            );
        }
        positions.retain(|index, position| *position < ends[index]);
        Ok((positions, ends))
    }

    /// Returns where the copy ends afterwards.
    async fn append(
        &self,
        topic: &Topic,
        piece: &Fetched,
        positions: &Offsets,
        starts: &Offsets,
    ) -> Result<i64> {
        let (partition, from) = (piece.partition, positions[&piece.partition]);
        let log_start = starts.get(&partition).copied().filter(|start| from < *start);
        // What the source had dropped before the copy began is no loss.
        if let Some(start) = log_start.filter(|_| from > 0) {
            self.clusters.report_expired(topic, partition, from, start);
        }
        self.clusters.count_copied(piece.bytes.len());
        let copy =
            Copy { topic: topic.name.clone(), partition, from, until: piece.next, log_start };
        // An Esker source fills a gap with an empty batch, which may begin before the copy's end.
        let filler = piece.batches().next().map(|(header, _)| header);
        let filler = filler.filter(|it| it.record_count == 0 && it.base_offset.0 < from);
        let batches = piece.bytes.slice(filler.map_or(0, |it| it.size_bytes)..);
        Ok(self.clusters.target.copy(copy, batches).await?)
    }

    /// With nothing after a partition's start, no batch will come to show the gap.
    async fn emptied(&self, topic: &Topic, starts: &Offsets) -> Result<Vec<Fetched>> {
        if starts.is_empty() {
            return Ok(Vec::new());
        }
        let ends = topic.offsets(&self.clusters.source, OffsetQuery::End).await?.into_iter();
        let ends = ends.filter(|(index, end)| starts.get(index) == Some(end));
        Ok(ends
            .map(|(partition, next)| Fetched { partition, next, ..Fetched::default() })
            .collect())
    }
}
