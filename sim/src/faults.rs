//! What goes wrong, and what an operator does meanwhile.

use std::path::Path;
use std::sync::Arc;

use esker_api_types::operator::Operation;
use esker_host::disk::{Disk, MemoryDisk};

use crate::clients::Cluster;
use crate::dice::{chance, pick, roll, shuffled, spread};
use crate::plan::Restore;
use crate::rare::Rare;
use crate::timeline::{CLIENTS, Host, now, sleep};
use crate::trace::{note, reach};
use crate::world::network::fabric;
use crate::world::store::Fate;
use crate::world::{Stall, World};

const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Fault {
    PacketLoss,
    Reset,
    /// One node from all other nodes
    Isolation,
    /// The hosts in two camps
    Partition,
    /// Some links, each in one direction
    OneWay,
    Kill,
    /// By SIGTERM
    Restart,
    Pause,
    /// By minutes, on any node
    ClockJump,
    /// By years, always on the same node
    WrongClock,
    PowerCut,
    /// At one of the node's next writes
    PowerCutMidWrite,
    /// Of every node at once
    Blackout,
    StalledDisk,
    /// The syncs of one kind of file hang, on one node or on all
    StalledFiles,
    /// The same, and the power goes before they finish
    StalledFilesThenPowerCut,
    /// Every node's segment syncs hang, one node pauses for an election, and then all lose power
    ElectionDuringStall,
    FailedSync,
    FullDisk,
    LostDisk,
    FlippedBit,
    /// A read of it fails with an I/O error
    BadSector,
    /// While its node is down
    CutFile,
    LostFile,
    StoreErrors,
    StoreOutage,
    /// The owner, a copy of the cluster's state or a root vanishes from the bucket
    LostObject,
    Join,
    Drain,
    Reassign,
    Truncate,
    ScratchTopic,
    Flush,
    Sweep,
}

impl Fault {
    pub const CUTS_POWER: [Fault; 6] = [
        Fault::PowerCut,
        Fault::PowerCutMidWrite,
        Fault::Blackout,
        Fault::FailedSync,
        Fault::StalledFilesThenPowerCut,
        Fault::ElectionDuringStall,
    ];
    /// These take what was synced, so they strike one node in a run.
    pub const DESTROYS: [Fault; 5] =
        [Fault::LostDisk, Fault::FlippedBit, Fault::BadSector, Fault::CutFile, Fault::LostFile];
    /// These change which nodes hold a partition.
    pub const MOVES_REPLICAS: [Fault; 3] = [Fault::Join, Fault::Drain, Fault::Reassign];

    /// Whether it needs no more than a cluster that is still forming has.
    pub fn can_strike_early(self) -> bool {
        (self as u8) < Fault::LostDisk as u8
            || matches!(self, Fault::StoreErrors | Fault::StoreOutage)
    }
}

/// Deals the faults, and remembers those that last.
pub struct Nemesis {
    cluster: Arc<Cluster>,
    /// The one node whose disk may lose what it has synced.
    victim: usize,
    /// The one node whose clock may be wrong by years.
    clock_victim: usize,
    pub drained: Option<Host>,
    scratch_topics: u64,
    pub errands: Vec<tokio::task::JoinHandle<Option<()>>>,
}

impl Nemesis {
    pub fn new(cluster: Arc<Cluster>) -> Nemesis {
        let [victim, clock_victim] =
            [(); 2].map(|()| roll(0..=u64::from(cluster.plan.nodes) - 1) as usize);
        Nemesis {
            cluster,
            victim,
            clock_victim,
            drained: None,
            scratch_topics: 0,
            errands: Vec::new(),
        }
    }

    pub fn rage(&mut self, world: &mut World, faults: &[Fault], duration_ms: u64) {
        let end = now() + duration_ms;
        loop {
            let left_ms = end.saturating_sub(now());
            world.run_for(roll(0..=2 * world.plan.fault_interval_ms).min(left_ms));
            if now() >= end || faults.is_empty() {
                return;
            }
            self.strike(world, pick(faults));
            // A second fault often finds the first half dealt with.
            if chance(30) {
                world.run_for(spread(300).min(end.saturating_sub(now())));
                self.strike(world, pick(faults));
            }
        }
    }

