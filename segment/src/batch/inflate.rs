//! Decompresses a batch's records, within a limit on their size.

use std::cell::Cell;
use std::io::Read;

use bytes::Buf;
use lz4_flex::block::DecompressError;
use twox_hash::XxHash32;
use zstd::zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer, ResetDirective};

use super::{Compression, InvalidBatch};

/// The least room that a decoder is given.
const ROOM_BYTES_MIN: usize = 64 << 10;
/// The largest buffer, and the largest zstd context, that a thread keeps for its next batch.
const KEPT_BUFFER_BYTES_MAX: usize = 1 << 20;
const KEPT_CONTEXT_BYTES_MAX: usize = 4 << 20;
/// 128 MiB, which zstd's highest level asks for and its stock decoder accepts.
const ZSTD_WINDOW_LOG_MAX: u32 = 27;
/// Two version numbers follow it, and then blocks that each have their length in front.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// Snappy's densest instruction spends 3 bytes on 64.
const SNAPPY_RATIO_MAX: usize = 22;
/// Each further byte of an LZ4 match's length adds this much.
const LZ4_RATIO_MAX: usize = 255;

const UNREADABLE: InvalidBatch = InvalidBatch::InvalidRecord("the records cannot be decompressed");

thread_local! {
    // Making these anew costs more than decompressing an ordinary batch does.
    static BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static ZSTD_CONTEXT: Cell<Option<DCtx<'static>>> = const { Cell::new(None) };
    // The limit and the result of `with_inflation_limit`.
    static LIMIT_BYTES: Cell<usize> = const { Cell::new(usize::MAX) };
    static INFLATION: Cell<Inflation> = const { Cell::new(Inflation::NONE) };
}

/// What was decompressed during a call of [`with_inflation_limit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inflation {
    /// The total over all batches.
    pub size_bytes: usize,
    /// A batch was refused as too large, and the limit that its reader gave might allow it.
    pub is_cut_short: bool,
}

impl Inflation {
    const NONE: Inflation = Inflation { size_bytes: 0, is_cut_short: false };
}

/// Runs `work`, in which no batch is decompressed beyond `limit_bytes`. A batch's size is unknown
/// until it has been decompressed, so this lets a caller try with little time and memory first.
/// Calls must not be nested.
pub fn with_inflation_limit<T>(limit_bytes: usize, work: impl FnOnce() -> T) -> (T, Inflation) {
    LIMIT_BYTES.set(limit_bytes);
    INFLATION.set(Inflation::NONE);
    let done = work();
    LIMIT_BYTES.set(usize::MAX);
    (done, INFLATION.get())
}

/// Decompressed records. Their buffer returns to the thread when they are dropped.
#[derive(Clone, Debug)]
pub(super) struct Inflated {
    /// What lies beyond `size_bytes` is left from earlier batches.
    buffer: Vec<u8>,
    size_bytes: usize,
    size_bytes_max: usize,
}

impl Drop for Inflated {
    fn drop(&mut self) {
        if self.buffer.capacity() <= KEPT_BUFFER_BYTES_MAX {
            BUFFER.set(std::mem::take(&mut self.buffer));
        }
    }
}

impl Inflated {
    /// Returns `None` if the records are not compressed.
    pub fn new(
        codec: Compression,
        bytes: &[u8],
        size_bytes_max: usize,
    ) -> Result<Option<Inflated>, InvalidBatch> {
        let decode = match codec {
            Compression::None => return Ok(None),
            Compression::Gzip => Inflated::gzip,
            Compression::Snappy => Inflated::snappy,
            Compression::Lz4 => Inflated::lz4,
            Compression::Zstd => Inflated::zstd,
        };
        let limit_bytes = size_bytes_max.min(LIMIT_BYTES.get());
        let mut inflated =
            Inflated { buffer: BUFFER.take(), size_bytes: 0, size_bytes_max: limit_bytes };
        let decoded = decode(&mut inflated, bytes);

        let mut inflation = INFLATION.get();
        inflation.size_bytes = inflation.size_bytes.saturating_add(inflated.size_bytes);
        inflation.is_cut_short |=
            limit_bytes < size_bytes_max && matches!(decoded, Err(InvalidBatch::TooLarge { .. }));
        INFLATION.set(inflation);
        decoded?;
        Ok(Some(inflated))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.buffer[..self.size_bytes]
    }

