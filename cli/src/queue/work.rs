//! `esker queue work`: keeps a number of jobs running.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use esker_api_types::queue::{Delivery, QueueCommand};
use esker_client::Client;
use futures::future::{Fuse, FusedFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::job::Job;
use super::work_flags::Args;
use crate::output::{count, remark};
use crate::signals::Stops;

/// Stopping can take this long. A pull is never cancelled, because its records would stay leased
/// until the leases expired.
const PULL_WAIT_MS: u32 = 500;
/// For giving records back, once the grace is over.
const RELEASE_TIME_MAX: Duration = Duration::from_secs(4);

pub async fn run(client: &Client, args: Args) -> Result<()> {
    let (mut stops, puller, cut) =
        (Stops::listen()?, client.with_own_connections(), CancellationToken::new());
    let worker = format!("work-{:08x}", fastrand::u32(..));
    let (mut jobs, mut outcome, mut is_stopping) = (FuturesUnordered::new(), Ok(()), false);
    let (mut pull, mut grace) = (Box::pin(Fuse::terminated()), Box::pin(Fuse::terminated()));
    let mut is_signalled = false;
    let mut last_chance = pin!(cut.cancelled().then(|()| sleep(RELEASE_TIME_MAX)));
    loop {
        let room = args.concurrency - jobs.len() as u32;
        is_stopping |= outcome.is_err();
        if pull.is_terminated() && room > 0 && !is_stopping {
            pull.set(next(&puller, &args, &worker, room).fuse());
        }
        if pull.is_terminated() && jobs.is_empty() {
            return outcome;
        }
        tokio::select! {
            _ = stops.next() => if is_signalled {
                cut.cancel();
            } else {
                (is_signalled, is_stopping) = (true, true);
                remark(format_args!("Stopping, with {} running.", count(jobs.len(), "job")));
                grace.set(sleep(args.grace).fuse());
            },
            () = &mut grace => cut.cancel(),
            () = &mut last_chance => bail!("the cluster does not answer, so the leases are left to lapse"),
            Some(ended) = jobs.next() => outcome = outcome.and(ended),
            pulled = &mut pull => match pulled {
                Ok(Some(deliveries)) => jobs.extend(deliveries.into_iter().map(|delivery| {
                    Job { client, args: &args, delivery }.run(is_stopping, &cut)
                })),
                ended => (is_stopping, outcome) = (true, outcome.and(ended.map(drop))),
            },
        }
    }
}

/// Returns `None` when the work is finished, and an empty list if the cluster is unavailable.
async fn next(
    client: &Client,
    args: &Args,
    worker: &str,
    room: u32,
) -> Result<Option<Vec<Delivery>>> {
    let pulled = async {
        let order = QueueCommand::Pull {
            limit: Some(room),
            wait_ms: PULL_WAIT_MS,
            lease_ms: None,
            worker: Some(worker.to_owned()),
        };
        let deliveries = client.deliveries(&args.queue, order).await?;
        if args.until_empty && deliveries.is_empty() {
            let status = client.queue(&args.queue).await?;
            return Ok((!status.is_complete || status.counts.backlog() > 0).then_some(deliveries));
        }
        Ok::<_, esker_client::Error>(Some(deliveries))
    };
    match pulled.await {
        Err(error) if error.is_retriable() => {
            remark(format_args!("Still trying: {error}."));
            Ok(Some(Vec::new()))
        }
        pulled => Ok(pulled?),
    }
}
