//! Reads all that the logs hold, so that damage is found while other copies are still good. It only
//! has to fail on an entry: the segment remembers where, and [`super::in_place`] does the rest.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use esker_replication::Replica;
use esker_types::RaftGroup;
use tokio::time::sleep;

use crate::repair::in_place;
use crate::replicas::Replicas;

/// The scrub reads this much and then pauses: 4 MiB a second, or a terabyte in three days.
const STEP_BYTES: u64 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(250);
/// Looking at a file counts as reading this much, which paces a node with many empty logs.
const FILE_BYTES: u64 = 64 << 10;
const REST: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Pace {
    spent_bytes: u64,
}

impl Pace {
    async fn spend(&mut self, size_bytes: u64) {
        self.spent_bytes += size_bytes;
        while let Some(rest) = self.spent_bytes.checked_sub(STEP_BYTES) {
            self.spent_bytes = rest;
            sleep(PAUSE).await;
        }
    }
}

pub async fn run(replicas: Arc<Replicas>) {
    let mut pace = Pace::default();
    loop {
        sleep(REST).await;
        let mut groups = replicas.groups();
        groups.push(RaftGroup::Catalog);
        // A node that often restarts must not always check the same logs.
        let first = replicas.cluster.host.random.u64() as usize % groups.len();
        groups.rotate_left(first);
        for group in groups {
            let Some(replica) = replicas.replica(group) else { continue };
            match scrub(&replica, &mut pace).await {
                Ok(()) => replicas.cluster.damage.suspect_if_read_failed(group, &replica),
                Err(error) => in_place::handle_error(&replicas, group, &replica, error).await,
            }
        }
    }
}

async fn scrub(replica: &Replica, pace: &mut Pace) -> io::Result<()> {
    let state_bytes = replica.log().checkpoint().file_bytes_max();
    pace.spend(FILE_BYTES + state_bytes).await;
    replica.log().verify_and_repair_state()?;
    let mut block = 0;
    while let Some(size_bytes) = replica.verify_and_repair_snapshot(block).await? {
        pace.spend(size_bytes).await;
        block += 1;
    }
    let segments: Vec<_> = replica.log().summaries().collect();
    for segment in segments {
        pace.spend(FILE_BYTES).await;
        let mut index = segment.start.index;
        replica.log().verify_and_repair_segment(index)?;
        while index < segment.end.index && !replica.has_stopped() {
            let Some(mut span) = replica.log().span(index) else { break };
            let size_bytes = span.size_bytes();
            span.check().ok();
            index = span.end().index.max(index + 1);
            drop(span);
            pace.spend(size_bytes).await;
        }
    }
    Ok(())
}
