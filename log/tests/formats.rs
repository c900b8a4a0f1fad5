//! Golden bytes, spelled out from `docs/formats.md`. Only the envelope is left to its codec.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::{Disk, MemoryDisk};
use esker_host::{Clock, Random};
use esker_log::{Checkpoint, Journal, Log, Vote};
use esker_segment::batch::Builder;
use esker_segment::{Entry, Payload, Position};
use esker_types::Term;
use esker_types::envelope::Format;

const SEED: u64 = 1;
const ORIGIN: &[u8] = b"\x83\xa5index\0\xa4term\0\xa6offset\0";

struct Fixed;

impl Clock for Fixed {
    fn now_ms(&self) -> i64 {
        99
    }
}

fn envelope(magic: &[u8; 4], body: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Format { magic: *magic, version: 1 }.wrap(body, &mut bytes);
    bytes
}

/// A vote, a marker, a batch and a checkpoint. Only the batch is synced by way of the journal.
fn written() -> Arc<MemoryDisk> {
    let (disk, random) = (Arc::new(MemoryDisk::default()), Random::seeded(SEED));
    let journal = Journal::open(disk.clone(), Arc::new(Fixed), random, Path::new("/data")).unwrap();
    let mut log = Log::open(journal.clone(), Path::new("log")).unwrap();
    log.save_vote(Vote { term: Term(3), candidate: 7 }).unwrap();
    let mut batch = Builder::new();
    batch.push(42, None, Some(b"v"), &[]);
    for payload in [Payload::Marker(Bytes::from_static(&[0])), Payload::Batch(batch.finish())] {
        log.append(&[Entry { term: Term(3), payload }], u64::MAX).unwrap();
        log.sync(Result::unwrap);
        journal.run_pending();
    }
    let (base, applied) = (Position::default(), log.end());
    log.save_checkpoint(Checkpoint { base, applied, state: "sum".into(), chunks: Vec::new() })
        .unwrap();
    log.roll().unwrap();
    disk
}

fn read(disk: &MemoryDisk, path: &str) -> Bytes {
    let file = disk.open(&Path::new("/data").join(path)).unwrap();
    file.map(0..file.size_bytes()).unwrap()
}

/// The path of the log's first file of one kind.
fn first(disk: &MemoryDisk, kind: &str) -> String {
    let names = disk.list(Path::new("/data/log")).unwrap();
    let name = names.iter().find(|name| name.ends_with(kind)).unwrap();
    assert_eq!((&name[..13], &name[29..]), ("000000000000-", kind));
    format!("log/{name}")
}

/// The header, the marker and the batch.
fn segment_parts() -> [Vec<u8>; 3] {
    let marker: &[&[u8]] = &[
        &0_u64.to_be_bytes(),           // index
        &14_u32.to_be_bytes(),          // length
        &0x00b9_0f10_u32.to_be_bytes(), // CRC-32
        &[0xe5],                        // magic
        &3_u64.to_be_bytes(),           // term
        &[0],                           // payload
    ];
    let batch: &[&[u8]] = &[
        &0_i64.to_be_bytes(),           // offset
        &57_u32.to_be_bytes(),          // length
        &3_i32.to_be_bytes(),           // leader epoch
        &[2],                           // magic
        &0x59a3_2180_u32.to_be_bytes(), // CRC-32C
        &[0; 6],                        // attributes, and last offset delta
        &42_i64.to_be_bytes(),          // first timestamp
        &42_i64.to_be_bytes(),          // largest timestamp
        &[0xff; 14],                    // no producer
        &1_u32.to_be_bytes(),           // records
        b"\x0e\0\0\0\x01\x02v\0",
    ];
    let header = envelope(b"ESEG", &[b"\x82\xa5start", ORIGIN, b"\xaacreated_ms\x63"]);
    [header, marker.concat(), batch.concat()]
}

