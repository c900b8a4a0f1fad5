//! Copies batches as they are: aborted ones and markers too, but none of a transaction that is open.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use esker_client::{Consumer, Error, OffsetQuery, Offsets};
use esker_protocol::operator::Copy;
use futures::future::try_join_all;
use tokio::time::Instant;

use super::{Mirror, Topic};
use crate::output::remark;

const FETCH_BYTES: i32 = 4 << 20;
/// A topic that is far behind gives the others their turn after this long.
const TURN: Duration = Duration::from_secs(5);

impl Mirror {
    /// Takes one turn, and returns the bytes copied. They are 0 only if there was nothing to copy.
    pub(super) async fn copy(&self, topic: &Topic) -> Result<u64> {
        // In this order, a copy that is ahead is not merely one that another mirror has just fed.
        let mut positions = topic.offsets(&self.target, OffsetQuery::End).await?;
        let ends = topic.offsets(&self.source, OffsetQuery::Latest).await?;
        for (index, position) in &positions {
            ensure!(
                *position <= ends[index]
                    || *position
                        <= self.source.offset(&topic.name, *index, OffsetQuery::End).await?,
                "partition {index} is longer here than in the source, which may have been made \
                 again: delete the topic here, and mirror again"
            );
        }
        positions.retain(|index, position| *position < ends[index]);
        let consumer = Consumer::new(&self.source, &topic.name, positions.clone());
        let (mut consumer, began) = (consumer.with_fetch_bytes(FETCH_BYTES), Instant::now());
        // The source's log starts, where they are beyond the copy's end.
        let (mut starts, mut size_bytes) = (Offsets::new(), u64::from(!positions.is_empty()));
        while !positions.is_empty() && began.elapsed() < TURN {
            let pieces = match consumer.poll().await {
                Err(Error::OutOfRange { partition: index, offset }) => {
                    let start =
                        self.source.offset(&topic.name, index, OffsetQuery::Earliest).await?;
                    ensure!(
                        start > offset,
                        "partition {index} of the source ends before offset {offset}"
                    );
                    if offset > 0 {
                        let name = &topic.name;
                        remark(format_args!(
                            "Offsets {offset} to {start} of {name}-{index} left the source uncopied."
                        ));
                    }
                    starts.insert(index, start);
                    consumer.seek(index, start);
                    // With nothing after the start, no batch will come to show the gap.
                    Vec::from_iter((start >= ends[&index]).then(|| (index, start, Bytes::new())))
                }
                fetched => {
                    fetched?.into_iter().map(|it| (it.partition, it.next, it.bytes)).collect()
                }
            };
            let copies = pieces.iter().map(async |(index, until, records)| {
                let (partition, from, until) = (*index, positions[index], *until);
                let log_start = starts.get(index).copied().filter(|_| from == 0);
                let copy = Copy { topic: topic.name.clone(), partition, from, until, log_start };
                self.target.copy(copy, records.clone()).await
            });
            let copied = try_join_all(copies).await?;
            for ((index, until, records), end) in pieces.into_iter().zip(copied) {
                size_bytes += records.len() as u64;
                positions.insert(index, end);
                // A retry, or another mirror, can leave the copy elsewhere. The next turn finds it.
                if end != until || end >= ends[&index] {
                    positions.remove(&index);
                    consumer.unassign(index);
                }
            }
        }
        Ok(size_bytes)
    }
}
