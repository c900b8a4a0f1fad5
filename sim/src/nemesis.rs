//! Injects faults, and runs operator actions alongside them.

use std::path::Path;
use std::sync::Arc;

use esker_api_types::operator::Operation;
use esker_host::disk::{Disk, MemoryDisk};

use crate::clients::Cluster;
use crate::faults::Fault;
use crate::plan::Restore;
use crate::rare::Rare;
use crate::rng::{chance, in_range, pick, shuffled, spread};
use crate::timeline::{CLIENTS, Host, now, sleep};
use crate::trace::{note, reach};
use crate::world::network::fabric;
use crate::world::store::StoreBehaviour;
use crate::world::{Stall, World};

const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;

/// Injects faults, and tracks the operator actions that are still in progress.
pub struct Nemesis {
    cluster: Arc<Cluster>,
    /// The one node whose disk may lose what it has synced.
    victim: usize,
    /// The one node whose clock may be wrong by years.
    clock_victim: usize,
    pub drained: Option<Host>,
    scratch_topics: u64,
    pub operations: Vec<tokio::task::JoinHandle<Option<()>>>,
}

impl Nemesis {
    pub fn new(cluster: Arc<Cluster>) -> Nemesis {
        let [victim, clock_victim] =
            [(); 2].map(|()| in_range(0..=u64::from(cluster.plan.nodes) - 1) as usize);
        Nemesis {
            cluster,
            victim,
            clock_victim,
            drained: None,
            scratch_topics: 0,
            operations: Vec::new(),
        }
    }

    pub fn inject_for(&mut self, world: &mut World, faults: &[Fault], duration_ms: u64) {
        let end = now() + duration_ms;
        loop {
            let left_ms = end.saturating_sub(now());
            world.run_for(in_range(0..=2 * world.plan.fault_interval_ms).min(left_ms));
            if now() >= end || faults.is_empty() {
                return;
            }
            self.inject(world, pick(faults));
            // A second fault often arrives while the cluster is recovering from the first.
            if chance(30) {
                world.run_for(spread(300).min(end.saturating_sub(now())));
                self.inject(world, pick(faults));
            }
        }
    }

