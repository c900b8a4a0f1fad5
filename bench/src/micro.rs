//! The hot paths, each alone, in this process.

use std::hint::black_box;
use std::time::{Duration, Instant};

use bytes::Bytes;
use esker_host::disk::{Disk, SystemDisk};
use esker_protocol::{Request, encode_request};
use esker_segment::batch::{self, Builder, Rules};
use esker_segment::{Entry, Payload, Position, Segment};
use esker_types::{Offset, Term};
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};

use crate::plan::Plan;
use crate::table::{Table, Target};

const TIME: Duration = Duration::from_millis(50);
const RULES: Rules = Rules {
    needs_keys: false,
    size_bytes_max: usize::MAX,
    inflated_bytes_max: usize::MAX,
    inflated_record_bytes_max: usize::MAX,
    recompression: None,
    log_append_time: false,
    now_ms: 0,
    timestamp_before_ms_max: i64::MAX,
    timestamp_after_ms_max: i64::MAX,
};

pub fn run(plan: &Plan, table: &mut Table) {
    table
        .note("A small batch is one record of 100 bytes, and a large one 256 of 1 KiB.".to_owned());
    let batches = [("small", batch_of(1, 100)), ("large", batch_of(256, 1024))];
    for (size, batch) in plan.rounds().flat_map(|_| &batches) {
        let mut time = |work: &str, once: &mut dyn FnMut()| {
            let (began, mut count) = (Instant::now(), 0);
            while began.elapsed() < TIME {
                (0..64).for_each(|_| once());
                count += 64;
            }
            let each_us = began.elapsed().as_secs_f64() * 1e6 / f64::from(count);
            table.row(&format!("{work}, {size}, µs"), Target::None).esker(each_us);
        };
        let frame = request_with(batch);
        time("Decode a request", &mut || {
            black_box(Request::parse(frame.clone()).unwrap().body::<ProduceRequest>(99).unwrap());
        });
        time("Admit a batch", &mut || _ = black_box(batch::admit(batch.clone(), &RULES).unwrap()));

        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("segment");
        let file = SystemDisk.create(&path).unwrap();
        let mut segment = Segment::create(file, &path, Position::default(), 0).unwrap();
        let entry = [Entry { term: Term(0), payload: Payload::Batch(batch.clone()) }];
        time("Append a batch", &mut || segment.append(&entry).unwrap());

        let (end, mut offset) = (segment.end().at.offset.0, 0);
        time("Find and check a batch", &mut || {
            offset = (offset + 7919) % end;
            black_box(segment.mapped_entry(segment.seek_offset(Offset(offset)).unwrap()).unwrap());
        });
    }
}

fn batch_of(records: usize, value_bytes: usize) -> Bytes {
    let mut batch = Builder::new();
    (0..records).for_each(|_| batch.push(0, None, Some(&vec![7; value_bytes]), &[]));
    batch.finish()
}

/// Without its length.
fn request_with(batch: &Bytes) -> Bytes {
    let data = PartitionProduceData::default().with_records(Some(batch.clone()));
    let data = TopicProduceData::default().with_partition_data(vec![data]);
    let request = ProduceRequest::default().with_topic_data(vec![data]);
    encode_request(&request, 9, 0, "bench").unwrap().slice(4..)
}
