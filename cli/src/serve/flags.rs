//! The flags of `esker serve`. Each is also an `ESKER_*` variable, and a key of the `--config` file.

use std::collections::BTreeSet;
use std::net::ToSocketAddrs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use esker_server::{CanaryConfig, Config, Destination, Endpoint};
use esker_tiering::{Store, StoreOptions};
use esker_types::NodeId;

use super::address::{address, host_and_port};
use super::listener::Listener;
use esker_credentials::properties;

/// The read cache has to hold a few blocks.
const READ_CACHE_MIN: ByteSize = ByteSize::mib(16);

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file with any of these flags as keys
    #[arg(long, env = "ESKER_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where the node keeps its logs
    #[arg(long, env = "ESKER_DATA_DIR", value_name = "DIR", default_value = "./esker-data")]
    pub data_dir: PathBuf,
    /// Where to listen for Kafka clients
    #[arg(long, env = "ESKER_LISTEN", value_name = "HOST:PORT", value_parser = address)]
    #[arg(default_value = "127.0.0.1:9092")]
    listen: String,
    /// Where clients reach the node, if not at --listen
    #[arg(long, env = "ESKER_ADVERTISE", value_name = "HOST:PORT", value_parser = host_and_port)]
    advertise: Option<(String, u16)>,
    /// A further Kafka listener, as NAME=PROTOCOL://HOST:PORT?advertise=HOST:PORT
    #[arg(long, env = "ESKER_LISTENER", value_name = "LISTENER,…", value_delimiter = ',')]
    listener: Vec<Listener>,
    /// Where to serve the console, /v1, /metrics, /ready and /health
    #[arg(long, env = "ESKER_HTTP_LISTEN", value_name = "HOST:PORT", value_parser = address)]
    #[arg(default_value = "127.0.0.1:9644")]
    http_listen: String,
    /// More host names that HTTP requests may be addressed to
    #[arg(long, env = "ESKER_HTTP_HOSTS", value_name = "NAME,…", value_delimiter = ',')]
    http_hosts: Vec<String>,
    /// Allow listening beyond loopback without authentication, which gives every client full access
    #[arg(long, env = "ESKER_ALLOW_ANONYMOUS", value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,
    /// The destinations allowed for queue webhooks: IP ranges, addresses or public host names, each with an optional port
    #[arg(long, env = "ESKER_PUSH_ALLOW", value_name = "HOST,…", value_delimiter = ',')]
    push_allow: Vec<Destination>,
    /// s3://bucket/prefix, file:///path or none [default: a directory under --data-dir]
    #[arg(long, env = "ESKER_OBJECT_STORE", value_name = "URL")]
    object_store: Option<String>,
    #[command(flatten)]
    store: crate::store::Options,
    /// The broker id that clients see
    #[arg(long, env = "ESKER_NODE_ID", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(i32).range(0..))]
    node_id: i32,
    /// Where to listen for the other nodes
    #[arg(long, env = "ESKER_PEER_LISTEN", value_name = "HOST:PORT", value_parser = address)]
    peer_listen: Option<String>,
    /// Where the other nodes reach this one, if not at --peer-listen
    #[arg(long, env = "ESKER_PEER_ADVERTISE", value_name = "HOST:PORT", value_parser = address)]
    peer_advertise: Option<String>,
    /// The peer addresses of the nodes that first form the cluster
    #[arg(long, env = "ESKER_SEEDS", value_name = "HOST:PORT,…", value_delimiter = ',')]
    #[arg(value_parser = address)]
    seeds: Vec<String>,
    /// This node's rack; a partition's replicas are spread across racks
    #[arg(long, env = "ESKER_RACK", value_name = "NAME")]
    rack: Option<String>,
    /// Serve consumers from another cluster's bucket, and write nothing to it
    #[arg(long, env = "ESKER_READ_ONLY", value_parser = BoolishValueParser::new())]
    read_only: bool,
    /// Memory for reading from the object store
    #[arg(long, env = "ESKER_READ_CACHE", value_name = "SIZE", default_value = "256MiB")]
    read_cache: ByteSize,
    /// The maximum disk space for the logs [default: the free space]
    #[arg(long, env = "ESKER_DISK_LIMIT", value_name = "SIZE")]
    disk_limit: Option<ByteSize>,
    /// How long a new group waits for more members
    #[arg(long, env = "ESKER_GROUP_INITIAL_REBALANCE_DELAY", value_name = "TIME")]
    #[arg(default_value = "3s", value_parser = humantime::parse_duration)]
    group_initial_rebalance_delay: Duration,
    /// Add series for each partition to /metrics
    #[arg(long, env = "ESKER_PARTITION_METRICS", value_parser = BoolishValueParser::new())]
    partition_metrics: bool,
    /// How much to log: error, warn, info or debug
    #[arg(long, env = "ESKER_LOG", value_name = "LEVEL", default_value = "warn")]
    pub log: tracing::Level,
    /// The format of log lines: text or json
    #[arg(long, env = "ESKER_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: super::logs::LogFormat,
    /// How many threads serve requests [default: one for each core]
    #[arg(long, env = "ESKER_THREADS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(super::process::THREADS_MAX)))]
    pub threads: Option<u16>,
    /// How often the canary writes and reads a record; 0s turns it off
    #[arg(long, env = "ESKER_CANARY_INTERVAL", value_name = "TIME")]
    #[arg(default_value = "15s", value_parser = humantime::parse_duration)]
    canary_interval: Duration,
    /// A Kafka client properties file with the canary's TLS and login settings
    #[arg(long, env = "ESKER_CANARY_CONFIG", value_name = "FILE")]
    canary_config: Option<PathBuf>,
    #[command(flatten)]
    tls: super::tls::TlsFlags,
    #[command(flatten)]
    access: super::access::AccessFlags,
    #[command(flatten)]
    limits: super::limits::LimitFlags,
}

