//! PostgreSQL, set up for logical replication.

use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use esker_tests::{Port, Process, eventually, tools};
use tempfile::TempDir;

/// The name of the superuser, and of the database.
pub const NAME: &str = "postgres";
const NOBODY: u32 = 65534;

pub struct Postgres {
    process: Process,
    port: Port,
    directory: TempDir,
}

impl Postgres {
    pub async fn start() -> Postgres {
        let (port, directory) = (Port::reserve(), TempDir::new().unwrap());
        chown(&directory, other_user(), other_user()).unwrap();
        let mut initdb = command("initdb", directory.path(), &port);
        initdb.args(["--no-sync", "--auth=trust", "--encoding=UTF8", "--username", NAME]);
        Process::run(&mut initdb, "").await;

        let mut server = command("postgres", directory.path(), &port);
        server.args(["--listen_addresses=127.0.0.1", "--unix_socket_directories="]);
        server.args(["--wal_level=logical", "--fsync=off"]);
        let mut process = Process::spawn(&mut server);
        eventually("PostgreSQL is ready", async || {
            process.assert_running();
            let mut probe = command("pg_isready", directory.path(), &port);
            Process::spawn(&mut probe).wait().await.success()
        })
        .await;
        Postgres { process, port, directory }
    }

    pub fn port(&self) -> u16 {
        self.port.address().port()
    }

    /// A command that runs `sql`, and prints only the values of its result.
    pub fn psql(&self, sql: &str) -> Command {
        let mut psql = command("psql", self.directory.path(), &self.port);
        psql.args(["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--command", sql]);
        psql
    }

    pub async fn run(&self, sql: &str) -> String {
        Process::run(&mut self.psql(sql), "").await
    }
}

impl Drop for Postgres {
    /// Killing the server would leave its shared memory behind.
    fn drop(&mut self) {
        let mut stop = command("pg_ctl", self.directory.path(), &self.port);
        let stopped = stop.args(["stop", "--silent", "--mode=immediate"]).status();
        if !stopped.is_ok_and(|status| status.success()) {
            eprintln!("PostgreSQL did not stop cleanly: {}", self.process.stderr());
        }
    }
}

/// PostgreSQL does not run as root, so root runs it as the user `nobody`.
fn other_user() -> Option<u32> {
    rustix::process::getuid().is_root().then_some(NOBODY)
}

fn command(program: &str, directory: &Path, port: &Port) -> Command {
    let mut command = Command::new(tools::installed("postgres/bin").join(program));
    command.env_clear().current_dir(directory).env("PGDATA", directory.join("data"));
    command.env("PGHOST", "127.0.0.1").env("PGPORT", port.address().port().to_string());
    command.env("PGUSER", NAME);
    if let Some(id) = other_user() {
        command.uid(id).gid(id);
    }
    command
}
