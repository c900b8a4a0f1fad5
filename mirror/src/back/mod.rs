//! From Esker back to Kafka, after a cut-over.
//!
//! Kafka takes no batch at a chosen offset, and no marker. So only committed records are copied,
//! and the journal says where their offsets differ.

mod cut_over;
mod mirror;
mod records;
mod topics;

use anyhow::Result;
use esker_client::Client;

use crate::clusters::{Clusters, check_is_esker};
use crate::event::{Listener, Summary};
use crate::groups::Commit;
use crate::journal::Journal;
use crate::options::Options;
use crate::topic::{Topic, each};
use mirror::Back;

pub async fn copy_back(
    kafka: Client,
    esker: Client,
    options: Options,
    listener: Listener,
) -> Result<Summary> {
    check_is_esker(&esker).await?;
    let journal = Journal::read(&esker).await?;
    let mirror = Back::new(Clusters::new(esker, kafka, options, listener), journal);
    mirror.clusters.list_topics().await?;
    mirror.journal.create().await?;
    loop {
        let topics = mirror.match_topics().await?;
        match copy_until_refresh(&mirror, &topics).await {
            Ok(true) => return mirror.cut_over(&topics).await,
            Err(error) if !mirror.clusters.has_lost_any(&topics).await => return Err(error),
            _ => {}
        }
    }
}

/// Returns true as soon as a cut-over can begin.
async fn copy_until_refresh(mirror: &Back, topics: &[Topic]) -> Result<bool> {
    if mirror.clusters.follow(topics, async |topic| mirror.copy(topic).await).await? {
        return Ok(true);
    }
    let groups =
        mirror.clusters.copy_groups(topics, &mirror.translation(), Commit::Advanced).await?;
    let lags = each(topics, &async |topic| mirror.lag(topic).await).await?;
    mirror.clusters.report_status(topics.len(), groups.len(), lags.into_iter().sum());
    Ok(false)
}
