//! One `esker serve`, which keeps its ports and directory from one start to the next.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;

use crate::{Minio, Port, Process, eventually, tools};

#[derive(Debug)]
pub struct Esker {
    /// Every start so far. The earlier ones are kept for their logs.
    runs: Vec<Process>,
    flags: Vec<String>,
    variables: Vec<(String, String)>,
    descriptor_limit: Option<u64>,
    kafka_port: Port,
    http_port: Port,
    peer_port: Port,
    secure_port: Port,
    directory: TempDir,
}

impl Default for Esker {
    fn default() -> Esker {
        Esker::new()
    }
}

impl Esker {
    /// A node that is yet to be started, with the default store.
    pub fn new() -> Esker {
        Esker {
            runs: Vec::new(),
            flags: Vec::new(),
            variables: Vec::new(),
            descriptor_limit: None,
            kafka_port: Port::reserve(),
            http_port: Port::reserve(),
            peer_port: Port::reserve(),
            secure_port: Port::reserve(),
            directory: TempDir::new().unwrap(),
        }
    }

    /// Starts the `size` initial nodes of one cluster, each set up by `configure`. Their ids count
    /// from 1.
    pub async fn start_cluster(size: usize, configure: impl Fn(Esker) -> Esker) -> Vec<Esker> {
        let nodes: Vec<_> = (0..size).map(|_| configure(Esker::new())).collect();
        let seeds = nodes.iter().map(Esker::peer_address).collect::<Vec<_>>().join(",");
        let numbered = nodes.into_iter().zip(1..);
        let mut nodes: Vec<_> = numbered.map(|(node, id)| node.in_cluster(id, &seeds)).collect();
        // No node is ready until all have connected, so spawn them all before waiting.
        nodes.iter_mut().for_each(Esker::spawn);
        for node in &mut nodes {
            node.ready().await;
        }
        nodes
    }

    pub fn flag(mut self, flag: &str, value: &str) -> Esker {
        self.flags.extend([flag.to_owned(), value.to_owned()]);
        self
    }

    pub fn variable(mut self, name: &str, value: &str) -> Esker {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Sets the soft and the hard limit on file descriptors, for every start.
    pub fn descriptor_limit(mut self, limit: u64) -> Esker {
        self.descriptor_limit = Some(limit);
        self
    }

    /// Adds a listener that authenticates. ACLs don't apply to the main listener's clients.
    pub fn secure(self, protocol: &str) -> Esker {
        self.secure_with(protocol, "")
    }

    pub fn secure_with(self, protocol: &str, options: &str) -> Esker {
        let listener = format!("secure={protocol}://{}{options}", self.secure_port);
        self.flag("--listener", &listener).flag("--super-users", "ANONYMOUS")
    }

    pub fn on(self, minio: &Minio) -> Esker {
        self.flag("--object-store", &minio.url()).variable("AWS_ENDPOINT_URL", &minio.endpoint())
    }

    pub fn in_cluster(self, node_id: u32, seeds: &str) -> Esker {
        let peer_address = self.peer_address();
        self.flag("--node-id", &node_id.to_string())
            .flag("--peer-listen", &peer_address)
            .flag("--seeds", seeds)
    }

    pub async fn start(mut self) -> Esker {
        self.restart().await;
        self
    }

    /// Starts again, after [`Esker::kill`] or [`Esker::terminate`].
    pub async fn restart(&mut self) {
        self.spawn();
        self.ready().await;
    }

    /// Starts without waiting.
    pub fn spawn(&mut self) {
        let mut command = self.command(&["serve"]);
        command.arg("--data-dir").arg(self.data_directory());
        command.args(["--listen", &self.bootstrap(), "--http-listen", &self.http_address()]);
        command.args(["--group-initial-rebalance-delay", "0s"]).args(&self.flags);
        if let Some(limit) = self.descriptor_limit {
            limit_descriptors(&mut command, limit);
        }
        self.runs.push(Process::spawn(&mut command));
    }

    /// Waits for the node's ready line, which must be all that it prints.
    pub async fn ready(&mut self) {
        let expected =
            format!("esker is ready: kafka {}, http {}\n", self.kafka_port, self.http_port);
        let process = self.process();
        eventually("Esker is ready", async || {
            process.assert_running();
            process.stdout().ends_with('\n')
        })
        .await;
        assert_eq!(process.stdout(), expected);
    }

    /// The process of the latest start, to pause, resume or measure.
    pub fn process(&mut self) -> &mut Process {
        self.runs.last_mut().expect("the node has been started")
    }

    pub fn kill(&mut self) {
        self.process().kill();
    }

    pub async fn terminate(&mut self) -> ExitStatus {
        self.process().terminate().await
    }

    /// Deletes a stopped node's data directory.
    pub fn wipe(&mut self) {
        fs::remove_dir_all(self.data_directory()).unwrap();
    }

    /// What every start has logged.
    pub fn log(&self) -> String {
        self.runs.iter().map(Process::stderr).collect()
    }

    /// Checks that the node is up, and has neither warned nor printed more than its ready line.
    pub fn assert_quiet(&mut self) {
        self.process().assert_running();
        assert_eq!(self.process().stdout().lines().count(), 1);
        assert_eq!(self.log(), "", "the log is not quiet");
    }

    /// Checks that the node is up, and that no task of any start has panicked.
    pub fn assert_no_crash(&mut self) {
        self.process().assert_running();
        assert!(!self.log().contains("panicked"), "{}", self.log());
    }

    /// The `esker` binary, with this node's variables.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = tools::esker();
        command.envs(self.variables.iter().cloned()).args(arguments);
        command
    }

    /// Runs a client command against this node, and returns its stdout.
    pub async fn run(&self, arguments: &[&str]) -> String {
        Process::run(self.command(arguments).env("ESKER_BOOTSTRAP", self.bootstrap()), "").await
    }

    pub fn bootstrap(&self) -> String {
        self.kafka_port.to_string()
    }

    pub fn secure_address(&self) -> String {
        self.secure_port.to_string()
    }

    pub fn http_address(&self) -> String {
        self.http_port.to_string()
    }

    pub fn peer_address(&self) -> String {
        self.peer_port.to_string()
    }

    pub fn data_directory(&self) -> PathBuf {
        self.directory.path().join("data")
    }
}

#[expect(unsafe_code, reason = "the limit must be set between fork and exec")]
fn limit_descriptors(command: &mut Command, limit: u64) {
    let set_limit = move || -> std::io::Result<()> {
        Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(limit), maximum: Some(limit) })?)
    };
    // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(set_limit) };
}
