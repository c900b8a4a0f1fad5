//! The records at some offsets, from whichever tier has them, and nothing else.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use esker_segment::AbortedTransaction;
use esker_segment::batch::{self, Compression, Header, InvalidBatch, Record};
use esker_types::Offset;
use kafka_protocol::ResponseError;
use serde::{Deserialize, Serialize};

use crate::partition::Partition;
use crate::read::Read;

/// A read is this large at first, and doubles while it falls short.
const STEP_BYTES: Range<usize> = 32 << 10..4 << 20;
/// What a record is counted as, beside its key, value and headers.
const RECORD_BYTES: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadRequest {
    /// The ranges are in order, and do not overlap.
    pub wanted: Vec<Range<i64>>,
    /// The first record is taken whatever its size.
    pub size_bytes_max: usize,
    pub count_max: usize,
    pub only_committed: bool,
    pub stale_before_ms: Option<i64>,
    /// Whether a batch that is wanted whole may stay as it is stored.
    pub takes_compressed: bool,
}

impl ReadRequest {
    pub fn new(wanted: impl IntoIterator<Item = Range<i64>>, size_bytes_max: usize) -> ReadRequest {
        ReadRequest {
            wanted: Vec::from_iter(wanted),
            size_bytes_max,
            count_max: usize::MAX,
            only_committed: false,
            stale_before_ms: None,
            takes_compressed: false,
        }
    }
}

/// Every wanted offset below `until` is in one of the four lists.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ReadResult {
    pub batches: Vec<Bytes>,
    pub found: Vec<Range<i64>>,
    /// Too old for the reader.
    pub stale: Vec<Range<i64>>,
    /// Below the log's start.
    pub expired: Vec<Range<i64>>,
    /// Offsets that hold no record, or an aborted one. These may reach beyond what was wanted.
    pub void: Vec<Range<i64>>,
    pub until: i64,
    /// How much of `batches` came from the bucket.
    pub bucket_bytes: usize,
}

impl ReadResult {
    pub fn records(&self) -> Result<Vec<(i64, esker_api_types::Record)>, ResponseError> {
        let mut all = Vec::new();
        for batch in &self.batches {
            let records =
                batch::Records::open(batch, batch::INFLATED_BYTES_MAX).map_err(corrupt)?;
            for record in records.iter() {
                all.push(record.map(|it| (it.offset.0, it.into())).map_err(corrupt)?);
            }
        }
        Ok(all)
    }

    pub fn size_bytes(&self) -> usize {
        self.batches.iter().map(Bytes::len).sum()
    }
}

fn corrupt<E>(_: E) -> ResponseError {
    ResponseError::CorruptMessage
}

fn extend(ranges: &mut Vec<Range<i64>>, more: Range<i64>) {
    match ranges.last_mut() {
        _ if more.is_empty() => {}
        Some(last) if last.end == more.start => last.end = more.end,
        _ => ranges.push(more),
    }
}

struct RecordFilter {
    request: ReadRequest,
    /// The offsets that are still wanted. The list is emptied when the result is full.
    wanted: VecDeque<Range<i64>>,
    size_bytes: usize,
    count: usize,
    result: ReadResult,
}

impl RecordFilter {
    /// The next offset that is wanted.
    fn position(&mut self) -> Option<i64> {
        while self.wanted.pop_front_if(|range| range.end <= self.result.until).is_some() {}
        Some(self.wanted.front()?.start.max(self.result.until))
    }

    /// Notes that there is no record before `end`.
    fn pass(&mut self, end: i64) {
        if let Some(from) = self.position().filter(|from| *from < end) {
            extend(&mut self.result.void, from..end);
            self.result.until = end;
        }
    }

    fn has_room(&self, size_bytes: usize, count: usize) -> bool {
        self.size_bytes + size_bytes <= self.request.size_bytes_max
            && self.count + count <= self.request.count_max
    }

    fn take(&mut self, offsets: Range<i64>, size_bytes: usize) {
        self.size_bytes += size_bytes;
        self.count += (offsets.end - offsets.start) as usize;
        self.result.until = offsets.end;
        extend(&mut self.result.found, offsets);
    }

    /// Whether the record goes into the result. Returns `None` once nothing more is wanted.
    fn keeps(&mut self, record: &Record) -> Option<bool> {
        let offset = record.offset.0;
        self.pass(offset);
        if self.position()? != offset {
            return Some(false);
        }
        let headers = record.headers.flat_map(|(key, value)| [Some(key), value]);
        let fields = headers.chain([record.key, record.value]).flatten();
        let size_bytes = RECORD_BYTES + fields.map(<[u8]>::len).sum::<usize>();
        // A record without a timestamp has no age.
        if self.request.stale_before_ms.is_some_and(|ms| (0..ms).contains(&record.timestamp_ms)) {
            extend(&mut self.result.stale, offset..offset + 1);
            self.result.until = offset + 1;
            return Some(false);
        }
        let fits = self.count == 0 || self.has_room(size_bytes, 1);
        if fits {
            self.take(offset..offset + 1, size_bytes)
        } else {
            self.wanted.clear()
        }
        Some(fits)
    }

