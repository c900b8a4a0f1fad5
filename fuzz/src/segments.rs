//! A log's files on a disk: segments, an index, the state, the durable watermark and the journal.

use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use esker_host::disk::{Disk, MemoryDisk};
use esker_host::{Random, SystemClock};
use esker_log::{Checkpoint, DamagedLog, Journal, Log, Vote};
use esker_segment::batch::Compression;
use esker_segment::{Entry, Payload, Position};
use esker_types::{Offset, Term};

use crate::forge;

const LOG: &str = "logs/a";
/// The parts of an input, in order.
const FILES: [&str; 6] = [
    "/data/held/a",
    "/data/journal-0",
    "/data/logs/a/000000000000-a.state",
    "/data/logs/a/000000000000-a.index",
    "/data/logs/a/000000000000-a.segment",
    "/data/logs/a/000000000001-a.segment",
];

fn open_journal(disk: Arc<MemoryDisk>) -> io::Result<Arc<Journal>> {
    Journal::open(disk, Arc::new(SystemClock), Random::seeded(1), Path::new("/data"))
}

fn empty_disk() -> io::Result<Arc<MemoryDisk>> {
    let disk = Arc::new(MemoryDisk::default());
    disk.leave_room(Some(1 << 20));
    ["/data/held", "/data/logs/a"].iter().try_for_each(|it| disk.create_directory(it.as_ref()))?;
    Ok(disk)
}

fn entries(term: Term) -> [Entry; 3] {
    let batch = |codec| Payload::Batch(forge::batch(codec, 0).into());
    [Payload::Marker(Bytes::from_static(&[0])), batch(Compression::None), batch(Compression::Lz4)]
        .map(|payload| Entry { term, payload })
}

pub fn run(input: &[u8]) -> bool {
    use_log(input).is_ok()
}

fn use_log(input: &[u8]) -> io::Result<()> {
    let disk = empty_disk()?;
    for (path, content) in FILES.iter().zip(forge::parts(input)) {
        disk.create(path.as_ref())?.write_at(&mut [IoSlice::new(&content)], 0)?;
    }
    let journal = open_journal(disk)?;
    let mut log = Log::open(journal.clone(), LOG.as_ref()).inspect_err(|_| {
        DamagedLog::open(journal.clone(), LOG.as_ref()).map(|it| (it.end(), it.term())).ok();
    })?;
    let (start, end) = (log.start(), log.end());
    let mut outcomes = Vec::new();
    for step in 0..4 {
        let (index, offsets) = (start.index + step, start.offset + step as i64..end.offset);
        let extents = log.read(offsets.clone(), 100 * step, true);
        outcomes.extend([
            extents.and_then(|all| all.into_iter().try_for_each(|it| it.verified().map(drop))),
            log.size_bytes(offsets.clone()).map(drop),
            log.find_time(step as i64, offsets.clone()).map(drop),
            log.largest_timestamp(offsets).map(drop),
            log.position_at(index.min(end.index)).map(drop),
            log.entries(index.min(end.index)..end.index, 1000).map(drop),
            log.span(index).map_or(Ok(()), |mut span| Ok(span.check()?)),
            log.verify_and_repair_segment(index),
        ]);
    }
    log.verify_and_repair_state()?;
    log.truncate(end.index.saturating_sub(1).max(start.index))?;
    log.append(&entries(Term(2)), 1000)?;
    log.sync(drop);
    journal.run_pending();
    log.evict(log.checkpoint().base.index)?;
    outcomes.into_iter().collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    // Large numbers pack to all eight bytes, and so are one mutation away from any other.
    let far = Position { index: 1 << 40, term: Term(1), offset: Offset(1 << 40) };
    let logs = [(Position::default(), 0), (Position::default(), 5), (far, 0), (far, 3)];
    logs.map(|(base, applied)| write_log(base, applied).expect("the disk is sound")).into()
}

fn write_log(base: Position, applied: u64) -> io::Result<Vec<u8>> {
    let disk = empty_disk()?;
    let journal = open_journal(disk.clone())?;
    let mut log = Log::open(journal.clone(), LOG.as_ref())?;
    log.save_vote(Vote { term: Term(1), candidate: 1 })?;
    log.save_checkpoint(Checkpoint { base, applied: base, ..Checkpoint::default() })?;
    log.align_with_checkpoint()?;
    log.append(&entries(Term(1)), u64::MAX)?;
    log.roll()?;
    log.append(&entries(Term(1)), u64::MAX)?;
    let applied = log.position_at(base.index + applied)?;
    log.save_checkpoint(Checkpoint { base, applied, ..Checkpoint::default() })?;
    for _ in 0..2 {
        log.sync(drop);
        log.sync_state(drop);
        journal.run_pending();
        log.append(&entries(Term(1))[..1], u64::MAX)?;
    }
    let kind = |path: &Path| path.extension().map(ToOwned::to_owned);
    let mut files = disk.files();
    let contents = FILES.map(Path::new).map(|wanted| {
        let found = files.iter().position(|(path, _)| kind(path) == kind(wanted));
        let (path, size_bytes) = files.remove(found.expect("the log has such a file"));
        // The journal ends in a long run of zeros.
        disk.open(&path)?.map(0..size_bytes.min(800))
    });
    Ok(forge::join(contents.into_iter().collect::<io::Result<Vec<_>>>()?))
}
