//! Bugs to plant, one at a time, to show that the checker catches them. Each name is found in
//! the server's code, at a call of `esker_host::rig::planted`.

use crate::faults::Fault::{self, *};
use crate::plan::{Plan, Protocols, Restore, Rollback};

pub struct Bug {
    pub name: &'static str,
    /// A hunt injects only these faults, and adjusts the plan, so that it takes few seeds.
    pub faults: &'static [Fault],
    pub adjust: fn(&mut Plan),
}

pub static BUGS: &[Bug] = &[
    Bug { name: "ack-before-sync", faults: &[Blackout], adjust: |_| {} },
    Bug { name: "vote-not-saved", faults: &[Kill], adjust: |_| {} },
    Bug { name: "journal-not-replayed", faults: &[Blackout], adjust: |_| {} },
    Bug { name: "name-not-synced", faults: &[Blackout], adjust: |_| {} },
    Bug { name: "retry-stored-twice", faults: &[Reset], adjust: busy },
    Bug { name: "direct-append-skips-sync", faults: &[Blackout], adjust: unreplicated },
    Bug { name: "resume-after-reboot", faults: &[StalledFilesThenPowerCut], adjust: resuming },
    Bug { name: "resume-keeps-old-state", faults: &[Kill], adjust: resuming },
    Bug { name: "read-uncommitted", faults: &[PacketLoss], adjust: busy },
    Bug { name: "answer-before-commit", faults: &[Blackout, Isolation], adjust: busy },
    Bug { name: "evict-before-commit", faults: &[StoreOutage], adjust: tiered },
    Bug { name: "commit-without-upload", faults: &[StoreErrors], adjust: tiered },
    Bug { name: "delete-before-publish", faults: &[Truncate], adjust: tiered },
    Bug { name: "sweep-unsettled", faults: &[Sweep, StoreErrors], adjust: tiered },
    Bug { name: "no-term-fence", faults: &[Isolation], adjust: tiered },
    Bug { name: "orphans-stay", faults: &[Kill, StoreErrors], adjust: tiered },
    Bug { name: "seek-only-on-disk", faults: &[Flush], adjust: tiered },
    Bug { name: "restore-reuses-epochs", faults: &[Restart], adjust: restored },
    Bug { name: "marker-sent-once", faults: &[Kill, Reset], adjust: transactional },
    Bug { name: "aborts-not-uploaded", faults: &[Flush], adjust: transactional },
    Bug { name: "tombstones-go-early", faults: &[Flush], adjust: compacted },
    Bug { name: "compacted-blocks-evicted", faults: &[Restart], adjust: compacted_in_log },
    Bug { name: "dead-letter-not-awaited", faults: &[Kill, Isolation], adjust: queued },
    Bug { name: "acknowledgement-not-awaited", faults: &[Kill, Isolation], adjust: queued },
    Bug { name: "queue-retry-acts-twice", faults: &[Kill, Reset], adjust: queued },
    Bug {
        name: "staged-offsets-by-clock",
        faults: &[ClockJump, ClockJump, ClockJump, Restart],
        adjust: with_rivals,
    },
    Bug { name: "commit-keeps-its-record", faults: &[Restart], adjust: busy },
    Bug { name: "old-generation-commits", faults: &[Kill, Reset], adjust: classic_group },
    Bug { name: "assigned-before-revoked", faults: &[Kill, Reset], adjust: consumer_group },
    Bug { name: "sessions-not-resumed", faults: &[Kill, Restart], adjust: consumer_group },
    Bug { name: "follower-never-asks", faults: &[Kill, Restart], adjust: quiet },
    Bug {
        name: "leaving-voter-never-campaigns",
        faults: &[Reassign, Reassign, Kill],
        adjust: unreplicated,
    },
    Bug { name: "vote-overtakes-appends", faults: &[ElectionDuringStall], adjust: large_batches },
    Bug { name: "read-error-not-repaired", faults: &[BadSector], adjust: busy },
    Bug { name: "cold-fetch-answers-empty", faults: &[Flush], adjust: tiered },
    Bug { name: "expiry-by-one-clock", faults: &[WrongClock], adjust: kept_for_a_day },
    Bug { name: "unstamped-expires-early", faults: &[Flush], adjust: unstamped },
    Bug { name: "disk-outranks-bucket", faults: &[Flush], adjust: rolled_back },
    Bug { name: "lost-root-hides-rollback", faults: &[Flush], adjust: rolled_back_without_roots },
    Bug { name: "root-not-republished", faults: &[LostObject], adjust: tiered },
    Bug { name: "delta-taken-for-copy", faults: &[Kill, Restart], adjust: tiered },
    Bug { name: "owner-not-rewritten", faults: &[LostObject], adjust: tiered },
    Bug { name: "restore-ignores-running-cluster", faults: &[Flush], adjust: restored_by_mistake },
    Bug { name: "sweep-ignores-undo", faults: &[Sweep, Kill], adjust: with_mistakes },
    Bug { name: "undo-drops-offsets", faults: &[Flush], adjust: with_mistakes },
    Bug { name: "failed-tail-counts", faults: &[StoreErrors], adjust: restored_after_pause },
    Bug { name: "tail-deleted-before-root", faults: &[Flush], adjust: restored_after_pause },
    Bug {
        name: "recovered-fragment-forgets-aborts",
        faults: &[Sweep],
        adjust: restored_amid_transactions,
    },
    Bug {
        name: "restore-keeps-torn-commits",
        faults: &[Sweep],
        adjust: restored_amid_transactions,
    },
    Bug { name: "lost-commit-keeps-offsets", faults: &[Sweep], adjust: restored_amid_transactions },
    Bug {
        name: "commit-forgotten-early",
        faults: &[StoreOutage],
        adjust: restored_amid_transactions,
    },
    Bug { name: "markers-not-held", faults: &[Sweep], adjust: restored_amid_fragments },
    Bug { name: "restart-ignores-survivor", faults: &[Flush], adjust: without_majority },
];