    fn filter_batch(
        &mut self,
        header: Header,
        batch: Bytes,
        aborted: &[AbortedTransaction],
    ) -> Result<(), InvalidBatch> {
        let offsets = header.base_offset.0..header.next_offset().0;
        self.pass(offsets.start);
        let Some(from) = self.position().filter(|from| *from < offsets.end) else { return Ok(()) };
        let is_in = |it: &AbortedTransaction| {
            it.producer_id == header.producer_id
                && (it.first_offset..it.marker_offset).contains(&header.base_offset)
        };
        let count = header.record_count as usize;
        let is_whole = from == offsets.start
            && self.wanted[0].end >= offsets.end
            && count as i64 == offsets.end - offsets.start
            && self.request.stale_before_ms.is_none()
            && (self.request.takes_compressed || header.compression()? == Compression::None);
        if header.is_control() || (header.is_transactional() && aborted.iter().any(is_in)) {
            // Markers and aborted batches have no records for the reader.
        } else if is_whole && self.has_room(batch.len(), count) {
            self.take(offsets.clone(), batch.len());
            self.result.batches.push(batch);
        } else if let (part, true) =
            batch::filter_uncompressed(&batch, Offset(from), |record| self.keeps(record))?
        {
            self.result.batches.push(part);
        }
        self.pass(offsets.end);
        Ok(())
    }
}

/// A filter, the batches that it has yet to see, and the aborted transactions among them.
type FilterJob = (RecordFilter, VecDeque<(Header, Bytes)>, Vec<AbortedTransaction>);

/// A batch that fails stays in the job, so that it can be tried again with more memory.
fn filter_batches((filter, batches, aborted): &mut FilterJob) -> Result<(), InvalidBatch> {
    while let Some((header, batch)) = batches.front().cloned() {
        filter.filter_batch(header, batch, aborted)?;
        batches.pop_front();
    }
    Ok(())
}

impl Partition {
    /// Reads the wanted records. The result ends early if the log does.
    pub async fn read_records(
        self: &Arc<Self>,
        request: ReadRequest,
    ) -> Result<ReadResult, ResponseError> {
        let (wanted, result) = (request.wanted.iter().cloned().collect(), ReadResult::default());
        let mut filter = RecordFilter { request, wanted, size_bytes: 0, count: 0, result };
        let mut step_bytes = STEP_BYTES.start;
        while let Some(from) = filter.position() {
            let only_stable = filter.request.only_committed;
            self.load_into_page_cache(Offset(from), step_bytes, true, only_stable).await;
            let (bounds, read) = self.read(Offset(from), step_bytes, true, only_stable);
            let (is_remote, earlier) =
                (matches!(read, Ok(Read::Remote(_))), filter.result.batches.len());
            let batches = match read? {
                Read::Local(batches) => batches,
                Read::Remote(read) => read.await?,
                Read::Outside if from < bounds.log_start.0 => {
                    filter.result.until = bounds.log_start.0;
                    extend(&mut filter.result.expired, from..bounds.log_start.0);
                    continue;
                }
                Read::Outside => break,
            };
            let mut all = Vec::new();
            for run in batches.runs {
                let run = run.0.bytes().map_err(|it| self.report_read_error(it))?;
                for found in batch::Batches(&run) {
                    all.push(
                        found
                            .map(|(header, batch)| (header, run.slice_ref(batch)))
                            .map_err(corrupt)?,
                    );
                }
            }
            let inflates = all.iter().any(|(it, _)| it.compression() != Ok(Compression::None));
            let mut job = (filter, VecDeque::from(all), batches.aborted);
            let (job, filtered) = if inflates {
                self.resources.inflating.run(job, filter_batches).await.map_err(corrupt)?
            } else {
                let filtered = filter_batches(&mut job);
                (job, filtered)
            };
            filtered.map_err(corrupt)?;
            filter = job.0;
            if is_remote {
                let added = filter.result.batches[earlier..].iter();
                filter.result.bucket_bytes += added.map(Bytes::len).sum::<usize>();
            }
            match filter.position() {
                Some(next) if next == from => break,
                Some(next) if next == filter.result.until => {
                    step_bytes = (2 * step_bytes).min(STEP_BYTES.end)
                }
                _ => step_bytes = STEP_BYTES.start,
            }
            tokio::task::consume_budget().await;
        }
        Ok(filter.result)
    }
}
