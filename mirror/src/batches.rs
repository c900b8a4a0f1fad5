//! Packs records into batches that a topic will take.

use std::ops::Range;

use esker_client::Record;
use esker_segment::batch::Builder;

const BATCH_BYTES_MAX: usize = 512 << 10;
/// The most that lengths and deltas add to a record, and to each of its headers.
const RECORD_OVERHEAD_BYTES: usize = 36;
const HEADER_OVERHEAD_BYTES: usize = 10;

/// The indexes of each batch's records. A record that is too large gets a batch of its own.
pub fn split(records: &[Record], limit_bytes: usize) -> Vec<Range<usize>> {
    // The margin is for the batch's header, and for records that compression makes larger.
    let room_bytes = (limit_bytes / 4 * 3).min(BATCH_BYTES_MAX);
    let (mut batches, mut used_bytes) = (Vec::<Range<usize>>::new(), 0);
    for (index, record) in records.iter().enumerate() {
        let overhead_bytes = RECORD_OVERHEAD_BYTES + HEADER_OVERHEAD_BYTES * record.headers.len();
        let size_bytes = record.size_bytes() + overhead_bytes;
        used_bytes += size_bytes;
        match batches.last_mut() {
            Some(batch) if used_bytes <= room_bytes => batch.end += 1,
            _ => {
                batches.push(index..index + 1);
                used_bytes = size_bytes;
            }
        }
    }
    batches
}

pub fn build(records: &[Record]) -> Builder {
    let mut builder = Builder::new();
    records.iter().for_each(|record| record.add_to(&mut builder));
    builder
}

#[test]
fn only_a_single_record_can_pass_the_limit() {
    let records = [100, 100, 5000, 300, 300, 300, 0]
        .map(|size| Record { value: Some(vec![0; size].into()), ..Record::default() });
    assert_eq!(split(&records, 1000), [0..2, 2..3, 3..5, 5..7]);
}