#[test]
fn a_segment_and_its_index() {
    let (disk, parts) = (written(), segment_parts());
    assert_eq!(read(&disk, &first(&disk, ".segment")), parts.concat());

    let [header, marker, batch] = parts.map(|part| part.len() as i64);
    let rows = [
        [0, 0, 0, header, 0, i64::MIN, 0],
        [1, 3, 0, header + marker, 0, i64::MIN, 1],
        [2, 3, 1, header + marker + batch, batch, 42, 0],
    ];
    let rows: Vec<_> = rows.into_iter().flatten().flat_map(i64::to_be_bytes).collect();
    assert_eq!(read(&disk, &first(&disk, ".index")), envelope(b"EIDX", &[&rows]));
}

#[test]
fn a_state_file() {
    let checkpoint = |applied: &[u8], state: &[u8]| {
        let front = b"\x81\xaaCheckpoint\x83\xa4base";
        envelope(b"ESTA", &[front, ORIGIN, b"\xa7applied", applied, b"\xa5state\xc4", state])
    };
    let records = [
        checkpoint(ORIGIN, b"\0"),
        envelope(b"ESTA", &[b"\x81\xa4Vote\x82\xa4term\x03\xa9candidate\x07"]),
        checkpoint(b"\x83\xa5index\x02\xa4term\x03\xa6offset\x01", b"\x03sum"),
    ];
    let disk = written();
    assert_eq!(read(&disk, &first(&disk, ".state")), records.concat());
}

#[test]
fn a_durable_watermark_before_and_after_its_log_is_removed() {
    let integers = |values: [u64; 6]| values.map(u64::to_be_bytes).concat();
    let disk = written();
    assert_eq!(read(&disk, "held/log"), envelope(b"EWIT", &[&integers([0, 2, 3, 1, 0, 0])]));

    let journal =
        Journal::open(disk.clone(), Arc::new(Fixed), Random::seeded(2), Path::new("/data"));
    journal.unwrap().remove_logs(Path::new(""), &["log".to_owned()], |_| true).unwrap();
    assert_eq!(read(&disk, "held/log"), envelope(b"EWIT", &[&integers([3, 0, 0, 0, 2, 3]), &[1]]));
}

#[test]
fn a_cached_checkpoint() {
    let (disk, random) = (Arc::new(MemoryDisk::default()), Random::seeded(SEED));
    let journal = Journal::open(disk.clone(), Arc::new(Fixed), random, Path::new("/data")).unwrap();
    let mut log = Log::open(journal, Path::new("log")).unwrap();
    log.save_cached_checkpoint(Checkpoint { state: "sum".into(), ..Checkpoint::default() })
        .unwrap();

    let header_bytes = segment_parts()[0].len() as i64;
    let end = [0, 0, 0, header_bytes, 0, i64::MIN, 0].map(i64::to_be_bytes).concat();
    let (segment, index) = (first(&disk, ".segment"), envelope(b"EIDX", &[&end]));
    let body: &[&[u8]] = &[
        b"\x85\xaapage_cache\xa10\xa9increment\x84\xaacheckpoint\x83\xa4base",
        ORIGIN,
        b"\xa7applied",
        ORIGIN,
        b"\xa5state\xc4\x03sum\xabfirst_chunk\0\xabfirst_added\0\xa5added\x90",
        b"\xa7segment\xd9\x25",
        &segment.as_bytes()[4..],
        b"\xa5index\xc4\x46",
        &index,
        b"\xaddurable_state\xc0",
    ];
    assert_eq!(read(&disk, "log/cached-checkpoint"), envelope(b"ECCP", body));
}

#[test]
fn the_journal() {
    let (disk, [header, marker, batch]) = (written(), segment_parts());
    let (salt, path) = (Random::seeded(SEED).u64().to_be_bytes(), first(&disk, ".segment"));
    let position = ((header.len() + marker.len()) as u64).to_be_bytes();
    let record = envelope(b"EJNL", &[&salt, &position, &[0, 41], path.as_bytes(), &batch]);
    let (expected, half) =
        ([envelope(b"EJNL", &[&salt]), record].concat(), read(&disk, "journal-0"));
    let (records, rest) = half.split_at(expected.len());
    assert_eq!(records, expected);
    assert!(rest.iter().all(|byte| *byte == 0));
}
