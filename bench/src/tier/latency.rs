//! The effect of a replay, or of a store outage, on a producer's latency.

use std::cell::Cell;
use std::time::Duration;

use bytesize::ByteSize;
use esker_tests::{Minio, StoreFault, eventually};

use super::far_store::{FarStore, history};
use crate::load::{self, Load};
use crate::machine;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::Topic;

const FLAGS: &str = "--rate 8000 --batch-size 16KiB";
/// So that uploads are under way in every run, and an outage has some to fail.
const UPLOAD_OFTEN: &str = "fragment.ms=1000";
/// For the replay to reach its speed.
const HEAD_START: Duration = Duration::from_millis(500);

pub async fn run(plan: &Plan, table: &mut Table) {
    let (duration, size) = (plan.seconds(10), plan.mib(768));
    table.note(format!(
        "`esker bench produce {FLAGS}` for {duration:?}, to one synced partition with \
         `{UPLOAD_OFTEN}`. The replay reads {size} from the store, over and over. In the outage \
         the store resets every connection. MinIO keeps its objects in memory, off the node's disk."
    ));
    table
        .note("MinIO, its proxy and the replaying consumer run at the lowest priority.".to_owned());
    let minio = Minio::start_in_memory().await;
    machine::yield_cores(minio.process.id());
    let store = FarStore::around(minio).await;
    // A cache that is smaller than the history, however far that is shrunk.
    let node = store.node().flag("--read-cache", &format!("{}MiB", plan.count(256)));
    let servers = Servers::from(node.start().await);
    let (old, written) = history(&servers, "old", 1, size).await;
    let live = Topic::create(&servers, "live", 1, &[UPLOAD_OFTEN]).await;
    store.recede(table);
    machine::yield_cores(std::process::id());

    let records = Cell::new(0);
    let produce_p99_ms = async || {
        let report = Load::produce_for(&live, duration, FLAGS).finish().await.flawless();
        records.set(records.get() + report.records);
        report.latency_ms.p99
    };
    let level = || machine::level(ByteSize::mib(64));
    for _ in plan.rounds() {
        level();
        let quiet = produce_p99_ms().await;

        level();
        store.proxy.clear();
        let done = Cell::new(false);
        let replaying = async {
            loop {
                let read = Load::start("consume", &old, "").yielding_cores().finish().await;
                assert!(read.records >= written.records, "the replay gave {}", read.records);
                if done.get() {
                    return read.mib_per_second;
                }
            }
        };
        let (replay_speed, replay) = tokio::join!(replaying, async {
            tokio::time::sleep(HEAD_START).await;
            let p99_ms = produce_p99_ms().await;
            done.set(true);
            p99_ms
        });
        store.fragment_reads();

        level();
        store.proxy.set(StoreFault::Down);
        let outage = produce_p99_ms().await;
        let has_failed = async || live.tier_status().await.last_error.is_some();
        eventually("the uploader has met the outage", has_failed).await;
        store.proxy.set(StoreFault::None);
        live.flush().await;

        for (during, p99_ms) in [("a replay", replay), ("an outage", outage)] {
            table
                .row(&format!("Produce p99 during {during}, ms"), Target::RatioAtMost(1.5))
                .esker(p99_ms)
                .against("Quiet", quiet);
        }
        table.row("That replay, MiB/s", Target::None).esker(replay_speed);
    }
    load::read_back(&live, records.get()).await;
}
