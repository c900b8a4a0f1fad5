//! Stores a batch's records in another codec.
//!
//! Only the codec bits, the length and the CRC of the header change. The producer id, epoch,
//! sequence and transaction flag stay, so deduplication and transactions see the same batch.

use std::io::{self, Write};

use bytes::Bytes;

use super::{Compression, HEADER_BYTES, Header, InvalidBatch, Levels};

/// The codec that a topic stores its batches in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recompression {
    pub codec: Compression,
    pub levels: Levels,
}

impl Recompression {
    /// Makes a batch of `header` and its decompressed `records`. Gives up as soon as the batch
    /// passes `size_bytes_max`.
    pub(super) fn apply(
        self,
        header: Header,
        records: &[u8],
        size_bytes_max: usize,
    ) -> Result<(Header, Bytes), InvalidBatch> {
        let mut out = LimitedWriter { bytes: vec![0; HEADER_BYTES], size_bytes_max };
        self.codec
            .deflate_at(self.levels, records, &mut out)
            .or(Err(InvalidBatch::TooLargeRecompressed { size_bytes_max }))?;
        let mut bytes = out.bytes;
        bytes.shrink_to_fit();
        let mut header = Header { size_bytes: bytes.len(), ..header.compressed_with(self.codec) };
        header.seal(&mut bytes);
        Ok((header, bytes.into()))
    }
}

/// An encoder's output, which refuses to grow past a limit.
struct LimitedWriter {
    bytes: Vec<u8>,
    size_bytes_max: usize,
}

impl Write for LimitedWriter {
    fn write(&mut self, more: &[u8]) -> io::Result<usize> {
        if self.bytes.len() + more.len() > self.size_bytes_max {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.bytes.write(more)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
