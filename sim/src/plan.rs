//! The settings and the mix of faults that a seed draws.
//!
//! A seed has only some kinds of fault. With all at once, a cluster is down for most of a run, and
//! never gets far enough to go wrong in the ways that need a quiet stretch.

use clap::ValueEnum;
use esker_metadata::catalog::REPLICAS_MAX;

use crate::checker::{jobs, table, transactions, undo};
use crate::faults::Fault;
use crate::rng::{chance, in_range, pick};
use crate::topic::{DAY_MS, Topic};

/// The most nodes that a seed draws, and that a run can be told to start with.
pub const DRAWN_NODES_MAX: u8 = 5;
pub const NODES_MAX: u8 = 64;

#[derive(Clone, Debug)]
pub struct Plan {
    pub nodes: u8,
    pub racks: Option<u8>,
    pub has_store: bool,
    pub store_tells_time: bool,
    pub read_cache_bytes: u64,
    pub disk_limit_bytes: Option<u64>,
    /// The one node that has the disk limit. Without it, all have.
    pub limited_node: Option<u8>,
    /// See `esker_host::rig::scaled`.
    pub shrinks_limits: bool,
    pub topics: Vec<Topic>,
    pub groups: usize,
    pub has_transactions: bool,
    pub has_table: bool,
    /// Whether tiering is turned off and on for the table, so that it is compacted in both places.
    pub toggles_tiering: bool,
    pub has_queue: bool,
    /// Whether the queue is purged once. Its checker can't account for the jobs that this drops.
    pub purges_queue: bool,
    /// What the members of one consumer group speak, if there are any.
    pub members: Option<Protocols>,
    /// Whether two transactions write the same offset of one group.
    pub has_rivals: bool,
    /// Whether an operator deletes, truncates and compacts a topic by mistake, and takes that back.
    pub has_mistakes: bool,

    pub latency_ms_max: u64,
    pub sync_ms_max: u64,
    pub store_ms_max: u64,
    /// How late a node's timer may fire.
    pub tick_ms: u64,

    /// The clients' mean time between requests, and how long they wait for an answer.
    pub pace_ms: u64,
    pub timeout_ms: u64,
    pub large_percent: u64,
    /// The least size of a large batch's records. Above 128 KiB, a sync bypasses the journal.
    pub large_bytes_min: u64,
    /// The share of batches whose records have no timestamp.
    pub unstamped_percent: u64,
    /// Whether topics may set `write.caching`.
    pub has_write_caching: bool,

