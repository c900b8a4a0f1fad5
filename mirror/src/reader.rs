//! Reads a range of one partition, as a consumer of committed records would.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::Result;
use esker_client::{Client, Consumer, Record};

pub struct Reader {
    consumer: Consumer,
    end: i64,
    ahead: VecDeque<(i64, Record)>,
}

impl Reader {
    pub fn new(side: &Client, topic: &str, partition: i32, offsets: Range<i64>) -> Reader {
        let consumer = Consumer::new(side, topic, [(partition, offsets.start)].into());
        Reader { consumer, end: offsets.end, ahead: VecDeque::new() }
    }

    pub async fn next(&mut self) -> Result<Option<(i64, Record)>> {
        while self.ahead.is_empty() && self.consumer.positions().values().any(|at| *at < self.end) {
            for fetched in self.consumer.poll().await? {
                self.ahead.extend(fetched.records()?);
            }
        }
        Ok(self.ahead.pop_front().filter(|(offset, _)| *offset < self.end))
    }
}
