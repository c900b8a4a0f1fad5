//! A child process whose output is kept, and which cannot outlive its owner.

use std::fs;
use std::io::Write;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::eventually;

const LINES_SHOWN_MAX: usize = 40;

#[derive(Debug)]
pub struct Process {
    command_line: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// Starts `command`. Its stdin stays open until [`Process::finish_input`].
    pub fn spawn(command: &mut Command) -> Process {
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let command_line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdin(Stdio::piped()).stdout(stdout.reopen().unwrap());
        let child = command.stderr(stderr.reopen().unwrap()).spawn().unwrap_or_else(|error| {
            panic!("cannot start `{command_line}` ({error}): run tests/install")
        });
        Process { command_line, child, stdout, stderr }
    }

    /// Runs `command` to a successful end, and returns its stdout.
    pub async fn run(command: &mut Command, input: &str) -> String {
        let mut process = Process::spawn(command);
        process.finish_input(input);
        let status = process.wait().await;
        assert!(status.success(), "`{}` failed: {status}", process.command_line);
        process.stdout()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Writes `input` to stdin, and closes it.
    pub fn finish_input(&mut self, input: &str) {
        self.child.stdin.take().expect("stdin is open").write_all(input.as_bytes()).unwrap();
    }

    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    pub fn assert_running(&mut self) {
        if let Some(status) = self.child.try_wait().unwrap() {
            panic!("`{}` has ended: {status}", self.command_line);
        }
    }

    pub async fn wait(&mut self) -> ExitStatus {
        let what = format!("`{}` ends", self.command_line);
        eventually(&what, async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }

    /// `kill -9`. The process is gone when this returns.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.child.wait().unwrap();
    }

    /// Sends SIGTERM, and waits for the end.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.ask_to_stop();
        self.wait().await
    }

    pub fn ask_to_stop(&mut self) {
        self.signal(Signal::TERM);
    }

    pub fn pause(&mut self) {
        self.signal(Signal::STOP);
    }

    pub fn resume(&mut self) {
        self.signal(Signal::CONT);
    }

    fn signal(&mut self, signal: Signal) {
        // This also avoids signalling an unrelated process that has reused a dead child's id.
        self.assert_running();
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These calls fail only if the child is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let stderr = self.stderr();
            let lines: Vec<_> = stderr.lines().collect();
            let end = lines[lines.len().saturating_sub(LINES_SHOWN_MAX)..].join("\n");
            eprintln!("---- stderr of `{}`\n{end}", self.command_line);
        }
    }
}

fn text(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}