    pub fn inject(&mut self, world: &mut World, fault: Fault) {
        let hosts: Vec<Host> = world.nodes.iter().map(|node| node.host).collect();
        let index = match fault {
            _ if Fault::DESTROYS.contains(&fault) => self.victim,
            Fault::WrongClock => self.clock_victim,
            _ => in_range(0..=hosts.len() as u64 - 1) as usize,
        };
        let has_victim = world.plan.faults.iter().any(|it| Fault::DESTROYS.contains(it));
        let may_be_damaged = !has_victim || index == self.victim;
        // A peer is missed after 1.5 seconds.
        let duration_ms = if chance(60) { in_range(1300..=5000) } else { spread(1500) };
        let (node, until) = (&mut world.nodes[index], now() + duration_ms);
        let host = node.host;
        note!("FAULT {fault:?}, of node {host} for {duration_ms} ms");
        match fault {
            Fault::PacketLoss => fabric(|fabric| fabric.lossy_until = until),
            Fault::Reset => fabric(|fabric| fabric.reset(host)),
            Fault::Isolation => cut(&hosts, until, |from, to| (from == host) != (to == host)),
            Fault::Partition => {
                let mut camp = shuffled([&hosts[..], &[CLIENTS]].concat());
                let all = camp.clone();
                camp.truncate(in_range(1..=all.len() as u64 / 2) as usize);
                cut(&all, until, |from, to| camp.contains(&from) != camp.contains(&to));
            }
            Fault::OneWay => cut(&[&hosts[..], &[CLIENTS]].concat(), until, |from, to| {
                (from == host || to == host) && chance(40)
            }),
            Fault::Kill => node.kill(duration_ms),
            Fault::Restart => node.stop(),
            Fault::Pause => node.active_faults.paused = until,
            Fault::ClockJump => node.clock.set_skew(spread(3_000_000) as i64 * pick(&[-1, 1])),
            Fault::WrongClock => node.clock.set_skew(pick(&[-10, -1, 0, 1, 1, 10]) * YEAR_MS),
            Fault::PowerCut => node.cut_power(duration_ms),
            Fault::PowerCutMidWrite => node.disk.fail_after(in_range(1..=30)),
            Fault::Blackout => {
                world.nodes.iter_mut().for_each(|node| node.cut_power(spread(duration_ms)))
            }
            Fault::StalledDisk => node.active_faults.stalled_disk = until,
            Fault::StalledFiles | Fault::StalledFilesThenPowerCut => {
                let stall =
                    pick(&[Stall::Journal, Stall::StateFiles, Stall::Segments, Stall::Segments]);
                let (is_general, until) = (chance(50), until + duration_ms);
                let affected =
                    world.nodes.iter_mut().filter(|node| is_general || node.host == host);
                for node in affected.filter(|node| node.active_faults.stalled_files.is_none()) {
                    note!("{stall:?} of node {} stall until {until}", node.host);
                    node.active_faults.stalled_files = Some((until + 1, stall));
                    if fault == Fault::StalledFilesThenPowerCut {
                        node.active_faults.power = Some(until);
                    }
                }
            }
            Fault::ElectionDuringStall => elect_during_stall(world, index),
            // A sync that fails again when it is repeated is damage, which only one node may have.
            Fault::FailedSync if !may_be_damaged && node.active_faults.power.is_some() => {}
            Fault::FailedSync => {
                node.disk.fail_syncs(if may_be_damaged { in_range(1..=3) } else { 1 });
                (node.has_bad_disk, node.active_faults.power) = (true, Some(until));
            }
            Fault::FullDisk => {
                node.disk.leave_room(Some(spread(2000)));
                (node.has_bad_disk, node.active_faults.full_disk) = (true, Some(until));
            }
            // The guarantees exclude damage to data whose durable watermark a power cut has lost.
            Fault::FlippedBit | Fault::BadSector | Fault::CutFile | Fault::LostFile
                if !node.is_ready() || node.active_faults.power.is_some() => {}
            Fault::FlippedBit | Fault::BadSector | Fault::CutFile | Fault::LostFile => {
                if fault == Fault::CutFile || chance(30) {
                    node.kill(duration_ms);
                }
                node.has_bad_disk = true;
                damage(&node.disk, fault, world.plan.has_write_caching);
            }
            Fault::LostDisk => {
                reach(Rare::DiskReplaced);
                node.replace_disk(duration_ms);
            }
            Fault::StoreErrors | Fault::StoreOutage => {
                use StoreBehaviour::{Hangs, LandsLate, Refused, ReplyLost, Served, Slow};
                let behaviours: &[&[StoreBehaviour]] = match fault {
                    Fault::StoreOutage => &[&[Refused], &[Hangs], &[ReplyLost]],
                    _ => &[
                        &[Served, Slow],
                        &[Served, Served, LandsLate],
                        &[Served, Served, Served, Slow, Refused, ReplyLost, LandsLate],
                    ],
                };
                let (behaviours, is_general) = (pick(behaviours), chance(60));
                let affected = hosts.iter().filter(|other| is_general || **other == host);
                world
                    .store
                    .active_faults
                    .lock()
                    .extend(affected.map(|host| (*host, (until, behaviours))));
            }
            // Only the running cluster can publish a catalog or a root again.
            Fault::LostObject
                if !matches!(world.plan.restore, Restore::Never | Restore::AfterFlush) =>
            {
                world.store.lose_objects(|key| key.starts_with("owners/"));
            }
            Fault::LostObject => _ = world.store.lose_objects(|key| !key.contains("/data/")),
            _ => self.operate(world, fault, hosts, host),
        }
    }