    fn allow(&self, more_bytes: usize) -> Result<(), InvalidBatch> {
        let size_bytes_max = self.size_bytes_max;
        if self.size_bytes.saturating_add(more_bytes) > size_bytes_max {
            return Err(InvalidBatch::TooLarge { size_bytes_max, inflated: true });
        }
        Ok(())
    }

    /// Exactly `size_bytes` to write to, after what is there.
    fn room(&mut self, size_bytes: usize) -> &mut [u8] {
        let end = self.size_bytes + size_bytes;
        if self.buffer.len() < end {
            self.buffer.resize(end, 0);
        }
        &mut self.buffer[self.size_bytes..end]
    }

    /// Room for a decoder that does not know its output's size. It ends one byte past the limit.
    fn some_room(&mut self) -> &mut [u8] {
        let left_bytes = (self.size_bytes_max - self.size_bytes).saturating_add(1);
        self.room(self.size_bytes.max(ROOM_BYTES_MIN).min(left_bytes))
    }

    /// Takes in what a decoder has written to its room.
    fn advance(&mut self, written_bytes: usize) -> Result<(), InvalidBatch> {
        self.allow(written_bytes)?;
        self.size_bytes += written_bytes;
        Ok(())
    }

    fn gzip(&mut self, bytes: &[u8]) -> Result<(), InvalidBatch> {
        let mut decoder = flate2::bufread::MultiGzDecoder::new(bytes);
        loop {
            match decoder.read(self.some_room()).or(Err(UNREADABLE))? {
                0 => return Ok(()),
                written_bytes => self.advance(written_bytes)?,
            }
        }
    }

    fn zstd(&mut self, bytes: &[u8]) -> Result<(), InvalidBatch> {
        // A context that has failed is dropped, so every kept one is between two frames.
        let mut context = ZSTD_CONTEXT.take().unwrap_or_default();
        context.reset(ResetDirective::SessionOnly).or(Err(UNREADABLE))?;
        context.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_LOG_MAX)).or(Err(UNREADABLE))?;
        let mut input = InBuffer::around(bytes);
        loop {
            let mut output = OutBuffer::around(self.some_room());
            let wanted_bytes =
                context.decompress_stream(&mut output, &mut input).or(Err(UNREADABLE))?;
            let (written_bytes, has_room) = (output.pos(), output.pos() < output.capacity());
            self.advance(written_bytes)?;
            match (input.pos() == bytes.len(), wanted_bytes) {
                (true, 0) => break,
                (true, _) if has_room => return Err(UNREADABLE),
                _ => {}
            }
        }
        ZSTD_CONTEXT.set(Some(context).filter(|it| it.sizeof() <= KEPT_CONTEXT_BYTES_MAX));
        Ok(())
    }

    /// Java's consumer stops for good at linked blocks, an empty block or a missing end mark, so
    /// these are refused. Like Kafka, this ignores whatever follows the frame.
    fn lz4(&mut self, mut frame: &[u8]) -> Result<(), InvalidBatch> {
        let header = Lz4Header::take(&mut frame).ok_or(UNREADABLE)?;
        let check = |frame: &mut &[u8], bytes: &[u8]| {
            let is_intact = frame.try_get_u32_le() == Ok(XxHash32::oneshot(0, bytes));
            is_intact.then_some(()).ok_or(UNREADABLE)
        };
        loop {
            let length = frame.try_get_u32_le().or(Err(UNREADABLE))?;
            let (is_compressed, size_bytes) = (length >> 31 == 0, (length & !(1 << 31)) as usize);
            if length == 0 {
                break;
            }
            let block =
                frame.split_off(..size_bytes).filter(|it| it.len() <= header.block_bytes_max);
            let block = block.ok_or(UNREADABLE)?;
            if header.has_block_checksums {
                check(&mut frame, block)?;
            }
            let written_bytes = match is_compressed {
                true => self.lz4_block(block, header.block_bytes_max).or(Err(UNREADABLE))?,
                false => {
                    self.room(size_bytes).copy_from_slice(block);
                    size_bytes
                }
            };
            if written_bytes == 0 {
                return Err(UNREADABLE);
            }
            self.advance(written_bytes)?;
        }
        if header.has_content_checksum {
            check(&mut frame, self.bytes())?;
        }
        let has_stated_size = header.content_bytes.is_none_or(|it| it == self.size_bytes as u64);
        has_stated_size.then_some(()).ok_or(UNREADABLE)
    }

    /// Some clients declare blocks of 4 MiB for any batch, so a likely size is tried first.
    fn lz4_block(&mut self, block: &[u8], size_bytes_max: usize) -> Result<usize, DecompressError> {
        let size_bytes_max = size_bytes_max.min(block.len() * LZ4_RATIO_MAX);
        let likely_bytes = size_bytes_max.min(ROOM_BYTES_MIN.max(8 * block.len()));
        match lz4_flex::block::decompress_into(block, self.room(likely_bytes)) {
            Err(DecompressError::OutputTooSmall { .. }) if likely_bytes < size_bytes_max => {
                lz4_flex::block::decompress_into(block, self.room(size_bytes_max))
            }
            decompressed => decompressed,
        }
    }

    /// Java writes xerial's framing, and most other clients one raw block.
    fn snappy(&mut self, bytes: &[u8]) -> Result<(), InvalidBatch> {
        if !bytes.starts_with(XERIAL_MAGIC) {
            return self.snappy_block(bytes);
        }
        let mut blocks = bytes.get(XERIAL_HEADER_BYTES..).ok_or(UNREADABLE)?;
        while !blocks.is_empty() {
            let length = blocks.try_get_u32().or(Err(UNREADABLE))?;
            self.snappy_block(blocks.split_off(..length as usize).ok_or(UNREADABLE)?)?;
        }
        Ok(())
    }

    fn snappy_block(&mut self, block: &[u8]) -> Result<(), InvalidBatch> {
        let claimed_bytes = snap::raw::decompress_len(block).or(Err(UNREADABLE))?;
        if claimed_bytes / SNAPPY_RATIO_MAX > block.len() {
            return Err(UNREADABLE);
        }
        self.allow(claimed_bytes)?;
        let written = snap::raw::Decoder::new().decompress(block, self.room(claimed_bytes));
        self.advance(written.or(Err(UNREADABLE))?)
    }
}

