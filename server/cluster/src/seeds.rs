//! Looking for the seeds, and waiting for other nodes.

use std::time::Duration;

use esker_replication::{Hello, Transport};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::config::ClusterConfig;

const PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// A node that waits for others says so after this long.
const SILENT_WAIT: Duration = Duration::from_secs(30);

/// Adds the seeds that did not answer, since the fault may lie in reaching them and not with them.
pub fn with_silent_seeds(
    reason: &str,
    config: &ClusterConfig,
    answers: &[(&str, Hello)],
) -> String {
    let seeds = config.seeds.iter().map(|seed| &**seed);
    let silent: Vec<&str> = seeds.filter(|seed| answers.iter().all(|it| it.0 != *seed)).collect();
    if silent.is_empty() {
        return reason.to_owned();
    }
    format!("{reason}: this node can't reach {}", silent.join(", "))
}

/// Returns the seeds that answer. This node may be one of them.
pub async fn probe<'a>(config: &'a ClusterConfig, transport: &Transport) -> Vec<(&'a str, Hello)> {
    let answers =
        config.seeds.iter().map(async |seed| Some((&**seed, transport.probe(seed).await.ok()?)));
    join_all(answers).await.into_iter().flatten().collect()
}

pub struct Waiting {
    warn_at: Instant,
}

impl Waiting {
    pub fn new() -> Waiting {
        Waiting { warn_at: Instant::now() + SILENT_WAIT }
    }

    pub async fn pause(&mut self, reason: &str) {
        if Instant::now() >= self.warn_at {
            tracing::warn!("{reason}");
            self.warn_at = Instant::now() + 2 * SILENT_WAIT;
        }
        sleep(PROBE_INTERVAL).await;
    }
}
