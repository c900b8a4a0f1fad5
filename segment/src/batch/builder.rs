//! Makes batches, as a producer would send them.

use bytes::Bytes;

use super::header::{CONTROL, TRANSACTIONAL};
use super::{Compression, HEADER_BYTES, Header, varint};
use esker_types::Offset;

/// Gathers records into one batch with base offset 0. The caller keeps it below 2 GiB.
#[derive(Clone, Debug)]
pub struct Builder {
    header: Header,
    compression: Compression,
    /// Room for the header, and then the records.
    bytes: Vec<u8>,
}

impl Default for Builder {
    fn default() -> Builder {
        Builder::new()
    }
}

impl Builder {
    pub fn new() -> Builder {
        let header = Header {
            base_offset: Offset(0),
            size_bytes: HEADER_BYTES,
            leader_epoch: -1,
            crc: 0,
            attributes: 0,
            last_offset_delta: -1,
            base_timestamp_ms: -1,
            max_timestamp_ms: -1,
            producer_id: -1,
            producer_epoch: -1,
            base_sequence: -1,
            record_count: 0,
        };
        Builder { header, compression: Compression::None, bytes: vec![0; HEADER_BYTES] }
    }

    pub fn compression(self, compression: Compression) -> Builder {
        Builder { compression, ..self }
    }

    pub fn producer(self, producer_id: i64, producer_epoch: i16, base_sequence: i32) -> Builder {
        let header = Header { producer_id, producer_epoch, base_sequence, ..self.header };
        Builder { header, ..self }
    }

    pub fn transactional(mut self) -> Builder {
        self.header.attributes |= TRANSACTIONAL;
        self
    }

    pub(super) fn control(mut self) -> Builder {
        self.header.attributes |= TRANSACTIONAL | CONTROL;
        self
    }

    pub(super) fn spanning(mut self, offset_count: i32) -> Builder {
        self.header.last_offset_delta = offset_count - 1;
        self
    }

    pub fn push(
        &mut self,
        timestamp_ms: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&[u8], Option<&[u8]>)],
    ) {
        let Builder { header, bytes, .. } = self;
        if header.record_count == 0 {
            header.base_timestamp_ms = timestamp_ms;
        }
        header.max_timestamp_ms = header.max_timestamp_ms.max(timestamp_ms);
        header.last_offset_delta = header.record_count;
        header.record_count += 1;

        let timestamp_delta = timestamp_ms.wrapping_sub(header.base_timestamp_ms);
        let offset_delta = i64::from(header.last_offset_delta);
        let header_count = headers.len() as i64;
        let header_fields = headers.iter().flat_map(|&(key, value)| [Some(key), value]);
        let numbers = [timestamp_delta, offset_delta, header_count].map(varint::size);
        let strings = header_fields.clone().chain([key, value]).map(varint::size_nullable);

        varint::put(bytes, 1 + strings.chain(numbers).sum::<usize>() as i64);
        bytes.push(0);
        varint::put(bytes, timestamp_delta);
        varint::put(bytes, offset_delta);
        varint::put_nullable(bytes, key);
        varint::put_nullable(bytes, value);
        varint::put(bytes, header_count);
        header_fields.for_each(|field| varint::put_nullable(bytes, field));
    }

    /// The number of records.
    pub fn len(&self) -> usize {
        self.header.record_count as usize
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The size of the batch so far, before compression.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn finish(self) -> Bytes {
        let Builder { header, compression, mut bytes } = self;
        if compression != Compression::None {
            let plain = std::mem::replace(&mut bytes, vec![0; HEADER_BYTES]);
            compression.deflate(&plain[HEADER_BYTES..], &mut bytes).expect("it is below 2 GiB");
        }
        Header { size_bytes: bytes.len(), ..header.compressed_with(compression) }.seal(&mut bytes);
        bytes.into()
    }
}
