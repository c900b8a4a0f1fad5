//! A cold seek by time in a partition of a petabyte, on the reader that the server uses.

use std::time::Instant;

use bytesize::{ByteSize, MIB};
use esker_segment::batch::Batches;
use esker_tiering::Reader;
use tokio::runtime::Handle;

use super::far_store::{FIRST_BYTE, FarStore};
use super::petabyte::{self, PARTITION, Petabyte};
use crate::machine::mib;
use crate::plan::Plan;
use crate::table::{Table, Target};

pub async fn run(plan: &Plan, table: &mut Table) {
    let store = FarStore::start().await;
    let Petabyte { bucket, root, wanted } = Petabyte::write(store.objects()).await;
    table.note(format!(
        "A manifest of {} with {} entries in its root, which a node holds in memory. Only the \
         objects on the path exist. Memory is the root and all that the seek cached, less \
         the block of records.",
        ByteSize(root.size_bytes()),
        root.entries().len()
    ));
    store.recede(table);

    for _ in plan.rounds() {
        let reader = Reader::new(bucket.clone(), 256 * MIB, Handle::current());
        store.proxy.clear();
        let began = Instant::now();
        let time_ms = petabyte::timestamp_ms(wanted);
        let found = reader.find_time(PARTITION, root.clone(), time_ms, root.start_offset()).await;
        let found = found.expect("the seek succeeds").map(|(offset, ..)| offset);
        assert_eq!(found, Some(wanted), "the offset at {time_ms}");
        let cached_bytes = reader.cached_bytes();
        let block_bytes = store.fragment_reads().last().unwrap().response_bytes;
        let runs = reader.read(PARTITION, root.clone(), wanted, 1, true).await;
        let arrived = Instant::now();

        let runs = runs.expect("the read succeeds");
        let (batch, _) =
            runs.iter().flat_map(|run| Batches(run)).flatten().next().expect("a batch");
        assert!((batch.base_offset..batch.next_offset()).contains(&wanted), "it gave {batch:?}");
        // A request that began later than this is reading ahead: the record cannot have needed it.
        let requests = store.proxy.requests();
        let awaited = requests.iter().filter(|request| request.began + FIRST_BYTE <= arrived);
        let resident_bytes = size_of_val(root.entries()) as u64 + cached_bytes - block_bytes;

        table
            .row("Store requests to the first record", Target::AtMost(4.0))
            .esker(awaited.count() as f64);
        table.row("Resident for the manifest, MiB", Target::Under(1.0)).esker(mib(resident_bytes));
        table
            .row("Seek to first record, ms", Target::None)
            .esker((arrived - began).as_secs_f64() * 1000.0);
    }
}
