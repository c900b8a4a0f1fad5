//! The batches that one fetch returned for one partition.

use std::collections::BTreeSet;

use bytes::Bytes;
use esker_segment::batch::{self, BatchError, Batches, Header, INFLATED_BYTES_MAX, Records};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::{Error, Record, Result, check};

/// Whole batches from one partition, with their CRCs checked.
#[derive(Clone, Debug, Default)]
pub struct Fetched {
    pub partition: i32,
    /// The offset asked for. The first batch may begin before it.
    pub from: i64,
    /// The offset after the last batch.
    pub next: i64,
    pub bytes: Bytes,
    /// The first offset and the producer id of each aborted transaction among them.
    pub aborted: BTreeSet<(i64, i64)>,
}

impl Fetched {
    pub fn batches(&self) -> impl Iterator<Item = (Header, &[u8])> {
        Batches(&self.bytes).flatten()
    }

    /// Each record from `from` on, after its offset. Markers and aborted records are left out.
    pub fn records(&self) -> Result<Vec<(i64, Record)>> {
        let mut records = Vec::new();
        let (mut ahead, mut aborting) = (self.aborted.iter().peekable(), BTreeSet::new());
        for (header, batch) in self.batches() {
            while let Some((_, id)) = ahead.next_if(|(first, _)| *first < header.next_offset().0) {
                aborting.insert(id);
            }
            if header.is_control() {
                aborting.remove(&header.producer_id);
                continue;
            }
            if header.is_transactional() && aborting.contains(&header.producer_id) {
                continue;
            }
            let batch = Records::open(batch, INFLATED_BYTES_MAX).map_err(Error::malformed)?;
            for record in batch.iter() {
                let record = record.map_err(Error::malformed)?;
                if record.offset.0 >= self.from {
                    records.push((record.offset.0, record.into()));
                }
            }
        }
        Ok(records)
    }

    pub(crate) fn new(from: i64, data: PartitionData) -> Result<Fetched> {
        let partition = data.partition_index;
        if data.error_code == ResponseError::OffsetOutOfRange.code() {
            return Err(Error::OutOfRange { partition, offset: from });
        }
        check(data.error_code, None)?;
        let mut bytes = data.records.unwrap_or_default();
        let (mut whole_bytes, mut next) = (0, from);
        loop {
            match batch::verify(&bytes[whole_bytes..]) {
                Ok(header) => {
                    whole_bytes += header.size_bytes;
                    next = next.max(header.next_offset().0);
                }
                // Kafka cuts the last batch wherever the size limit falls.
                Err(BatchError::Short) if whole_bytes > 0 || bytes.is_empty() => break,
                Err(BatchError::Short) if Header::parse(&bytes).is_ok() => break,
                Err(cause) => {
                    let place = format!("partition {partition} can't be read at offset {next}");
                    return Err(Error::Malformed(format!("{place}: {cause}")));
                }
            }
        }
        bytes.truncate(whole_bytes);
        let aborted = data.aborted_transactions.iter().flatten();
        let aborted = aborted.map(|it| (it.first_offset, it.producer_id.0)).collect();
        Ok(Fetched { partition, from, next, bytes, aborted })
    }
}
