//! Each golden file holds a log with every kind of entry, and then the state that it leads to.
//! A release must read both, write the same bytes, and reach the same state, placement included.

use esker_coordinator::catalog::{Catalog, Command, Limits};
use esker_coordinator::groups::{Change, Ledger};
use esker_segment::envelope::{pack, unpack};

#[test]
fn the_catalog_replays_as_it_always_has() {
    let golden = include_bytes!("golden/catalog.msgpack");
    let (log, stored): (Vec<Command>, Catalog) = unpack(golden).unwrap();
    let mut catalog = Catalog::default();
    for command in &log {
        catalog.apply(command.clone()).unwrap();
    }
    assert_eq!(catalog, stored);
    assert_eq!(pack(&(log, catalog)), golden);
}

#[test]
fn a_command_carries_its_limits() {
    let limits = Limits { topics_max: 1, partitions_max: 2 };
    let command = Command::Within { limits, command: Box::new(Command::AttachStore) };
    let golden: &[u8] = b"\x81\xa6Within\x82\xa6limits\x82\xaatopics_max\x01\xaepartitions_max\x02\
        \xa7command\xabAttachStore";
    assert_eq!((pack(&command), unpack(golden)), (golden.to_vec(), Ok(command)));
}

#[test]
fn the_ledger_replays_as_it_always_has() {
    let golden = include_bytes!("golden/ledger.msgpack");
    let (log, stored): (Vec<Change>, Ledger) = unpack(golden).unwrap();
    let mut ledger = Ledger::default();
    log.iter().for_each(|change| ledger.apply(change.clone()));
    assert_eq!(ledger, stored);
    assert_eq!(pack(&(log, ledger)), golden);
}
