//! `esker consume`

use std::time::Duration;

use anyhow::{Result, ensure};
use esker_client::{Client, Consumer, Error, Fetched, Member, OffsetQuery, Offsets};
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use crate::bootstrap::Bootstrap;
use crate::output;
use crate::position::{Position, distance};
use crate::selection::{Selection, Sink, remark_skip};
use crate::signals::interruptible;
use crate::topic::chosen_partitions;
use crate::undo::topic_to_read;

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// How often a member with no partitions looks for a rebalance.
const IDLE_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Read as a member of this consumer group, starting from its offsets and committing new ones
    #[arg(long, conflicts_with = "partition")]
    group: Option<String>,
    #[command(flatten)]
    bootstrap: Bootstrap,
}

struct Reading<'a> {
    args: &'a Selection,
    sink: Sink<'a>,
    client: Client,
    partitions: Vec<i32>,
    member: Option<Member>,
    /// The offset at which to stop in each partition. A partition with no entry has no end.
    ends: Offsets,
    /// After the last record that has reached standard output. Only these are committed.
    printed: Offsets,
    /// What this member has committed since it last joined.
    committed: Offsets,
}

pub async fn run(Args { selection: args, group, bootstrap }: Args) -> Result<()> {
    ensure!(
        group.is_none() || !args.filter.is_set(),
        "a filter would move the group past records that it has not seen; leave out --group"
    );
    let client = bootstrap.connect().await?;
    let Some(group) = &group else { return copy(client, &args, None).await };
    crate::group::look_up(&client, group).await?;
    let mut reading = Reading::new(client, &args, None).await?;
    reading.member = Some(Member::join(&reading.client, group, &args.topic).await?);
    let read = interruptible(reading.read()).await;
    let saved = reading.commit().await?;
    reading.member.expect("it joined above").leave().await?;
    ensure!(
        saved,
        "group {group:?} rebalanced at the last moment, so some records will be read again"
    );
    read
}

/// Reads without joining a consumer group.
pub async fn copy<'a>(client: Client, args: &'a Selection, sink: Sink<'a>) -> Result<()> {
    Reading::new(client, args, sink).await?.read().await
}

impl<'a> Reading<'a> {
    async fn new(client: Client, args: &'a Selection, sink: Sink<'a>) -> Result<Reading<'a>> {
        let topic = topic_to_read(&client, &args.topic).await?;
        let partitions = chosen_partitions(&topic, &args.partition)?;
        let (member, ends, printed, committed) = Default::default();
        Ok(Reading { args, sink, client, partitions, member, ends, printed, committed })
    }

    async fn read(&mut self) -> Result<()> {
        let Selection { from, until, follow, .. } = *self.args;
        // A time that is yet to come has no offset, and is looked up when it has come.
        let mut deadline = None;
        self.ends = match (until, follow) {
            (None, true) => Offsets::new(),
            (Some(Position::Offset(end)), true) => {
                self.partitions.iter().map(|&index| (index, end)).collect()
            }
            (Some(Position::Time(time)), true) if time > Timestamp::now() => {
                deadline = Some(time);
                Offsets::new()
            }
            _ => self.resolve(until.unwrap_or(Position::Latest), &self.partitions).await?,
        };
        let mut consumer = self.assign(from.or(self.args.filter.start())).await?;
        let progress = self.args.progress(distance(&self.printed, &self.ends), &self.sink);
        let mut last_commit = Instant::now();
        loop {
            for (&partition, end) in &self.ends {
                if self.printed.get(&partition).is_some_and(|printed| printed >= end) {
                    consumer.unassign(partition);
                }
            }
            let must_rejoin = self.member.as_mut().is_some_and(Member::must_rejoin);
            if must_rejoin || last_commit.elapsed() >= COMMIT_INTERVAL {
                self.commit().await?;
                last_commit = Instant::now();
            }
            if must_rejoin && let Some(member) = &mut self.member {
                self.printed.clear();
                self.committed.clear();
                member.rejoin().await?;
                consumer = self.assign(None).await?;
                continue;
            }
            if consumer.positions().is_empty() {
                if !self.ends.is_empty() {
                    return Ok(());
                }
                sleep(IDLE_INTERVAL).await;
            }
            let polled = consumer.poll().await;
            if self.args.follow {
                output::ensure_open()?;
            }
            // Records that came after the deadline must meet the ends that it sets.
            if let Some(time) = deadline.take_if(|time| *time <= Timestamp::now()) {
                self.ends = self.resolve(Position::Time(time), &self.partitions).await?;
            }
            match polled {
                Err(Error::OutOfRange { partition, offset }) => {
                    consumer.seek(partition, self.recover(partition, offset).await?);
                }
                fetched => {
                    for fetched in fetched? {
                        let passed = self.print(&fetched)?;
                        progress.iter().for_each(|progress| progress.advance(passed));
                    }
                }
            }
        }
    }

    /// Commits the positions that have moved. Returns false if the group has rebalanced.
    ///
    /// A partition's restart can shorten its log, and then moves the group back. Committing the old
    /// position again would make the group skip the new records that take the lost offsets.
    async fn commit(&mut self) -> Result<bool> {
        let Some(member) = &mut self.member else { return Ok(true) };
        let mut moved = self.printed.clone();
        moved.retain(|partition, offset| self.committed.get(partition).copied() != Some(*offset));
        let partitions = Vec::from_iter(moved.keys().copied());
        let log_ends = self.client.offsets(&self.args.topic, &partitions, OffsetQuery::End).await?;
        moved.retain(|partition, offset| *offset <= log_ends[partition]);
        let saved = member.commit(&moved).await?;
        if saved {
            self.committed.extend(moved);
        }
        Ok(saved)
    }

    async fn resolve(&self, position: Position, partitions: &[i32]) -> Result<Offsets> {
        position.resolve(&self.client, &self.args.topic, partitions).await
    }

    /// Starts on this reader's share: at `from`, or else where the group was, or else at the start.
    async fn assign(&mut self, from: Option<Position>) -> Result<Consumer> {
        let share = self.member.as_ref().map_or(&self.partitions[..], Member::partitions);
        let mut starts = self.resolve(from.unwrap_or(Position::Earliest), share).await?;
        if let (Some(member), None) = (&self.member, from) {
            starts.extend(member.committed().await?);
        }
        // A partition that was added after the ends were fixed lies wholly beyond them.
        starts.retain(|partition, _| self.ends.is_empty() || self.ends.contains_key(partition));
        self.printed = starts.clone();
        Ok(Consumer::new(&self.client, &self.args.topic, starts))
    }

    /// Returns the offset to resume from after unread records were deleted.
    async fn recover(&mut self, partition: i32, offset: i64) -> Result<i64> {
        // This position is outside the log, so it must not be committed on the way out.
        self.printed.remove(&partition);
        let start = self.client.offset(&self.args.topic, partition, OffsetQuery::Earliest).await?;
        ensure!(
            start > offset,
            "partition {partition} ends before offset {offset}; choose a place with --from"
        );
        remark_skip(partition, offset, start);
        self.printed.insert(partition, start);
        Ok(start)
    }

    /// Gives the number of offsets passed.
    fn print(&mut self, fetched: &Fetched) -> Result<u64> {
        let until = self.ends.get(&fetched.partition).copied();
        let end = self.args.print(fetched, until, &mut self.sink)?;
        self.printed.insert(fetched.partition, end);
        Ok(end.abs_diff(fetched.from))
    }
}