    pub fn strike(&mut self, world: &mut World, fault: Fault) {
        let hosts: Vec<Host> = world.nodes.iter().map(|node| node.host).collect();
        let index = match fault {
            _ if Fault::DESTROYS.contains(&fault) => self.victim,
            Fault::WrongClock => self.clock_victim,
            _ => roll(0..=hosts.len() as u64 - 1) as usize,
        };
        let has_victim = world.plan.faults.iter().any(|it| Fault::DESTROYS.contains(it));
        let may_be_damaged = !has_victim || index == self.victim;
        // A peer is missed after 1.5 seconds.
        let duration_ms = if chance(60) { roll(1300..=5000) } else { spread(1500) };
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
                camp.truncate(roll(1..=all.len() as u64 / 2) as usize);
                cut(&all, until, |from, to| camp.contains(&from) != camp.contains(&to));
            }
            Fault::OneWay => cut(&[&hosts[..], &[CLIENTS]].concat(), until, |from, to| {
                (from == host || to == host) && chance(40)
            }),
            Fault::Kill => node.kill(duration_ms),
            Fault::Restart => node.stop(),
            Fault::Pause => node.troubles.paused = until,
            Fault::ClockJump => node.clock.set_skew(spread(3_000_000) as i64 * pick(&[-1, 1])),
            Fault::WrongClock => node.clock.set_skew(pick(&[-10, -1, 0, 1, 1, 10]) * YEAR_MS),
            Fault::PowerCut => node.cut_power(duration_ms),
            Fault::PowerCutMidWrite => node.disk.fail_after(roll(1..=30)),
            Fault::Blackout => {
                world.nodes.iter_mut().for_each(|node| node.cut_power(spread(duration_ms)))
            }
            Fault::StalledDisk => node.troubles.stalled_disk = until,
            Fault::StalledFiles | Fault::StalledFilesThenPowerCut => {
                let stall =
                    pick(&[Stall::Journal, Stall::StateFiles, Stall::Segments, Stall::Segments]);
                let (is_general, until) = (chance(50), until + duration_ms);
                let struck = world.nodes.iter_mut().filter(|node| is_general || node.host == host);
                for node in struck.filter(|node| node.troubles.stalled_files.is_none()) {
                    note!("{stall:?} of node {} stall until {until}", node.host);
                    node.troubles.stalled_files = Some((until + 1, stall));
                    if fault == Fault::StalledFilesThenPowerCut {
                        node.troubles.power = Some(until);
                    }
                }
            }
            Fault::ElectionDuringStall => elect_during_stall(world, index),
            // A sync that fails again when it is repeated is damage, which only one node may have.
            Fault::FailedSync if !may_be_damaged && node.troubles.power.is_some() => {}
            Fault::FailedSync => {
                node.disk.fail_syncs(if may_be_damaged { roll(1..=3) } else { 1 });
                (node.has_bad_disk, node.troubles.power) = (true, Some(until));
            }
            Fault::FullDisk => {
                node.disk.leave_room(Some(spread(2000)));
                (node.has_bad_disk, node.troubles.full_disk) = (true, Some(until));
            }
            // The guarantees except damage to what a power cut has left without a witness.
            Fault::FlippedBit | Fault::BadSector | Fault::CutFile | Fault::LostFile
                if !node.is_ready() || node.troubles.power.is_some() => {}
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
                use Fate::{Hangs, LandsLate, Refused, ReplyLost, Served, Slow};
                let fates: &[&[Fate]] = match fault {
                    Fault::StoreOutage => &[&[Refused], &[Hangs], &[ReplyLost]],
                    _ => &[
                        &[Served, Slow],
                        &[Served, Served, LandsLate],
                        &[Served, Served, Served, Slow, Refused, ReplyLost, LandsLate],
                    ],
                };
                let (fates, is_general) = (pick(fates), chance(60));
                let struck = hosts.iter().filter(|other| is_general || **other == host);
                world.store.troubles.lock().extend(struck.map(|host| (*host, (until, fates))));
            }
            // Only the running cluster can publish a catalog or a root again.
            Fault::LostObject if world.plan.restore == Restore::UnderFire => {
                world.store.lose_objects(|key| key.starts_with("owners/"))
            }
            Fault::LostObject => world.store.lose_objects(|key| !key.contains("/data/")),
            _ => self.operate(world, fault, hosts, host),
        }
    }

    fn operate(&mut self, world: &mut World, fault: Fault, hosts: Vec<Host>, host: Host) {
        let logs = self.cluster.history.lock().logs.len() as u64;
        let mut client = self.cluster.client(roll(0..=logs - 1) as usize);
        let errand = match fault {
            Fault::Join if hosts.len() < 5 => {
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
        self.errands.push(errand);
    }
}

/// Votes are saved while earlier appends still wait for their syncs, which then never happen.
fn elect_during_stall(world: &mut World, paused: usize) {
    let (before_pause_ms, pause_ms) = (roll(100..=600), roll(1600..=2500));
    let until = now() + before_pause_ms + pause_ms + roll(100..=600);
    for node in &mut world.nodes {
        node.troubles.stalled_files = Some((until + 1, Stall::Segments));
        node.troubles.power = Some(until);
    }
    world.run_for(before_pause_ms);
    world.nodes[paused].troubles.paused = now() + pause_ms;
    world.run_for(until - now());
}

/// Strikes one file of one log, after the kernel has written the witnesses back.
fn damage(disk: &MemoryDisk, fault: Fault, has_write_caching: bool) {
    let (mut files, held) = (disk.files(), Path::new("/data/held"));
    let mut witnesses = files.iter().filter(|(path, _)| path.starts_with(held));
    let synced = witnesses.try_for_each(|(path, _)| disk.open(path)?.sync());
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
    let byte = roll(0..=size_bytes - 1);
    note!("{} is struck at byte {byte} of {size_bytes}", path.display());
    match fault {
        Fault::FlippedBit => disk.flip_bit(&path, 8 * byte + roll(0..=7)),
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
