//! One stock consumer on one partition: from the store, from disk, and against plain GETs.

use std::cmp::Reverse;
use std::time::Instant;

use bytesize::KIB;
use esker_tests::{Minio, Process, tools};
use futures::TryStreamExt;
use futures::future::try_join_all;
use object_store::{ObjectStore, ObjectStoreExt};

use super::far_store::{FarStore, chill, history};
use crate::load;
use crate::machine::mib;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic, UNTIERED};

const PARALLEL_GETS: usize = 8;
/// Until the JVM has compiled the consumer, its compiler takes a core.
const WARMING_PASSES: usize = 4;

pub async fn run(plan: &Plan, table: &mut Table) {
    let size = plan.mib(1024);
    table.note(format!(
        "The Java consumer with its default settings reads {size}, after {WARMING_PASSES} untimed \
         passes from disk. The node restarts before each round. A plain GET takes one whole fragment. \
         MinIO keeps its objects in memory."
    ));
    let store = FarStore::around(Minio::start_in_memory().await).await;
    let mut servers = Servers::from(store.node().start().await);
    let (remote, written) = history(&servers, "remote", 1, size).await;
    let local = Topic::create(&servers, "local", 1, &[CACHED, UNTIERED]).await;
    load::produce(&local, size).await;
    store.recede(table);

    for _ in plan.rounds() {
        let plain = plain_gets(&store.objects()).await.expect("plain GETs succeed");
        chill(&mut servers, &remote).await;
        store.proxy.clear();
        let mut java = tools::java(&["-Xms1g", "-Xmx1g"], "Replay");
        java.arg(&remote.bootstrap).args([&local.name; WARMING_PASSES + 1]).arg(&remote.name);
        let output = Process::run(&mut java, "").await;
        let speeds: Vec<_> = output.lines().map(|line| speed(line, written.records)).collect();
        let [.., disk, replay] = speeds[..] else { panic!("the consumer printed {output:?}") };
        let fetched_bytes: u64 = store.fragment_reads().iter().map(|it| it.response_bytes).sum();

        table
            .row("Replay from the store, MiB/s", Target::RatioAtLeast(0.8))
            .esker(replay)
            .against("The lower of the next two", disk.min(plain));
        table.row("The same consumer from disk, MiB/s", Target::None).esker(disk);
        table.row("The store by itself, MiB/s", Target::None).against("8 plain GETs", plain);
        table
            .row("Bytes fetched per byte served", Target::Under(1.1))
            .esker(fetched_bytes as f64 / written.bytes as f64);
    }
}

/// In MiB of values a second, from a line of records and seconds.
fn speed(line: &str, records_min: u64) -> f64 {
    let parsed = line.split_once(' ').and_then(|(records, seconds)| {
        Some((records.parse::<u64>().ok()?, seconds.parse::<f64>().ok()?))
    });
    let (records, seconds) = parsed.unwrap_or_else(|| panic!("the consumer printed {line:?}"));
    assert!(records >= records_min, "the consumer got {records} of {records_min} records");
    mib(records * KIB) / seconds
}

/// In MiB a second. They take the largest objects, so that no connection ends early and idles.
async fn plain_gets(objects: &dyn ObjectStore) -> object_store::Result<f64> {
    let mut listed: Vec<_> = objects.list(None).try_collect().await?;
    listed.sort_by_key(|object| Reverse(object.size));
    listed.retain(|object| object.location.extension() == Some("fragment"));
    let began = Instant::now();
    let gets = listed.iter().cycle().take(PARALLEL_GETS).map(|object| async {
        let body = objects.get(&object.location).await?.into_stream();
        body.try_fold(0, async |sum, chunk| Ok(sum + chunk.len() as u64)).await
    });
    let size_bytes = try_join_all(gets).await?.iter().sum();
    assert!(size_bytes > 0, "the store has no fragment");
    Ok(mib(size_bytes) / began.elapsed().as_secs_f64())
}
