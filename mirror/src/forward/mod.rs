//! From Kafka to Esker. Every record keeps its offset.

mod cut_over;
mod mirror;
mod records;
mod topics;

use anyhow::Result;
use esker_client::Client;

use crate::clusters::{Clusters, check_is_esker};
use crate::configuration;
use crate::event::{Listener, Summary};
use crate::groups::Commit;
use crate::journal::Journal;
use crate::options::Options;
use crate::topic::{Topic, each};
use mirror::Forward;

pub async fn copy_forward(
    kafka: Client,
    esker: Client,
    options: Options,
    listener: Listener,
) -> Result<Summary> {
    check_is_esker(&esker).await?;
    let journal = Journal::read(&esker).await?;
    let mirror = Forward { clusters: Clusters::new(kafka, esker, options, listener), journal };
    let mut topics = mirror.match_topics().await?;
    if !mirror.clusters.options.cuts_over {
        configuration::preview(&mirror.clusters).await;
    }
    loop {
        match copy_until_refresh(&mirror, &topics).await {
            Ok(true) => return mirror.cut_over(&topics).await,
            Err(error) if !mirror.clusters.has_lost_any(&topics).await => return Err(error),
            _ => topics = mirror.match_topics().await?,
        }
    }
}

/// Returns true as soon as a cut-over can begin.
async fn copy_until_refresh(mirror: &Forward, topics: &[Topic]) -> Result<bool> {
    if mirror.clusters.follow(topics, async |topic| mirror.copy(topic).await).await? {
        return Ok(true);
    }
    let groups = mirror.copy_groups(topics, Commit::Changed).await?;
    let lags = each(topics, &async |topic| mirror.lag(topic).await).await?;
    mirror.clusters.report_status(topics.len(), groups.len(), lags.into_iter().sum());
    Ok(false)
}