fn queued(plan: &mut Plan) {
    busy(plan);
    (plan.has_queue, plan.restore) = (true, Restore::Never);
}

fn with_rivals(plan: &mut Plan) {
    (plan.has_rivals, plan.pace_ms, plan.fault_interval_ms) = (true, 50, 100);
    for topic in &mut plan.topics {
        topic.retention_ms = None;
    }
}

fn classic_group(plan: &mut Plan) {
    (plan.members, plan.restore, plan.wait_limit_ms) =
        (Some(Protocols::Classic), Restore::Never, 60_000);
    (plan.topics[0].partitions, plan.pace_ms) = (4, 100);
}

fn consumer_group(plan: &mut Plan) {
    classic_group(plan);
    plan.members = Some(Protocols::Consumer);
}

fn quiet(plan: &mut Plan) {
    (plan.has_table, plan.has_queue, plan.has_transactions) = (true, true, true);
    (plan.sync_ms_max, plan.latency_ms_max, plan.fault_interval_ms) = (100, 1, 1000);
    (plan.restore, plan.wait_limit_ms, plan.pace_ms) = (Restore::Never, 30_000, 200);
}

fn unreplicated(plan: &mut Plan) {
    busy(plan);
    (plan.restore, plan.wait_limit_ms, plan.fault_interval_ms) = (Restore::Never, 30_000, 200);
    (plan.topics[0].replicas, plan.topics[0].min_in_sync) = (1, 1);
}

/// Sole replicas have time between the faults to write cached checkpoints.
fn resuming(plan: &mut Plan) {
    unreplicated(plan);
    (plan.shrinks_limits, plan.disk_limit_bytes) = (true, None);
    (plan.topics[0].partitions, plan.fault_interval_ms) = (4, 2500);
}

