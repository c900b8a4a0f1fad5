//! A machine that runs `esker_server::serve`, and a supervisor that starts it again.

use std::cell::Cell;
use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use esker_host::Random;
use esker_host::disk::{Disk, MemoryDisk};
use esker_log::Journal;
use esker_server::{Config, NodeError, RestoreOptions};
use esker_tiering::Store;
use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::network::{Interface, fabric};
use super::process::Process;
use super::store::{LOCATION, Service};
use super::syncs::{self, Stall};
use crate::clock::WallClock;
use crate::rare::Rare;
use crate::rng;
use crate::timeline::{Host, now};
use crate::trace::{self, note, reach};

/// While only stalled syncs wait, the disk is looked at this often.
const HELD_SYNC_RETRY_MS: u64 = 20;

thread_local!(static OPENED: Cell<Option<Arc<Journal>>> = const { Cell::new(None) });

pub struct Node {
    pub host: Host,
    config: Config,
    store: Option<Arc<Service>>,
    pub disk: Arc<MemoryDisk>,
    pub clock: Arc<WallClock>,
    pub sync_ms_max: u64,
    server: Option<Server>,
    pub active_faults: ActiveFaults,
    /// Its next start is after an `esker restore`, with these surviving directories.
    restores: Option<Vec<PathBuf>>,
    /// It is to be removed or fenced, and stays down once it says that it has been.
    pub is_dismissed: bool,
    pub has_left: bool,
    /// Its disk has been made to fail, so it has reason to complain of it.
    pub has_bad_disk: bool,
    /// A copy of its disk, to roll it back to.
    snapshot: Option<MemoryDisk>,
    /// The bucket knows more than any disk does, so the node may refuse to run.
    pub is_behind_bucket: bool,
    /// At each start, an operator says that the disk was not rolled back.
    is_disk_trusted: bool,
}

/// The node's active faults. Each field holds the time at which its fault ends.
#[derive(Default)]
pub struct ActiveFaults {
    pub down: u64,
    pub paused: u64,
    pub stalled_disk: u64,
    pub stalled_files: Option<(u64, Stall)>,
    pub full_disk: Option<u64>,
    /// The power goes then, if the disk has not failed before.
    pub power: Option<u64>,
}

struct Server {
    process: Process,
    main: JoinHandle<Result<(), NodeError>>,
    stop: CancellationToken,
    is_ready: Arc<AtomicBool>,
    journal: Option<Arc<Journal>>,
    sync_at: Option<u64>,
}

impl Node {
    pub fn new(host: Host, config: Config, store: Option<Arc<Service>>, sync_ms_max: u64) -> Node {
        Node {
            host,
            config,
            store,
            disk: Arc::default(),
            clock: Arc::new(WallClock::new(host)),
            sync_ms_max,
            server: None,
            active_faults: ActiveFaults::default(),
            restores: None,
            is_dismissed: false,
            has_left: false,
            has_bad_disk: false,
            snapshot: None,
            is_behind_bucket: false,
            is_disk_trusted: false,
        }
    }

    /// Has a restore come before its next start. Each of `disks` is mounted for it, if it is a member's.
    pub fn restore_from(&mut self, disks: &[Arc<MemoryDisk>]) {
        let mut directories = Vec::new();
        for (number, disk) in disks.iter().enumerate() {
            let directory = PathBuf::from(format!("/old/{number}"));
            let copy = |(path, size_bytes): &(PathBuf, u64)| {
                let target =
                    directory.join(path.strip_prefix("/data").expect("it is a node's file"));
                self.disk.create_directory(target.parent().expect("it is a file"))?;
                let bytes = disk.open(path)?.map(0..*size_bytes)?;
                self.disk.create(&target)?.write_at(&mut [IoSlice::new(&bytes)], 0)
            };
            disk.files().iter().try_for_each(copy).expect("it is memory");
            if self.disk.list(&directory.join("logs")).is_ok_and(|names| !names.is_empty()) {
                directories.push(directory);
            }
        }
        self.restores = Some(directories);
    }

    pub fn is_ready(&self) -> bool {
        self.server.as_ref().is_some_and(|server| server.is_ready.load(Relaxed))
    }

