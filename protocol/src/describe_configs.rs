//! DescribeConfigs responses, encoded one resource at a time.
//!
//! A resource's settings take several times more memory as rows than encoded, and a client may ask
//! about every topic at once.

use std::mem::take;

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::protocol::Encodable;

use crate::{ProtocolError, Responder, wire};

/// A chunk ends with the result that passes this size.
const CHUNK_BYTES: usize = 1 << 20;

pub struct DescribeConfigsWriter {
    responder: Responder,
    result_count: usize,
    full_chunks: Vec<Bytes>,
    last_chunk: Vec<u8>,
}

impl DescribeConfigsWriter {
    pub fn new(responder: Responder) -> DescribeConfigsWriter {
        DescribeConfigsWriter {
            responder,
            result_count: 0,
            full_chunks: Vec::new(),
            last_chunk: Vec::new(),
        }
    }

    pub fn push(&mut self, result: &DescribeConfigsResult) -> Result<(), ProtocolError> {
        let encoded = result.encode(&mut self.last_chunk, self.responder.version);
        encoded.map_err(ProtocolError::unencodable)?;
        self.result_count += 1;
        if self.last_chunk.len() >= CHUNK_BYTES {
            self.last_chunk.shrink_to_fit();
            self.full_chunks.push(take(&mut self.last_chunk).into());
        }
        Ok(())
    }

    /// The whole frame, with its length prefix, in the order to send it. No chunk is empty.
    pub fn finish(mut self) -> Result<Vec<Bytes>, ProtocolError> {
        let flexible = wire::is_flexible(self.responder.key, self.responder.version);
        let mut head = vec![0_u8; wire::PREFIX_BYTES];
        head.put_i32(self.responder.correlation_id);
        if flexible {
            // Neither the header nor the response has tagged fields.
            head.put_u8(0);
            self.last_chunk.put_u8(0);
        }
        let throttle_time_ms = 0;
        head.put_i32(throttle_time_ms);
        wire::put_length(&mut head, self.result_count as i64, 4, flexible);

        let mut chunks = self.full_chunks;
        if !self.last_chunk.is_empty() {
            chunks.push(self.last_chunk.into());
        }
        let size_bytes = head.len() + chunks.iter().map(Bytes::len).sum::<usize>();
        let length =
            i32::try_from(size_bytes - wire::PREFIX_BYTES).map_err(ProtocolError::unencodable)?;
        head[..wire::PREFIX_BYTES].copy_from_slice(&length.to_be_bytes());
        chunks.insert(0, head.into());
        Ok(chunks)
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::describe_configs_response::DescribeConfigsResourceResult;
    use kafka_protocol::messages::{ApiKey, DescribeConfigsResponse};
    use kafka_protocol::protocol::StrBytes;

    use super::*;

    #[test]
    fn the_frame_is_the_one_that_the_library_encodes() {
        let setting = DescribeConfigsResourceResult::default()
            .with_value(Some(StrBytes::from_string("v".repeat(10_000))));
        let result = DescribeConfigsResult::default().with_configs(vec![setting]);
        for version in 1..=4 {
            let responder = Responder { key: ApiKey::DescribeConfigs, version, correlation_id: 9 };
            // The 105th result fills a chunk.
            for count in [0, 1, 105, 300] {
                let results = vec![result.clone(); count];
                let mut writer = DescribeConfigsWriter::new(responder);
                for result in &results {
                    writer.push(result).unwrap();
                }
                let chunks = writer.finish().unwrap();
                assert!(chunks.iter().all(|it| (1..2 * CHUNK_BYTES).contains(&it.len())));
                let whole = DescribeConfigsResponse::default().with_results(results);
                let whole = responder.encode(&whole).unwrap();
                assert!(whole == chunks.concat(), "{count} results in version {version}");
            }
        }
    }
}