fn compacted(plan: &mut Plan) {
    tiered(plan);
    (plan.has_table, plan.pace_ms, plan.store_ms_max) = (true, 50, 5);
}

fn compacted_in_log(plan: &mut Plan) {
    compacted(plan);
    (plan.topics[0].is_tiered, plan.disk_limit_bytes) = (false, None);
}

fn transactional(plan: &mut Plan) {
    tiered(plan);
    (plan.has_transactions, plan.pace_ms) = (true, 50);
}

fn busy(plan: &mut Plan) {
    (plan.nodes, plan.pace_ms, plan.fault_interval_ms) = (3, 50, 400);
    (plan.latency_ms_max, plan.sync_ms_max) = (40, 100);
    plan.topics.truncate(1);
    plan.topics[0].replicas = 3;
}

fn tiered(plan: &mut Plan) {
    (plan.has_store, plan.shrinks_limits, plan.store_ms_max) = (true, true, 200);
    (plan.restore, plan.fault_interval_ms, plan.wait_limit_ms) = (Restore::Never, 400, 30_000);
    for topic in &mut plan.topics {
        (topic.is_tiered, topic.fragment_ms, topic.local_retention_ms) = (true, 100, 1);
    }
}

fn restored(plan: &mut Plan) {
    (plan.has_store, plan.restore, plan.fault_interval_ms) = (true, Restore::UnderFire, 400);
}

fn restored_by_mistake(plan: &mut Plan) {
    tiered(plan);
    plan.has_mistaken_restore = true;
}

/// Such batches are synced in their segments, apart from the journal that holds the votes.
fn large_batches(plan: &mut Plan) {
    busy(plan);
    (plan.large_percent, plan.large_bytes_min) = (50, 140_000);
    (plan.latency_ms_max, plan.sync_ms_max, plan.timeout_ms) = (5, 5, 8000);
    (plan.fault_interval_ms, plan.disk_limit_bytes) = (2500, None);
}

fn kept_for_a_day(plan: &mut Plan) {
    tiered(plan);
    for topic in &mut plan.topics {
        (topic.retention_ms, topic.retention_bytes) = (Some(24 * 3600 * 1000), None);
    }
}

fn unstamped(plan: &mut Plan) {
    kept_for_a_day(plan);
    plan.unstamped_percent = 100;
}

fn rolled_back(plan: &mut Plan) {
    tiered(plan);
    (plan.rollback, plan.restore) = (Rollback::EveryNode, Restore::AfterFlush);
}

fn rolled_back_without_roots(plan: &mut Plan) {
    tiered(plan);
    plan.rollback = Rollback::EveryNodeWithoutRoots;
    for topic in &mut plan.topics {
        (topic.retention_ms, topic.retention_bytes) = (None, None);
    }
}

fn with_mistakes(plan: &mut Plan) {
    tiered(plan);
    (plan.has_mistakes, plan.disk_limit_bytes) = (true, None);
}

fn restored_after_pause(plan: &mut Plan) {
    tiered(plan);
    (plan.restore, plan.disk_limit_bytes) = (Restore::AfterPause, None);
    plan.topics[0].fragment_ms = 300_000;
}

fn restored_amid_transactions(plan: &mut Plan) {
    restored_after_pause(plan);
    (plan.restore, plan.has_transactions, plan.pace_ms) = (Restore::UnderFire, true, 50);
    (plan.store_ms_max, plan.latency_ms_max, plan.sync_ms_max) = (5, 1, 1);
}

fn restored_amid_fragments(plan: &mut Plan) {
    restored_amid_transactions(plan);
    plan.topics[0].fragment_ms = 100;
}

fn without_majority(plan: &mut Plan) {
    (plan.restore, plan.loses_majority, plan.disk_limit_bytes) = (Restore::Never, true, None);
    plan.topics[0].is_tiered = false;
}