    pub faults: Vec<Fault>,
    pub fault_interval_ms: u64,
    pub faults_while_forming: bool,
    pub duration_ms: u64,
    /// How long anything may take once the faults have stopped.
    pub wait_limit_ms: u64,
    pub rollback: Rollback,
    /// Whether somebody tries a restore while the cluster runs, without `--take-over`.
    pub has_mistaken_restore: bool,
    pub restore: Restore,
    /// Whether a partition loses the majority of its replicas in the end, and is restarted.
    pub loses_majority: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocols {
    Classic,
    Consumer,
    /// Each member chooses again whenever it restarts, so the group changes protocol as it runs.
    Both,
}

/// Whose disks go back to an older copy, once the faults have stopped and all is published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rollback {
    Never,
    OneNode,
    EveryNode,
    /// The bucket also loses its roots and documents, so only its fragments show the rollback.
    EveryNodeWithoutRoots,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restore {
    Never,
    AfterFlush,
    /// All nodes are lost, after as long without a write as the bucket may trail.
    AfterPause,
    UnderFire,
    /// All nodes stop in the midst of faults, and the restore is given enough of their disks.
    FromDisks,
}

impl Plan {
    /// If `faults` is given, it replaces every fault that the seed would have drawn. `nodes`,
    /// which is at least 3, does the same for the number of nodes.
    pub fn draw(faults: Option<&[Fault]>, nodes: Option<u8>) -> Plan {
        use Restore::{AfterFlush, AfterPause, Never, UnderFire};
        let share = pick(&[15, 30, 60]);
        let drawn = Fault::value_variants().iter().copied().filter(|_| chance(share));
        let draws_faults = faults.is_none();
        let mut faults = faults
            .map_or_else(|| drawn.chain([pick(Fault::value_variants())]).collect(), Vec::from);
        let is_lone = draws_faults && nodes.is_none() && chance(10);
        if is_lone {
            faults
                .retain(|it| !Fault::DESTROYS.contains(it) && !Fault::MOVES_REPLICAS.contains(it));
        }
        // The guarantees don't cover a power cut with write caching.
        let has_write_caching =
            !faults.iter().any(|it| Fault::CUTS_POWER.contains(it)) && chance(40);
        let (has_store, large_percent) = (chance(85), pick(&[0, 0, 2, 10]));
        let mut plan = Plan {
            nodes: match nodes {
                Some(nodes) => nodes,
                None if is_lone => 1,
                None => pick(&[3, 3, 3, 3, 3, 3, 4, 4, 4, DRAWN_NODES_MAX]),
            },
            racks: chance(20).then(|| pick(&[2, 3])),
            has_store,
            store_tells_time: has_store && chance(70),
            read_cache_bytes: pick(&[1 << 20, 256 << 20]),
            disk_limit_bytes: None,
            limited_node: None,
            shrinks_limits: chance(70),
            topics: Vec::new(),
            groups: pick(&[1, 1, 2]),
            has_transactions: chance(40),
            has_table: chance(30),
            toggles_tiering: false,
            has_queue: chance(40),
            purges_queue: chance(25),
            members: (draws_faults && chance(35))
                .then(|| pick(&[Protocols::Classic, Protocols::Consumer, Protocols::Both])),
            has_rivals: draws_faults && chance(15),
            has_mistakes: draws_faults && chance(25),
            latency_ms_max: pick(&[1, 5, 40]),
            sync_ms_max: pick(&[1, 10, 100]),
            store_ms_max: pick(&[5, 50, 200]),
            tick_ms: pick(&[5, 20, 40, 40]),
            pace_ms: pick(&[50, 100, 200, 200]),
            timeout_ms: pick(&[2000, 3000, 8000]),
            large_percent,
            large_bytes_min: if large_percent <= 2 { 140_000 } else { 0 },
            unstamped_percent: if draws_faults { pick(&[0, 0, 0, 10, 100]) } else { 0 },
            has_write_caching,
            faults,
            fault_interval_ms: pick(&[400, 1000, 2500]),
            faults_while_forming: chance(15),
            duration_ms: in_range(4000..=16_000),
            wait_limit_ms: 120_000,
            rollback: Rollback::Never,
            has_mistaken_restore: has_store && draws_faults && chance(10),
            restore: match has_store {
                true => pick(&[
                    Never, Never, Never, AfterFlush, AfterFlush, AfterPause, UnderFire, UnderFire,
                ]),
                false => Never,
            },
            loses_majority: false,
        };
        if draws_faults && chance(if is_lone { 50 } else { 15 }) {
            plan.rollback = match plan.restore {
                Restore::AfterFlush => Rollback::EveryNode,
                Restore::Never if !is_lone => Rollback::OneNode,
                _ => Rollback::Never,
            };
        }
        let harms_disks = |it: &Fault| Fault::DESTROYS.contains(it) || *it == Fault::FailedSync;
        if draws_faults && (plan.restore, plan.rollback) == (Never, Rollback::Never) {
            if !plan.faults.iter().any(harms_disks) && chance(40) {
                plan.restore = Restore::FromDisks;
            } else {
                plan.loses_majority = !is_lone && chance(25);
            }
        }
        plan.topics =
            (0..pick(&[1, 1, 1, 2])).map(|index| plan.topic(format!("t{index}"))).collect();
        plan.topics[0].inherits_settings = draws_faults && chance(30);
        if plan.rollback == Rollback::EveryNode && plan.keeps_every_record() && chance(50) {
            (plan.rollback, plan.restore) = (Rollback::EveryNodeWithoutRoots, Restore::Never);
        }
        if plan.topics.iter().all(|topic| topic.is_tiered) && chance(15) {
            plan.disk_limit_bytes = Some(pick(&[8 << 10, 64 << 10]));
        }
        let ends_unflushed = matches!(plan.restore, AfterPause | UnderFire | Restore::FromDisks);
        if draws_faults && ends_unflushed && plan.disk_limit_bytes.is_none() && chance(60) {
            plan.topics[0].fragment_ms = 300_000;
        }
        plan.toggles_tiering = draws_faults && has_store && plan.has_table && chance(40);
        // A table that is not tiered could outgrow the one small disk for good.
        if plan.disk_limit_bytes.is_some() && !is_lone && !plan.toggles_tiering && chance(60) {
            plan.limited_node = Some(in_range(1..=plan.nodes.into()) as u8);
        }
        plan
    }

