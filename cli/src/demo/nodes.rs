//! The demo's `esker serve` processes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use esker_client::Client;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const ANY_PORT: &str = "127.0.0.1:0";

pub struct Nodes {
    directory: PathBuf,
    running: BTreeMap<i32, Child>,
}

impl Nodes {
    pub fn new(directory: &Path) -> Nodes {
        Nodes { directory: directory.to_owned(), running: BTreeMap::new() }
    }

    /// Starts nodes 1 to `count` as one cluster.
    pub async fn start(&mut self, count: i32) -> Result<Client> {
        // Founders must know each other's addresses beforehand, so free ports are found for them.
        let held =
            (0..count).map(|_| TcpListener::bind(ANY_PORT)).collect::<Result<Vec<_>, _>>()?;
        let peers = held.into_iter().map(|port| Ok(port.local_addr()?.to_string()));
        let peers = peers.collect::<Result<Vec<_>>>()?;
        let bucket = self.directory.join("bucket");
        fs::create_dir(&bucket)?;
        let bucket = url::Url::from_directory_path(std::path::absolute(bucket)?);
        let bucket = bucket.ok().context("the temporary directory has no URL; set TMPDIR")?;

        for (id, peer) in (1..).zip(&peers) {
            let mut serve = Command::new(std::env::current_exe()?);
            serve.arg("serve").arg("--data-dir").arg(self.directory.join(format!("node-{id}")));
            serve.args(["--listen", ANY_PORT, "--http-listen", ANY_PORT]);
            serve.args(["--object-store", bucket.as_str().trim_end_matches('/')]);
            if count > 1 {
                serve.args(["--node-id", &id.to_string(), "--peer-listen", peer]);
                serve.args(["--seeds", &peers.join(",")]);
            }
            // The user's own settings could point these nodes at a real cluster.
            for (name, _) in std::env::vars_os() {
                if name.as_encoded_bytes().starts_with(b"ESKER_") {
                    serve.env_remove(name);
                }
            }
            serve.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(self.log(id))?);
            self.running.insert(id, serve.kill_on_drop(true).spawn()?);
        }
        let mut addresses = Vec::new();
        for id in 1..=count {
            addresses.push(self.await_ready(id).await?);
        }
        Ok(Client::connect(&addresses.join(",")).await?)
    }

    /// With SIGKILL.
    pub async fn kill(&mut self, id: i32) -> Result<()> {
        let mut node =
            self.running.remove(&id).with_context(|| format!("there is no node {id}"))?;
        Ok(node.kill().await?)
    }

    pub async fn stop(mut self) -> Result<()> {
        while let Some(&id) = self.running.keys().next() {
            self.kill(id).await?;
        }
        Ok(())
    }

    /// Gives the node's Kafka address.
    async fn await_ready(&mut self, id: i32) -> Result<String> {
        let mut line = String::new();
        if let Some(stdout) = self.running.get_mut(&id).and_then(|node| node.stdout.as_mut()) {
            // However this ends, the line says whether the node is ready.
            let _ =
                tokio::time::timeout(START_TIMEOUT, BufReader::new(stdout).read_line(&mut line))
                    .await;
        }
        let address =
            line.strip_prefix("esker is ready: kafka ").and_then(|rest| rest.split_once(','));
        address.map(|(address, _)| address.to_owned()).ok_or_else(|| {
            let log = fs::read_to_string(self.log(id)).unwrap_or_default();
            anyhow!(
                "node {id} did not start: {}",
                log.trim_end().lines().last().unwrap_or("it said nothing")
            )
        })
    }

    fn log(&self, id: i32) -> PathBuf {
        self.directory.join(format!("node-{id}.log"))
    }
}
