//! The source and target clusters of a mirror, and the pace at which topics take turns.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use esker_client::{Client, Consumer, Error, Metadata, Offsets};
use esker_metadata::topic_name::is_internal;
use tokio::time::{Instant, sleep_until};

use crate::conflict::Conflict;
use crate::event::{Listener, Reporter, Status};
use crate::options::Options;
use crate::topic::{Topic, each};

pub const TURN_INTERVAL: Duration = Duration::from_millis(500);
/// A topic that is far behind gives the others their turn after this long.
pub const TURN_MAX: Duration = Duration::from_secs(5);
/// How often topics, settings and groups are refreshed, and progress is reported.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
const FETCH_BYTES: i32 = 4 << 20;

/// On the way back, Esker is the source.
pub struct Clusters {
    pub source: Client,
    pub target: Client,
    pub options: Options,
    pub reporter: Reporter,
    copied_bytes: Cell<u64>,
    /// Kept between turns, so that their connections are reused.
    idle_consumers: RefCell<Vec<Consumer>>,
}

pub async fn check_is_esker(client: &Client) -> Result<()> {
    // Any other failure comes from Esker, which may not let this user describe the cluster.
    if let Err(Error::Unsupported { address, .. }) = client.cluster_status().await {
        bail!(Conflict::NotEsker { address });
    }
    Ok(())
}

impl Clusters {
    pub fn new(source: Client, target: Client, options: Options, listener: Listener) -> Clusters {
        Clusters {
            source,
            target,
            options,
            reporter: Reporter::new(listener),
            copied_bytes: Cell::new(0),
            idle_consumers: RefCell::default(),
        }
    }

    /// The metadata of the source and of the target, which lists all their topics.
    pub async fn list_topics(&self) -> Result<(Metadata, Metadata)> {
        let source = self.source.metadata(None).await?;
        let target = self.target.metadata(None).await?;
        ensure!(source.brokers != target.brokers, Conflict::SameCluster);
        for name in &self.options.topics {
            ensure!(!is_internal(name), "topic {name} is internal, and can't be mirrored");
            let exists = source.topics.iter().any(|topic| topic.name == *name);
            ensure!(exists, "the source has no topic {name:?}");
        }
        if self.options.topics.is_empty() {
            let names = source.topics.iter().map(|topic| &topic.name);
            for name in names.filter(|name| !self.options.chooses(name) && !is_internal(name)) {
                self.reporter.notice(format!(
                    "Topic {name} starts with __, so it is copied only if it is chosen by name."
                ));
            }
        }
        Ok((source, target))
    }

    pub async fn has_lost_any(&self, topics: &[Topic]) -> bool {
        self.source.metadata(None).await.is_ok_and(|source| {
            let names: BTreeSet<_> = source.topics.iter().map(|it| &it.name).collect();
            topics.iter().any(|topic| !names.contains(&topic.name))
        })
    }

    /// Gives the topics turns until the next refresh is due. `copy` returns whether its topic has
    /// caught up. Returns true as soon as a cut-over can begin.
    pub async fn follow(
        &self,
        topics: &[Topic],
        copy: impl AsyncFn(&Topic) -> Result<bool>,
    ) -> Result<bool> {
        let began = Instant::now();
        while began.elapsed() < REFRESH_INTERVAL {
            let again = Instant::now() + TURN_INTERVAL;
            let caught_up = each(topics, &copy).await?;
            if self.options.cuts_over && !caught_up.contains(&false) {
                return Ok(true);
            }
            sleep_until(again).await;
        }
        Ok(false)
    }

    pub fn take_consumer(&self, topic: &Topic, positions: Offsets) -> Consumer {
        let consumer = match self.idle_consumers.borrow_mut().pop() {
            Some(idle) => idle.turn_to(&topic.name, positions),
            None => Consumer::new(&self.source, &topic.name, positions),
        };
        consumer.with_fetch_bytes(FETCH_BYTES)
    }

    pub fn return_consumer(&self, consumer: Consumer) {
        self.idle_consumers.borrow_mut().push(consumer);
    }

    pub fn count_copied(&self, size_bytes: usize) {
        self.copied_bytes.update(|bytes| bytes + size_bytes as u64);
    }

    pub fn report_status(&self, topics: usize, groups: usize, lag: i64) {
        self.reporter.status(Status { topics, groups, copied_bytes: self.copied_bytes.get(), lag });
    }

    pub fn report_expired(&self, topic: &Topic, partition: i32, from: i64, until: i64) {
        self.reporter.notice(format!(
            "Offsets {from} to {until} of {}-{partition} left the source uncopied.",
            topic.name
        ));
    }
}

pub fn check_no_lag(lag: i64) -> Result<()> {
    ensure!(lag >= 0, "the source has become shorter than its copy");
    ensure!(
        lag == 0,
        "the source has {lag} more offset{}: stop its producers, let their transactions end, and \
         cut over again",
        if lag == 1 { "" } else { "s" }
    );
    Ok(())
}
