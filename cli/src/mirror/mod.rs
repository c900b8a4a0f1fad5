//! `esker mirror`: copies a live Kafka cluster, and keeps its offsets.
//!
//! It keeps no state. Where each partition ends here is where its copy goes on.

mod groups;
mod records;
mod topics;
mod verify;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use esker_client::{Client, OffsetQuery};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::bootstrap::Bootstrap;
use crate::output::{count, remark, say, size};
use topics::{MIRRORED, Topic};

const TOPICS_AT_ONCE_MAX: usize = 8;
const IDLE_INTERVAL: Duration = Duration::from_millis(500);
/// How often topics, settings and groups are looked at, and progress is told.
const SURVEY_INTERVAL: Duration = Duration::from_secs(5);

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
}

struct Mirror {
    source: Client,
    target: Client,
}

pub async fn run(args: Args) -> Result<()> {
    // Without its cause's type, so that the advice for --bootstrap is not given for --from.
    let source = Client::connect(&args.from).await.map_err(|it| anyhow::anyhow!("--from: {it}"))?;
    let mirror = Mirror { source, target: args.bootstrap.connect().await? };
    let (mut told, mut copied_bytes, mut last_report) = (topics::Told::new(), 0, String::new());
    loop {
        let topics = mirror.match_topics(&args.topic, &mut told).await?;
        let (began, mut is_level) = (Instant::now(), false);
        while began.elapsed() < SURVEY_INTERVAL && !(args.cut_over && is_level) {
            let copies = each(&topics, async |topic| mirror.copy(topic).await).await?;
            let size_bytes: u64 = copies.into_iter().sum();
            (copied_bytes, is_level) = (copied_bytes + size_bytes, size_bytes == 0);
            if is_level && !args.cut_over {
                sleep(IDLE_INTERVAL).await;
            }
        }
        if args.cut_over && is_level {
            return mirror.cut_over(&topics, args.verify_last).await;
        }
        let groups = mirror.copy_groups(&topics, &mut told).await?;
        let lag: i64 =
            each(&topics, async |topic| mirror.lag(topic).await).await?.into_iter().sum();
        let report = format!(
            "Mirroring {} and {}: {} copied, {} behind.",
            count(topics.len(), "topic"),
            count(groups.len(), "group"),
            size(copied_bytes),
            count(lag, "offset"),
        );
        if report != last_report {
            remark(&report);
            last_report = report;
        }
    }
}

async fn each<T>(topics: &[Topic], work: impl AsyncFn(&Topic) -> Result<T>) -> Result<Vec<T>> {
    let work =
        async |topic: &Topic| work(topic).await.with_context(|| format!("topic {}", topic.name));
    stream::iter(topics).map(work).buffer_unordered(TOPICS_AT_ONCE_MAX).try_collect().await
}

impl Mirror {
    /// The offsets that the source has and the copy lacks.
    async fn lag(&self, topic: &Topic) -> Result<i64> {
        let here = topic.offsets(&self.target, OffsetQuery::End).await?;
        let there = topic.offsets(&self.source, OffsetQuery::End).await?;
        Ok(there.iter().map(|(index, end)| end - here[index]).sum())
    }

    /// Changes nothing for writers until every check has passed.
    async fn cut_over(&self, topics: &[Topic], verify_last: Option<u32>) -> Result<()> {
        let check_level = async |topic: &Topic| {
            let lag = self.lag(topic).await?;
            ensure!(
                lag == 0,
                "the source has {} more: stop its producers, let their transactions end, and cut \
                 over again",
                count(lag, "offset")
            );
            Ok(())
        };
        each(topics, check_level).await?;
        let groups = self.copy_groups(topics, &mut topics::Told::new()).await?;
        self.check_groups(&groups, topics).await?;
        let compared = each(topics, async |topic| self.verify(topic, verify_last).await).await?;
        each(topics, check_level).await?;
        self.check_groups(&groups, topics).await?;

        each(topics, async |topic| {
            for index in &topic.partitions {
                self.target.seal_copy(&topic.name, *index).await?;
            }
            Ok(self.target.alter_settings(&topic.name, &[(MIRRORED.to_owned(), None)]).await?)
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