    /// The time at which the node has to run, even if nothing wakes it.
    pub fn due(&self, tick_ms: u64) -> u64 {
        match &self.server {
            None if self.has_left => u64::MAX,
            None => self.active_faults.down,
            Some(Server { process, sync_at, .. }) => (process.ran_at + tick_ms)
                .min(sync_at.unwrap_or(u64::MAX))
                .max(self.active_faults.paused),
        }
    }

    pub fn step(&mut self) {
        if self.has_left
            || now()
                < if self.server.is_some() {
                    self.active_faults.paused
                } else {
                    self.active_faults.down
                }
        {
            return;
        }
        if self.active_faults.full_disk.take_if(|until| *until <= now()).is_some() {
            self.disk.leave_room(None);
        }
        let mut server = self.server.take().unwrap_or_else(|| self.start());
        let syncing = server.sync_at.take_if(|at| *at <= now()).and(server.journal.as_ref());
        self.active_faults.stalled_files.take_if(|(until, _)| *until <= now());
        let stall = self.active_faults.stalled_files.map(|(_, stall)| stall);
        let mut is_held = false;
        server.process.run(|| is_held = syncing.is_some_and(|it| !syncs::finish_one(it, stall)));
        server.journal = OPENED.take().or(server.journal);
        if server.sync_at.is_none() && server.journal.as_ref().is_some_and(|it| !it.is_idle()) {
            let earliest = now() + if is_held { HELD_SYNC_RETRY_MS } else { 0 };
            server.sync_at =
                Some(earliest.max(self.active_faults.stalled_disk) + rng::spread(self.sync_ms_max));
        }
        let exit = server.main.is_finished().then(|| (&mut server.main).now_or_never()).flatten();
        self.server = Some(server);

        let is_out = self.disk.has_failed();
        for error in trace::take_errors() {
            // A restored cluster may delete unneeded objects before the old cluster has stopped.
            let is_forsaken = self.is_dismissed && error.contains("is missing from the store");
            let has_reason = is_out
                || is_forsaken
                || self.has_bad_disk
                || self.is_behind_bucket
                || error.contains(LOCATION);
            assert!(has_reason, "node {} has logged an error: {error}", self.host);
        }
        if is_out || self.active_faults.power.is_some_and(|until| until <= now()) {
            self.cut_power(rng::spread(3000));
        } else if let Some(exit) = exit {
            self.exited(exit.expect("a panic ends the run"));
        }
    }

    fn start(&mut self) -> Server {
        note!("node {} starts", self.host);
        if self.is_disk_trusted {
            self.trust_disk(true);
        }
        fabric(|fabric| fabric.dark.remove(&self.host));
        let process = Process::new(self.host, rng::pick(&[1, 1, 2, 3]));
        let (stop, is_ready) = (CancellationToken::new(), Arc::new(AtomicBool::new(false)));
        let host = machine(self.host, self.clock.clone(), self.disk.clone(), process.handles());
        let store = self.store.as_ref().map(|service| service.connect(self.host));
        let config = Config { store, ..self.config.clone() };
        let (ready, stopped) = (is_ready.clone(), stop.clone().cancelled_owned());
        let surviving = self.restores.take();
        let main = process.handle().spawn(async move {
            if let Some(surviving) = surviving {
                restore(config.store.clone(), &surviving, &config.data_directory, &host).await?;
            }
            let ready = |_| {
                note!("is ready");
                ready.store(true, Relaxed);
            };
            esker_server::serve(config, host, Box::new(ready), Box::pin(stopped)).await
        });
        Server { process, main, stop, is_ready, journal: None, sync_at: None }
    }

    fn exited(&mut self, exit: Result<(), NodeError>) {
        note!("node {} exits: {exit:?}", self.host);
        if let Err(error) = exit.map_err(|error| error.to_string()) {
            let is_ousted = ["was removed", "taken over", "another object store"]
                .iter()
                .any(|it| error.contains(it));
            let refuses_rollback = self.is_behind_bucket && error.contains("esker restore");
            self.has_left = (self.is_dismissed && is_ousted) || refuses_rollback;
            let is_outage = error.contains(LOCATION) && error.contains("503")
                || error.contains("did not answer");
            assert!(
                self.has_left || self.has_bad_disk || is_outage,
                "node {} has exited: {error}",
                self.host
            );
        }
        self.kill(100 + rng::spread(1000));
    }

    /// As by SIGTERM.
    pub fn stop(&mut self) {
        self.server.iter().for_each(|server| server.stop.cancel());
    }

