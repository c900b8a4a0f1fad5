//! A node's life: it binds, finds its cluster, opens its logs, serves, and hands over.

use std::net::SocketAddr;
use std::time::Duration;

use esker_archive::{start_catalog_sync, start_ownership_checks};
use esker_cluster::{Host, NodeError, exit_if_removed, register_node, start_clock_checks};
use esker_http::{Backend, ReadyBackend, listen};
use esker_replicas::{RestoreState, shut_down};
use esker_security::start_security;
use futures::future::BoxFuture;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::config::Config;
use crate::listeners::{KafkaListener, bind_http, bind_kafka};
use crate::parts::Parts;

/// A node that is not ready after this long accepts clients anyway, to give them retriable errors.
const ACCEPT_DELAY_MAX: Duration = Duration::from_secs(1);

/// Where a node listens.
#[derive(Clone, Copy, Debug)]
pub struct Addresses {
    pub kafka: SocketAddr,
    pub http: Option<SocketAddr>,
}

/// Runs a node until `stop` resolves, or until it can't go on. `ready` is called once the node
/// serves.
///
/// The future is boxed because a future is compiled by the crate that polls it. Otherwise every
/// caller would compile the whole server again.
pub fn serve<'a>(
    config: Config,
    host: Host,
    ready: Box<dyn FnOnce(Addresses) + Send + 'a>,
    stop: BoxFuture<'a, ()>,
) -> BoxFuture<'a, Result<(), NodeError>> {
    Box::pin(run(config, host, ready, stop))
}

async fn run(
    config: Config,
    host: Host,
    ready: impl FnOnce(Addresses),
    mut stop: BoxFuture<'_, ()>,
) -> Result<(), NodeError> {
    for tls in config.endpoints().filter_map(|it| it.tls).chain(config.peer_tls.clone()) {
        host.background.spawn(tls.follow_files());
    }
    let listeners = bind_kafka(&config, &host).await?;
    let mut addresses = Addresses { kafka: listeners[0].bound, http: None };
    let http_backend = ReadyBackend::default();
    if let Some(address) = &config.http_listen {
        let (listener, bound) = bind_http(address).await?;
        listen(listener, config.http(), http_backend.clone());
        addresses.http = Some(bound);
    }

    let advertised =
        listeners.iter().map(|it| (it.endpoint.name.to_string(), it.advertised.clone())).collect();
    let (parts, restored) = tokio::select! {
        opened = Parts::open(&config, host, advertised) => opened?,
        () = &mut stop => return Ok(()),
    };
    let (knows_users, is_ready) = (CancellationToken::new(), CancellationToken::new());
    for KafkaListener { endpoint, listener, .. } in listeners {
        let may_accept =
            await_may_accept(config.controls_access(), knows_users.clone(), is_ready.clone());
        parts.kafka.listen(endpoint, listener, Box::pin(may_accept));
    }

    let serving = async {
        finish_startup(&config, &parts, restored, knows_users).await?;
        is_ready.cancel();
        parts.monitor.start_canary(addresses.kafka);
        let Parts { cluster, partitions, coordinators, security, monitor, .. } = &parts;
        http_backend.get_or_init(|| {
            Backend::new(
                cluster.clone(),
                partitions.clone(),
                coordinators.clone(),
                security.clone(),
                monitor.clone(),
                config.http(),
            )
        });
        ready(addresses);
        std::future::pending().await
    };
    tokio::select! {
        failed = serving => failed,
        error = parts.cluster.tasks.failed() => Err(error),
        () = stop => Ok(()),
    }?;
    shut_down(&parts.replicas).await
}

/// Returns once a Kafka listener may accept connections.
async fn await_may_accept(
    controls_access: bool,
    knows_users: CancellationToken,
    is_ready: CancellationToken,
) {
    timeout(ACCEPT_DELAY_MAX, is_ready.cancelled()).await.ok();
    // An old catalog could let in a user who was removed, or refuse a password for good.
    if controls_access {
        knows_users.cancelled().await;
    }
}

/// Opens the replicas, catches up with the catalog, and starts the background work.
async fn finish_startup(
    config: &Config,
    parts: &Parts,
    restored: Option<RestoreState>,
    knows_users: CancellationToken,
) -> Result<(), NodeError> {
    let Parts { cluster, archive, security, coordinators, replicas, tails, monitor, .. } = parts;
    start_clock_checks(cluster).await;
    replicas.open_all(restored).await?;
    monitor.start_measuring();
    coordinators.start_aborting_hanging_transactions();
    if let Some(archive) = archive {
        start_ownership_checks(archive.clone());
    }

    let seeds = register_node(cluster).await?;
    start_catalog_sync(cluster, archive.clone(), config.takes_passwords()).await?;
    start_security(security).await?;
    knows_users.cancel();
    cluster.tasks.spawn(exit_if_removed(cluster.clone()));
    coordinators.start_with_current_catalog();
    tails.start();
    replicas.await_ready(&seeds).await;
    Ok(())
}
