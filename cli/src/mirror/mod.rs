//! `esker mirror`: copies a live Kafka cluster, and keeps its offsets.
//!
//! It keeps no state. Where each partition ends here is where its copy goes on.

mod clusters;
mod groups;
mod records;
mod topics;
mod verify;

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use esker_client::{Client, Error, OffsetQuery};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep_until};

use crate::bootstrap::Bootstrap;
use crate::credentials::SourceFlags;
use crate::output::{count, remark, say, size};
use clusters::{Mirror, TURN_INTERVAL};
use topics::{MIRRORED, Reported, Topic};

const TOPICS_AT_ONCE_MAX: usize = 8;
/// How often topics, settings and groups are refreshed, and progress is reported.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The cluster to copy: a broker's address, or several with commas between
    #[arg(long, value_name = "BOOTSTRAP")]
    from: String,
    /// Copy only this topic; may be repeated [default: all whose names do not start with __]
    #[arg(long, value_name = "NAME")]
    topic: Vec<String>,
    /// Catch up, compare both sides, open the topics to writers, and exit
    #[arg(long)]
    cut_over: bool,
    /// Compare only each partition's last N offsets, to shorten a cut-over
    #[arg(long, value_name = "N", requires = "cut_over")]
    verify_last: Option<u32>,
    #[command(flatten)]
    bootstrap: Bootstrap,
    #[command(flatten)]
    source: SourceFlags,
}

pub async fn run(args: Args) -> Result<()> {
    // Without its cause's type, so that the advice for --bootstrap is not given for --from.
    let source = async {
        Ok(Client::connect_with(&args.from, args.source.settings()?.credentials()?).await?)
    };
    let source = source.await.map_err(|it: anyhow::Error| anyhow::anyhow!("--from: {it:#}"))?;
    let target = args.bootstrap.connect().await?;
    // Any other failure comes from Esker, which may not let this user describe the cluster.
    if let Err(Error::Unsupported { address, .. }) = target.cluster_status().await {
        bail!(
            "The target is not Esker: {address} does not serve Esker's operations. Give the \
             cluster to copy as --from, and the Esker cluster as --bootstrap."
        );
    }
    let mirror = Mirror { source, target, consumers: RefCell::default() };
    let (mut reported, mut copied_bytes, mut last_report) = (Reported::new(), 0, String::new());
    loop {
        let topics = mirror.match_topics(&args.topic, &mut reported).await?;
        let round = async {
            if mirror.follow(&topics, args.cut_over, &mut copied_bytes).await? {
                return Ok(None);
            }
            let groups = mirror.copy_groups(&topics, &mut reported).await?;
            let lags = each(&topics, async |topic| mirror.lag(topic).await).await?;
            anyhow::Ok(Some(format!(
                "Mirroring {} and {}: {} copied, {} behind.",
                count(topics.len(), "topic"),
                count(groups.len(), "group"),
                size(copied_bytes),
                count(lags.into_iter().sum::<i64>(), "offset"),
            )))
        };
        match round.await {
            Ok(None) => return mirror.cut_over(&topics, args.verify_last).await,
            Ok(Some(report)) if report != last_report => {
                remark(&report);
                last_report = report;
            }
            Err(error) if !mirror.has_lost_any(&topics).await => return Err(error),
            _ => {}
        }
    }
}

async fn each<T>(topics: &[Topic], work: impl AsyncFn(&Topic) -> Result<T>) -> Result<Vec<T>> {
    let work =
        async |topic: &Topic| work(topic).await.with_context(|| format!("topic {}", topic.name));
    stream::iter(topics).map(work).buffer_unordered(TOPICS_AT_ONCE_MAX).try_collect().await
}

impl Mirror {
    /// Copies until the next refresh is due. Returns true if `stop_when_caught_up` ended it sooner.
    async fn follow(
        &self,
        topics: &[Topic],
        stop_when_caught_up: bool,
        bytes: &mut u64,
    ) -> Result<bool> {
        let began = Instant::now();
        while began.elapsed() < REFRESH_INTERVAL {
            let again = Instant::now() + TURN_INTERVAL;
            let turns = each(topics, async |topic| self.copy(topic).await).await?;
            *bytes += turns.iter().map(|turn| turn.size_bytes).sum::<u64>();
            if stop_when_caught_up && turns.iter().all(|turn| turn.is_caught_up) {
                return Ok(true);
            }
            sleep_until(again).await;
        }
        Ok(false)
    }

    /// The offsets that the source has and the copy lacks.
    async fn lag(&self, topic: &Topic) -> Result<i64> {
        let here = topic.offsets(&self.target, OffsetQuery::End).await?;
        let there = topic.offsets(&self.source, OffsetQuery::End).await?;
        Ok(there.iter().map(|(index, end)| end - here[index]).sum())
    }

    /// Changes nothing for writers until every check has passed.
    async fn cut_over(&self, topics: &[Topic], verify_last: Option<u32>) -> Result<()> {
        let check_caught_up = async |topic: &Topic| {
            let lag = self.lag(topic).await?;
            ensure!(
                lag == 0,
                "the source has {} more: stop its producers, let their transactions end, and cut \
                 over again",
                count(lag, "offset")
            );
            Ok(())
        };
        each(topics, check_caught_up).await?;
        let groups = self.copy_groups(topics, &mut Reported::new()).await?;
        self.check_groups(&groups, topics).await?;
        let compared = each(topics, async |topic| self.verify(topic, verify_last).await).await?;
        each(topics, check_caught_up).await?;
        self.check_groups(&groups, topics).await?;

        each(topics, async |topic| {
            for index in &topic.partitions {
                self.target.seal_copy(&topic.name, *index).await?;
            }
            let opened = [(MIRRORED.to_owned(), Some("false".to_owned()))];
            Ok(self.target.alter_settings(&topic.name, &opened).await?)
        })
        .await?;
        say(format_args!(
            "Cut over {} and {}, with {} the same on both sides. Point the clients here.",
            count(topics.len(), "topic"),
            count(groups.len(), "group"),
            count(compared.into_iter().sum::<u64>(), "record"),
        ))
    }
}
