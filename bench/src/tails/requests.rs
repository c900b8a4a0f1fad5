//! How many requests to the store the tail objects add, on a node with few partitions and with many.

use std::cell::Cell;
use std::time::{Duration, Instant};

use esker_tests::{Esker, Minio};
use tokio::time::sleep;

use super::NO_FRAGMENTS;
use super::store_counters::{self, PUTS, REQUESTS};
use crate::acked_records::AckedRecords;
use crate::plan::Plan;
use crate::servers::Servers;
use crate::table::{Table, Target};
use crate::topic::{CACHED, Topic};

const TOPIC_PARTITIONS_MAX: i32 = 1000;
/// Shorter than the time between two tail objects, so that each has records of every partition.
const WRITE_INTERVAL: Duration = Duration::from_secs(2);
/// For the node to act on a change of the setting, and to publish the catalog that has the change.
const SETTLING: Duration = Duration::from_secs(3);
/// A node that makes more requests than this during `SETTLING` is still setting partitions up.
const SETTLED_REQUESTS_MAX: f64 = 30.0;
/// Each partition sweeps its folder in the bucket once, within this time of its creation.
const FIRST_SWEEP_SECONDS: u32 = 60;
/// A node that never settles is measured as it is.
const QUIET_WAIT_MAX: Duration = Duration::from_secs(180);

/// A node with a bucket of its own.
struct Subject {
    partitions: i32,
    topics: Vec<(Topic, AckedRecords)>,
    http_address: String,
    servers: Servers,
    _minio: Minio,
}

/// Both are for one second.
struct Rates {
    requests: f64,
    puts: f64,
}

pub async fn run(plan: &Plan, table: &mut Table) {
    // A multiple of the tails' 3 s and of the catalog's 10 s, so that their phases don't matter.
    let window = plan.seconds(30);
    table.note(format!(
        "Every partition gets a record every {WRITE_INTERVAL:?}, cached. `{REQUESTS}` is read over \
         {window:?} with tails on, and over {window:?} with tails off, whatever `--rounds` says. \
         The two nodes run at once. With `{NO_FRAGMENTS}` no fragment is cut, so no tail object is \
         deleted meanwhile."
    ));
    let mut few = Subject::start(10).await;
    let mut many = Subject::start(plan.count(10_000)).await;
    sleep(plan.seconds(FIRST_SWEEP_SECONDS)).await;
    tokio::join!(few.await_quiet(), many.await_quiet());
    let (few_on, many_on) = tokio::join!(few.rates(true, window), many.rates(true, window));
    let (few_off, many_off) = tokio::join!(few.rates(false, window), many.rates(false, window));

    for (subject, on, off) in [(&few, few_on, few_off), (&many, many_on, many_off)] {
        let case = format!("{} partitions", subject.partitions);
        table
            .row(&format!("{case}: extra requests a second"), Target::Under(1.0))
            .esker(on.requests - off.requests);
        table
            .row(&format!("{case}: all requests a second"), Target::None)
            .esker(on.requests)
            .against("Tails off", off.requests);
        table
            .row(&format!("{case}: PUTs a second"), Target::None)
            .esker(on.puts)
            .against("Tails off", off.puts);
        assert!(plan.is_shrunk() || on.puts > off.puts, "{case}: tails added no upload");
        for (topic, acked) in &subject.topics {
            acked.check(topic, &topic.partitions[..1]).await;
        }
    }
}

impl Subject {
    async fn start(partitions: i32) -> Subject {
        let minio = Minio::start_in_memory().await;
        let node = Esker::new().on(&minio).start().await;
        let (http_address, servers) = (node.http_address(), Servers::from(node));
        let mut topics = Vec::new();
        for first in (0..partitions).step_by(TOPIC_PARTITIONS_MAX as usize) {
            let name = format!("from-{first}");
            let count = TOPIC_PARTITIONS_MAX.min(partitions - first);
            let topic = Topic::create(&servers, &name, count, &[CACHED, NO_FRAGMENTS]).await;
            let acked = AckedRecords::open(&topic).await;
            topics.push((topic, acked));
        }
        Subject { partitions, topics, http_address, servers, _minio: minio }
    }

    /// Waits out the new partitions' first roots and first sweeps, which don't recur.
    async fn await_quiet(&self) {
        let began = Instant::now();
        while began.elapsed() < QUIET_WAIT_MAX {
            let before = store_counters::read(&self.http_address, REQUESTS).await;
            sleep(SETTLING).await;
            let after = store_counters::read(&self.http_address, REQUESTS).await;
            if after - before <= SETTLED_REQUESTS_MAX {
                return;
            }
        }
    }

    /// Counts requests for `window`, while every partition gets records.
    async fn rates(&mut self, uploads_tails: bool, window: Duration) -> Rates {
        self.servers.set_tail_uploads(uploads_tails).await;
        let (address, topics, done) = (&self.http_address, &mut self.topics, Cell::new(false));
        let writing = async {
            while !done.get() {
                let began = Instant::now();
                for (topic, acked) in topics.iter_mut() {
                    acked.write(topic, &topic.partitions).await;
                }
                sleep(WRITE_INTERVAL.saturating_sub(began.elapsed())).await;
            }
        };
        let counting = async {
            sleep(SETTLING).await;
            let requests_before = store_counters::read(address, REQUESTS).await;
            let puts_before = store_counters::read(address, PUTS).await;
            let began = Instant::now();
            sleep(window).await;
            let requests = store_counters::read(address, REQUESTS).await - requests_before;
            let puts = store_counters::read(address, PUTS).await - puts_before;
            let seconds = began.elapsed().as_secs_f64();
            done.set(true);
            Rates { requests: requests / seconds, puts: puts / seconds }
        };
        tokio::join!(writing, counting).1
    }
}