    pub fn kill(&mut self, down_ms: u64) {
        self.end(self.disk.after_kill(), down_ms);
    }

    pub fn cut_power(&mut self, down_ms: u64) {
        note!("node {} loses power for {down_ms} ms", self.host);
        if self.server.as_ref().is_some_and(|server| server.sync_at.is_some()) {
            reach(Rare::PowerCutBeforeSync);
        }
        fabric(|fabric| fabric.dark.insert(self.host));
        self.active_faults.power = None;
        self.clock.reboot();
        self.end(self.disk.after_power_cut(&Random::seeded(rng::in_range(0..=u64::MAX))), down_ms);
    }

    pub fn replace_disk(&mut self, down_ms: u64) {
        self.end(MemoryDisk::default(), down_ms);
    }

    /// Says that the disk was not rolled back, or takes that back, as an operator does.
    pub fn trust_disk(&mut self, is_trusted: bool) {
        self.is_disk_trusted = is_trusted;
        let path = Path::new("/data/trust-disk");
        // The node removes the file once it has made use of it.
        if is_trusted {
            self.disk.create(path).ok();
        } else {
            self.disk.remove(path).ok();
        }
    }

    /// Copies the disk while the node runs, as a volume's snapshot does.
    pub fn take_snapshot(&mut self) {
        note!("the disk of node {} is copied", self.host);
        self.snapshot = Some(self.disk.snapshot());
    }

    /// Starts the node again from the copy of its disk, if it has one.
    pub fn roll_back(&mut self, down_ms: u64) {
        let Some(snapshot) = self.snapshot.take() else { return };
        note!("FAULT the disk of node {} is rolled back", self.host);
        reach(Rare::DiskRolledBack);
        self.clock.reboot();
        self.end(snapshot, down_ms);
    }

    /// Whatever the server does as it is dropped, it does to the disk that is left behind.
    fn end(&mut self, next: MemoryDisk, down_ms: u64) {
        if self.server.is_some() && !self.is_ready() {
            reach(Rare::DiedWhileStarting);
        }
        next.leave_room(self.active_faults.full_disk.map(|_| 0));
        (self.disk, self.server) = (Arc::new(next), None);
        (self.active_faults.down, self.active_faults.paused) = (now() + down_ms, 0);
        trace::take_errors();
    }

    /// Ends every fault now, except that a wrong clock stays wrong.
    pub fn heal(&mut self) {
        if self.active_faults.power.is_some() {
            self.cut_power(0);
        }
        self.active_faults = ActiveFaults::default();
        self.disk.leave_room(None);
        self.server.iter_mut().flat_map(|server| &mut server.sync_at).for_each(|at| *at = now());
    }
}

/// What a process on `host` sees of the world.
pub fn machine(
    host: Host,
    clock: Arc<WallClock>,
    disk: Arc<MemoryDisk>,
    threads: Vec<Handle>,
) -> esker_server::Host {
    esker_server::Host {
        clock,
        random: Random::seeded(rng::in_range(0..=u64::MAX)),
        disk,
        network: Arc::new(Interface(host)),
        background: threads[threads.len() - 1].clone(),
        heartbeats: threads[0].clone(),
        threads: esker_host::Threads::new(threads),
        run_journal: |journal| {
            OPENED.set(Some(journal.clone()));
            Ok(())
        },
    }
}

/// Takes the cluster over. A partition whose root has just vanished is given up.
async fn restore(
    store: Option<Store>,
    surviving: &[PathBuf],
    directory: &Path,
    host: &esker_server::Host,
) -> Result<(), NodeError> {
    let restore = |skip_damaged| {
        let options = RestoreOptions { take_over: true, skip_damaged, dry_run: false };
        esker_server::restore(store.clone(), surviving, directory, options, host)
    };
    let restored = match restore(false).await {
        Err(error) if error.to_string().contains("has fragments but no root") => {
            restore(true).await?
        }
        restored => restored?,
    };
    // Without a store, a topic with one replica is lost with its disk.
    let is_whole = restored.skipped.is_empty() || store.is_none();
    assert!(is_whole, "a restore has left out {:?}", restored.skipped);
    if restored.aborted_transactions > 0 {
        reach(Rare::RestoreAbortedCommit);
    }
    if restored.records_from_disks > 0 {
        reach(Rare::RestoredFromDisk);
    }
    Ok(())
}