/// The start of an LZ4 frame. `lz4_flex` can read frames, but allocates and clears two blocks for
/// each, and accepts some that Java's consumer does not.
struct Lz4Header {
    block_bytes_max: usize,
    has_block_checksums: bool,
    has_content_checksum: bool,
    content_bytes: Option<u64>,
}

impl Lz4Header {
    const MAGIC: &[u8] = b"\x04\x22\x4d\x18";
    /// Version 1 and independent blocks, with neither a dictionary nor the reserved bit.
    const REQUIRED_FLAGS: u8 = 0b0110_0000;
    const BLOCK_CHECKSUMS: u8 = 1 << 4;
    const CONTENT_SIZE: u8 = 1 << 3;
    const CONTENT_CHECKSUM: u8 = 1 << 2;

    fn take(frame: &mut &[u8]) -> Option<Lz4Header> {
        let descriptor = frame.strip_prefix(Self::MAGIC)?;
        *frame = descriptor;
        let (flags, block_size) = (frame.try_get_u8().ok()?, frame.try_get_u8().ok()?);
        let has = |flag| flags & flag != 0;
        let content_bytes =
            has(Self::CONTENT_SIZE).then(|| frame.try_get_u64_le()).transpose().ok()?;
        let hash = XxHash32::oneshot(0, &descriptor[..descriptor.len() - frame.len()]);
        let optional_flags = Self::BLOCK_CHECKSUMS | Self::CONTENT_SIZE | Self::CONTENT_CHECKSUM;
        let is_valid = frame.try_get_u8().ok()? == (hash >> 8) as u8
            && flags & !optional_flags == Self::REQUIRED_FLAGS
            && matches!(block_size, 0x40 | 0x50 | 0x60 | 0x70);
        is_valid.then(|| Lz4Header {
            // 64 KiB, 256 KiB, 1 MiB or 4 MiB.
            block_bytes_max: 1 << (8 + 2 * (block_size >> 4)),
            has_block_checksums: has(Self::BLOCK_CHECKSUMS),
            has_content_checksum: has(Self::CONTENT_CHECKSUM),
            content_bytes,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};

    use super::*;

    fn inflate(codec: Compression, bytes: &[u8], limit: usize) -> Result<Vec<u8>, InvalidBatch> {
        Ok(Inflated::new(codec, bytes, limit)?.unwrap().bytes().to_vec())
    }

    /// Bytes that don't compress, and then bytes that compress very well.
    fn content(size_bytes: usize) -> Vec<u8> {
        let noise =
            (0..size_bytes as u64 / 3).map(|it| XxHash32::oneshot(0, &it.to_le_bytes()) as u8);
        noise.chain(std::iter::repeat(7)).take(size_bytes).collect()
    }

    #[test]
    fn every_codec_fills_the_limit_exactly_and_is_unharmed_by_an_earlier_failure() {
        for codec in &Compression::ALL[1..] {
            for size_bytes in [1, 1000, ROOM_BYTES_MIN, 5 * ROOM_BYTES_MIN + 1] {
                let (content, mut bytes) = (content(size_bytes), Vec::new());
                codec.deflate(&content, &mut bytes).unwrap();
                assert_eq!(inflate(*codec, &bytes[..bytes.len() - 1], usize::MAX), Err(UNREADABLE));
                let too_large = inflate(*codec, &bytes, size_bytes - 1);
                assert!(matches!(too_large, Err(InvalidBatch::TooLarge { .. })), "{codec:?}");
                assert!(inflate(*codec, &bytes, size_bytes) == Ok(content), "{codec:?}");
            }
        }
    }

    #[test]
    fn a_lower_limit_reports_what_it_has_refused_and_ends_with_its_call() {
        for codec in &Compression::ALL[1..] {
            let mut bytes = Vec::new();
            codec.deflate(&content(1000), &mut bytes).unwrap();
            let attempt = |limit_bytes, own_limit_bytes| {
                with_inflation_limit(limit_bytes, || {
                    inflate(*codec, &bytes, own_limit_bytes).is_ok()
                })
            };
            let whole = Inflation { size_bytes: 1000, is_cut_short: false };
            assert_eq!(attempt(1000, 2000), (true, whole), "{codec:?}");
            for (own_limit_bytes, is_cut_short) in [(2000, true), (999, false)] {
                let (is_ok, inflation) = attempt(999, own_limit_bytes);
                assert_eq!((is_ok, inflation.is_cut_short), (false, is_cut_short), "{codec:?}");
            }
            assert!(inflate(*codec, &bytes, 1000).is_ok(), "{codec:?}");
        }
    }

    #[test]
    fn an_empty_lz4_block_is_refused() {
        let mut frame = Vec::new();
        Compression::Lz4.deflate(&content(100), &mut frame).unwrap();
        let (header, blocks) = frame.split_at(7);
        for empty in [&[1, 0, 0, 0, 0][..], &[0, 0, 0, 0x80]] {
            let frame = [header, empty, blocks].concat();
            assert_eq!(inflate(Compression::Lz4, &frame, usize::MAX), Err(UNREADABLE));
        }
    }

    #[test]
    fn every_option_of_an_lz4_frame_is_read_and_checked() {
        for (size_bytes, block_size) in
            [(60, BlockSize::Max64KB), (300_000, BlockSize::Max64KB), (900_000, BlockSize::Max4MB)]
        {
            let content = content(size_bytes);
            let info =
                FrameInfo::new().block_size(block_size).content_size(Some(size_bytes as u64));
            let info = info.block_checksums(true).content_checksum(true);
            let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
            encoder.write_all(&content).unwrap();
            let mut frame = encoder.finish().unwrap();
            assert!(inflate(Compression::Lz4, &frame, usize::MAX) == Ok(content));
            for at in (0..frame.len()).step_by(size_bytes / 60) {
                frame[at] ^= 1;
                assert_eq!(inflate(Compression::Lz4, &frame, usize::MAX), Err(UNREADABLE), "{at}");
                frame[at] ^= 1;
            }
        }
    }
}
