//! Copies batches as they are: aborted ones and markers too, but none of a transaction that is open.

use std::time::Duration;

use anyhow::{Result, ensure};
use esker_api_types::operator::Copy;
use esker_client::{Consumer, Error, Fetched, OffsetQuery, Offsets};
use futures::future::try_join_all;
use tokio::time::Instant;

use super::clusters::Mirror;
use super::topics::Topic;
use crate::output::remark;

const FETCH_BYTES: i32 = 4 << 20;
/// A topic that is far behind gives the others their turn after this long.
const TURN: Duration = Duration::from_secs(5);

pub struct Turn {
    pub size_bytes: u64,
    /// Whether the copy now has all that the source had when the turn began.
    pub is_caught_up: bool,
}

impl Mirror {
    pub(super) async fn copy(&self, topic: &Topic) -> Result<Turn> {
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
        let mut turn = Turn { size_bytes: 0, is_caught_up: true };
        if positions.is_empty() {
            return Ok(turn);
        }
        let mut starts = topic.offsets(&self.source, OffsetQuery::Earliest).await?;
        starts.retain(|index, start| positions.get(index).is_some_and(|at| at < start));
        let mut pieces = self.emptied(topic, &starts).await?;
        let mut wanted = positions.clone();
        wanted.extend(&starts);
        let spare = self.consumers.borrow_mut().pop();
        let mut consumer = match spare {
            Some(spare) => spare.turn_to(&topic.name, wanted),
            None => Consumer::new(&self.source, &topic.name, wanted),
        }
        .with_fetch_bytes(FETCH_BYTES);

        let began = Instant::now();
        loop {
            let copies = pieces.iter().map(async |piece| {
                let (partition, from) = (piece.partition, positions[&piece.partition]);
                let log_start = starts.get(&partition).copied().filter(|start| from < *start);
                let topic = topic.name.clone();
                if let Some(start) = log_start.filter(|_| from > 0) {
                    remark(format_args!(
                        "Offsets {from} to {start} of {topic}-{partition} left the source uncopied."
                    ));
                }
                let copy = Copy { topic, partition, from, until: piece.next, log_start };
                self.target.copy(copy, piece.bytes.clone()).await
            });
            let copied = try_join_all(copies).await?;
            for (Fetched { partition, next, bytes, .. }, end) in pieces.into_iter().zip(copied) {
                turn.size_bytes += bytes.len() as u64;
                positions.insert(partition, end);
                // A retry, or another mirror, can leave the copy elsewhere. The next turn finds it.
                if end != next || end >= ends[&partition] {
                    turn.is_caught_up &= end >= ends[&partition];
                    positions.remove(&partition);
                    consumer.unassign(partition);
                }
            }
            if positions.is_empty() || began.elapsed() >= TURN {
                break;
            }
            pieces = match consumer.poll().await {
                // Its start has moved since the turn began, which the next turn finds too.
                Err(Error::OutOfRange { partition, .. }) => {
                    turn.is_caught_up = false;
                    positions.remove(&partition);
                    consumer.unassign(partition);
                    Vec::new()
                }
                fetched => fetched?,
            };
        }
        self.consumers.borrow_mut().push(consumer);
        Ok(Turn { is_caught_up: turn.is_caught_up && positions.is_empty(), ..turn })
    }

    /// With nothing after a partition's start, no batch will come to show the gap.
    async fn emptied(&self, topic: &Topic, starts: &Offsets) -> Result<Vec<Fetched>> {
        if starts.is_empty() {
            return Ok(Vec::new());
        }
        let ends = topic.offsets(&self.source, OffsetQuery::End).await?.into_iter();
        let ends = ends.filter(|(index, end)| starts.get(index) == Some(end));
        Ok(ends
            .map(|(partition, next)| Fetched { partition, next, ..Fetched::default() })
            .collect())
    }
}