    fn operate(&mut self, world: &mut World, fault: Fault, hosts: Vec<Host>, host: Host) {
        let logs = self.cluster.history.lock().logs.len() as u64;
        let mut client = self.cluster.client(in_range(0..=logs - 1) as usize);
        let operation = match fault {
            Fault::Join if hosts.len() < world.plan.nodes_after_joins() => {
                world.add_node(hosts.len() as Host + 1, &self.cluster.bootstrap);
                world.spawn(async move {
                    sleep(spread(3000)).await;
                    client.ask_any(Operation::Rebalance).await.map(drop)
                })
            }
            Fault::Drain if self.drained.is_none() && world.plan.nodes > 3 => {
                self.drained = Some(host);
                world.spawn(async move {
                    client.ask_any(Operation::Drain { node: host.into() }).await.map(drop)
                })
            }
            Fault::Reassign => {
                let mut replicas = shuffled(hosts);
                replicas.truncate(usize::try_from(client.log().topic.replicas).unwrap_or(3));
                world.spawn(client.reassign(replicas))
            }
            Fault::Truncate => world.spawn(client.truncate()),
            Fault::ScratchTopic => {
                self.scratch_topics += 1;
                let mut topic = world.plan.topic(format!("scratch{}", self.scratch_topics));
                topic.is_tiered |= world.plan.disk_limit_bytes.is_some();
                world.spawn(client.use_scratch_topic(topic))
            }
            Fault::Flush => world.spawn(async move { client.flush().await }),
            Fault::Sweep => world.spawn(async move {
                client.ask_any(Operation::TierGc { topic: None, dry_run: false }).await.map(drop)
            }),
            _ => return,
        };
        self.operations.push(operation);
    }
}

/// Votes are saved while earlier appends still wait for their syncs, which then never happen.
fn elect_during_stall(world: &mut World, paused: usize) {
    let (before_pause_ms, pause_ms) = (in_range(100..=600), in_range(1600..=2500));
    let until = now() + before_pause_ms + pause_ms + in_range(100..=600);
    for node in &mut world.nodes {
        node.active_faults.stalled_files = Some((until + 1, Stall::Segments));
        node.active_faults.power = Some(until);
    }
    world.run_for(before_pause_ms);
    world.nodes[paused].active_faults.paused = now() + pause_ms;
    world.run_for(until - now());
}

/// Damages one file of one log, after the kernel has written back the durable watermarks.
fn damage(disk: &MemoryDisk, fault: Fault, has_write_caching: bool) {
    let (mut files, held) = (disk.files(), Path::new("/data/held"));
    let mut watermarks = files.iter().filter(|(path, _)| path.starts_with(held));
    let synced = watermarks.try_for_each(|(path, _)| disk.open(path)?.sync());
    if synced.and_then(|()| disk.sync_directory(held)).is_err() {
        return;
    }
    files.retain(|(path, size_bytes)| path.starts_with("/data/logs") && *size_bytes > 0);
    if has_write_caching && matches!(fault, Fault::CutFile | Fault::LostFile) {
        // Such a topic acknowledges what only the page cache has, and promises nothing for that.
        files.retain(|(path, _)| {
            path.extension() != Some("segment".as_ref()) || disk.is_synced(path)
        });
    }
    let Some((path, size_bytes)) = shuffled(files).pop() else { return };
    let byte = in_range(0..=size_bytes - 1);
    note!("{} is damaged at byte {byte} of {size_bytes}", path.display());
    match fault {
        Fault::FlippedBit => disk.flip_bit(&path, 8 * byte + in_range(0..=7)),
        Fault::BadSector => disk.make_unreadable(&path, byte),
        Fault::CutFile => disk.cut(&path, byte),
        _ => _ = disk.remove(&path),
    }
}

fn cut(hosts: &[Host], until: u64, is_cut: impl Fn(Host, Host) -> bool) {
    let links = hosts.iter().flat_map(|from| hosts.iter().map(move |to| (*from, *to)));
    let links: Vec<_> = links.filter(|(from, to)| from != to && is_cut(*from, *to)).collect();
    note!("nothing passes {links:?}");
    fabric(|fabric| fabric.cuts.extend(links.into_iter().map(|link| (link, until))));
}