impl Args {
    /// Refuses flags that don't go together, before anything is made.
    pub fn check(&self) -> Result<()> {
        let (store, has_peers) = (self.object_store.as_deref(), self.peer_listen.is_some());
        ensure!(
            has_peers || (self.seeds.is_empty() && self.peer_advertise.is_none()),
            "a node of a cluster has to listen for the others: add --peer-listen"
        );
        ensure!(
            !(has_peers && self.read_only),
            "a --read-only node stands alone: leave out --peer-listen"
        );
        ensure!(
            !self.read_only || store.is_some_and(|url| url != "none"),
            "a --read-only node serves another cluster's bucket: name it with --object-store"
        );
        ensure!(
            !has_peers || store.is_some(),
            "the nodes of a cluster share one store: name it with --object-store, after copying \
             {} there if this node has run alone",
            self.default_store().display()
        );
        ensure!(
            self.read_cache >= READ_CACHE_MIN,
            "--read-cache is too small: give it at least {READ_CACHE_MIN}"
        );
        let names: BTreeSet<_> = self.listener.iter().map(|it| &it.name).collect();
        ensure!(names.len() == self.listener.len(), "each --listener needs a name of its own");
        if self.allow_anonymous { Ok(()) } else { self.check_exposure() }
    }

    /// An address that does not resolve is left for its listener to refuse.
    fn check_exposure(&self) -> Result<()> {
        let clients = (self.access.sasl || self.tls.checks_clients(), "--sasl or --tls-client-ca");
        let further = self.listener.iter().map(|it| {
            ("--listener", Some(&it.listen), (self.authenticates_on(it), "SASL_SSL or client-ca="))
        });
        for (flag, address, (is_guarded, guard)) in [
            ("--listen", Some(&self.listen), clients),
            ("--http-listen", Some(&self.http_listen), clients),
            (
                "--peer-listen",
                self.peer_listen.as_ref(),
                (self.tls.checks_peers(), "--peer-tls-ca"),
            ),
        ]
        .into_iter()
        .chain(further)
        {
            let Some(address) = address.filter(|_| !is_guarded) else { continue };
            let mut resolved = address.to_socket_addrs().into_iter().flatten();
            ensure!(
                resolved.all(|it| it.ip().to_canonical().is_loopback()),
                "{flag} {address} is open to anyone who can reach it: have clients prove themselves \
                 with {guard}, or add --allow-anonymous"
            );
        }
        Ok(())
    }

    fn authenticates_on(&self, listener: &Listener) -> bool {
        listener.has_sasl || self.tls.client_ca_of(listener).is_some()
    }

    fn authenticates(&self) -> bool {
        let further = self.listener.iter().any(|listener| self.authenticates_on(listener));
        self.access.sasl || self.tls.checks_clients() || further
    }

    pub fn audit_directory(&self) -> Option<PathBuf> {
        let default = || self.authenticates().then(|| self.data_dir.join("audit"));
        self.access.audit_dir.clone().or_else(default)
    }

    fn default_store(&self) -> PathBuf {
        self.data_dir.join("objects")
    }

    pub async fn into_config(self) -> Result<Config> {
        let options = StoreOptions::from(self.store.clone());
        let is_plain = [&options.storage_class, &options.encryption, &options.kms_key]
            .iter()
            .all(|it| it.is_none());
        let default_store = self.default_store();
        let (tls, peer_tls) = (self.tls.for_clients()?, self.tls.for_peers()?);
        let listeners = self.listener.iter().map(|it| {
            let (listen, advertise) = (it.listen.clone(), it.advertise.clone());
            let tls = self.tls.for_listener(it)?;
            Ok(Endpoint {
                name: it.name.as_str().into(),
                listen,
                advertise,
                tls,
                sasl: it.has_sasl,
            })
        });
        let listeners = listeners.collect::<Result<_>>()?;
        let (sasl, authenticates) = (self.access.sasl, self.authenticates());
        let security = self.access.load(authenticates)?;
        let store = match self.object_store.as_deref() {
            None | Some("none") if !is_plain => {
                bail!("storage class and encryption need an s3:// --object-store")
            }
            None => Some(Store::directory(default_store)?),
            Some("none") => None,
            Some(url) if self.read_only => Some(Store::open_existing(url).await?),
            Some(url) => Some(Store::open(url, &options).await?),
        };
        let mut login = self.canary_config.as_deref().map(properties::read).transpose()?;
        let address = login.as_mut().and_then(|it| it.bootstrap.take());
        let credentials = login.map(|it| it.credentials()).transpose()?;
        let canary = CanaryConfig { interval: self.canary_interval, address, credentials };
        Ok(Config {
            canary: (!self.read_only && !canary.interval.is_zero()).then_some(canary),
            data_directory: std::path::absolute(self.data_dir)?,
            node_id: NodeId(self.node_id),
            rack: self.rack.filter(|rack| !rack.is_empty()),
            listen: self.listen,
            advertise: self.advertise,
            http_listen: Some(self.http_listen),
            http_hosts: self.http_hosts,
            tls,
            sasl,
            listeners,
            security,
            push_allow: self.push_allow,
            peer_tls,
            peer_listen: self.peer_listen,
            peer_advertise: self.peer_advertise,
            seeds: self.seeds,
            store,
            read_only: self.read_only,
            read_cache_bytes: self.read_cache.0,
            disk_limit_bytes: self.disk_limit.map(|limit| limit.0),
            group_initial_rebalance_delay: self.group_initial_rebalance_delay,
            partition_metrics: self.partition_metrics,
            limits: self.limits.into(),
        })
    }
}