    /// Nodes join under faults until the cluster has this many.
    pub fn nodes_after_joins(&self) -> usize {
        usize::from(if self.nodes > DRAWN_NODES_MAX { self.nodes + 2 } else { DRAWN_NODES_MAX })
    }

    /// Only then do a partition's fragments show every offset that it has used.
    fn keeps_every_record(&self) -> bool {
        let expires = |it: &Topic| it.retention_ms.is_some() || it.retention_bytes.is_some();
        !self.faults.contains(&Fault::Truncate) && !self.topics.iter().any(expires)
    }

    /// What the topics of transactions, tables and queues are based on.
    fn model_topic(&self) -> Topic {
        Topic { inherits_settings: false, ..self.topics[0].clone() }
    }

    /// The topic that transactions write to, which keeps every record.
    pub fn transaction_topic(&self) -> Option<Topic> {
        let (name, partitions) =
            (transactions::TOPIC.to_owned(), transactions::PARTITIONS.len() as i32);
        let like = self.has_transactions.then(|| self.model_topic())?;
        Some(Topic { name, partitions, retention_ms: None, retention_bytes: None, ..like })
    }

    pub fn table(&self) -> Option<Topic> {
        let like = self.has_table.then(|| self.model_topic())?;
        Some(Topic { name: table::TOPIC.to_owned(), partitions: 1, is_compacted: true, ..like })
    }

    /// The topic of the mistakes. Undo gives up what a full disk has not uploaded.
    pub fn undo_topic(&self) -> Option<Topic> {
        let has_room = self.disk_limit_bytes.is_none() && !self.faults.contains(&Fault::FullDisk);
        let like = (self.has_mistakes && self.has_store && has_room).then(|| self.model_topic())?;
        Some(Topic {
            name: undo::TOPIC.to_owned(),
            partitions: 1,
            is_tiered: true,
            retention_ms: None,
            retention_bytes: None,
            undo_ms: DAY_MS,
            fragment_ms: like.fragment_ms.min(3000),
            ..like
        })
    }

    /// A queue's topic, and that of its dead letters.
    pub fn jobs(&self) -> impl Iterator<Item = Topic> {
        let topics = [(jobs::TOPIC, jobs::PARTITIONS), (jobs::DEAD_TOPIC, 1)]
            .into_iter()
            .filter(|_| self.has_queue);
        topics.map(|(name, partitions)| Topic {
            name: name.to_owned(),
            partitions,
            has_append_time: false,
            retention_ms: None,
            retention_bytes: None,
            ..self.model_topic()
        })
    }

    pub fn topic(&self, name: String) -> Topic {
        let has = |faults: &[Fault]| faults.iter().any(|fault| self.faults.contains(fault));
        let is_tiered = self.has_store && chance(90);
        // Without three replicas, the guarantees except a lost disk. So they do a disk's rollback,
        // unless the bucket has the records and the older disk has a replica.
        let needs_peers = has(&Fault::DESTROYS)
            || (self.rollback == Rollback::OneNode && (!is_tiered || has(&Fault::MOVES_REPLICAS)));
        let factors: &[i16] = match self.nodes {
            1 => &[-1, 1],
            _ if needs_peers => &[-1, 3],
            _ => &[-1, -1, 3, 3, 3, 2, 1],
        };
        let retention = in_range(0..=5);
        Topic {
            name,
            partitions: pick(&[1, 1, 1, 2]),
            replicas: if !has(&[Fault::Drain]) && chance(10) {
                i16::from(self.nodes).min(REPLICAS_MAX as i16)
            } else {
                pick(factors)
            },
            min_in_sync: pick(&[1, 1, 2, 2, 3]),
            is_tiered,
            has_append_time: chance(10),
            write_caching: self.has_write_caching && chance(80),
            is_compacted: false,
            segment_ms: pick(&[1, 1500, 4000, 1 << 30]),
            fragment_ms: pick(&[100, 400, 1000, 3000]),
            local_retention_ms: pick(&[1, 1, 3000, 1 << 30]),
            retention_ms: (retention == 0).then(|| in_range(2000..=10_000)),
            retention_bytes: (retention == 1).then(|| in_range(500..=10_000)),
            undo_ms: pick(&[0, 1500, DAY_MS, DAY_MS]),
            inherits_settings: false,
        }
    }
}
