//! Reads both sides as a consumer of committed records would, and compares them record by record.

use std::collections::VecDeque;

use anyhow::{Result, bail, ensure};
use esker_client::{Client, Consumer, OffsetQuery, Record};

use super::clusters::Mirror;
use super::topics::Topic;
use crate::progress::{Progress, Unit};

struct Reading {
    consumer: Consumer,
    end: i64,
    ahead: VecDeque<(i64, Record)>,
}

impl Reading {
    fn new(side: &Client, topic: &Topic, index: i32, start: i64, end: i64) -> Reading {
        let consumer = Consumer::new(side, &topic.name, [(index, start)].into());
        Reading { consumer, end, ahead: VecDeque::new() }
    }

    async fn next(&mut self) -> Result<Option<(i64, Record)>> {
        while self.ahead.is_empty() && self.consumer.positions().values().any(|at| *at < self.end) {
            for fetched in self.consumer.poll().await? {
                self.ahead.extend(fetched.records()?);
            }
        }
        Ok(self.ahead.pop_front().filter(|(offset, _)| *offset < self.end))
    }
}

impl Mirror {
    /// Returns how many records it compared. The source may have compacted some since they were
    /// copied, and either side may have let its oldest expire.
    pub(super) async fn verify(&self, topic: &Topic, last: Option<u32>) -> Result<u64> {
        let (progress, mut compared) = (Progress::start("Comparing", Unit::Things, None), 0);
        for (index, end) in topic.offsets(&self.target, OffsetQuery::End).await? {
            let stable = self.target.offset(&topic.name, index, OffsetQuery::Latest).await?;
            ensure!(
                stable == end,
                "the transaction at offset {stable} of partition {index} has no end"
            );
            let mut start = last.map_or(0, |last| end - i64::from(last));
            for side in [&self.source, &self.target] {
                start = start.max(side.offset(&topic.name, index, OffsetQuery::Earliest).await?);
            }
            let [mut there, mut here] = [&self.source, &self.target]
                .map(|side| Reading::new(side, topic, index, start, end));
            loop {
                let (original, mut copy) = tokio::try_join!(there.next(), here.next())?;
                let at = |record: &Option<(i64, Record)>| record.as_ref().map_or(end, |it| it.0);
                while topic.is_compacted && at(&copy) < at(&original) {
                    copy = here.next().await?;
                }
                if original != copy {
                    let offset = at(&original).min(at(&copy));
                    bail!(
                        "the two sides differ at offset {offset} of partition {index}: delete the topic here, and mirror again"
                    );
                }
                if original.is_none() {
                    break;
                }
                compared += 1;
                progress.advance(1);
            }
        }
        Ok(compared)
    }
}
