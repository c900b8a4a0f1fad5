//! The codecs that a batch's records may be compressed with.

use std::borrow::Cow;
use std::io::{self, Read, Write};

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::InvalidBatch;

/// 128 MiB, which zstd's highest level asks for and its stock decoder accepts.
const ZSTD_WINDOW_LOG_MAX: u32 = 27;
/// Up to this level zstd's window is at most 4 MiB. Higher levels are held to that window, because
/// their tables grow with it: level 22 would take over 600 MiB for a large batch.
const ZSTD_MODEST_LEVEL_MAX: i32 = 16;
const ZSTD_MODEST_WINDOW_LOG: u32 = 22;
const LZ4_MAGIC: &[u8] = b"\x04\x22\x4d\x18";
const LZ4_INDEPENDENT_BLOCKS: u8 = 1 << 5;
/// Two version numbers follow it, and then blocks that each have their length in front.
const XERIAL_MAGIC: &[u8] = b"\x82SNAPPY\0";
const XERIAL_HEADER_BYTES: usize = 16;
/// Snappy's densest instruction spends 3 bytes on 64.
const SNAPPY_RATIO_MAX: usize = 22;

const UNREADABLE: InvalidBatch = InvalidBatch::InvalidRecord("the records cannot be decompressed");

/// Numbered as in a batch's attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    pub const ALL: [Compression; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_id(id: i16) -> Result<Compression, InvalidBatch> {
        Self::ALL.get(id as usize).copied().ok_or(InvalidBatch::UnsupportedCompression(id))
    }

    pub(super) fn inflate(
        self,
        bytes: &[u8],
        size_bytes_max: usize,
    ) -> Result<Cow<'_, [u8]>, InvalidBatch> {
        let mut inflated = Inflated { bytes: Vec::new(), size_bytes_max };
        match self {
            Self::None => return Ok(Cow::Borrowed(bytes)),
            Self::Gzip => inflated.read(flate2::bufread::MultiGzDecoder::new(bytes))?,
            Self::Snappy => inflated.snappy(bytes)?,
            Self::Lz4 => inflated.lz4(bytes)?,
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(bytes).or(Err(UNREADABLE))?;
                decoder.window_log_max(ZSTD_WINDOW_LOG_MAX).or(Err(UNREADABLE))?;
                inflated.read(decoder)?;
            }
        }
        Ok(Cow::Owned(inflated.bytes))
    }

    /// Appends `bytes`, compressed at the default level, to `out`.
    pub(super) fn deflate(self, bytes: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        self.deflate_at(Levels::DEFAULT, bytes, out)
    }

    pub(super) fn deflate_at(
        self,
        levels: Levels,
        bytes: &[u8],
        mut out: impl Write,
    ) -> io::Result<()> {
        match self {
            Self::None => out.write_all(bytes)?,
            Self::Gzip => {
                let level =
                    u32::try_from(levels.gzip).map(|it| flate2::Compression::new(it.min(9)));
                let mut encoder = flate2::write::GzEncoder::new(out, level.unwrap_or_default());
                encoder.write_all(bytes)?;
                encoder.finish()?;
            }
            Self::Snappy => out.write_all(&snap::raw::Encoder::new().compress_vec(bytes)?)?,
            Self::Lz4 => {
                let frame = FrameInfo::new().block_size(BlockSize::Max64KB);
                let mut encoder = FrameEncoder::with_frame_info(frame, out);
                encoder.write_all(bytes)?;
                encoder.finish()?;
            }
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(out, levels.zstd)?;
                // Knowing the size lets zstd shrink its tables for a small batch.
                encoder.set_pledged_src_size(Some(bytes.len() as u64))?;
                if levels.zstd > ZSTD_MODEST_LEVEL_MAX {
                    encoder.window_log(ZSTD_MODEST_WINDOW_LOG)?;
                }
                encoder.write_all(bytes)?;
                encoder.finish()?;
            }
        }
        Ok(())
    }
}

/// How hard the codecs that have levels should try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Levels {
    /// From 1 to 9, or -1 for the default.
    pub gzip: i32,
    pub zstd: i32,
}

impl Levels {
    pub const DEFAULT: Levels = Levels { gzip: -1, zstd: zstd::DEFAULT_COMPRESSION_LEVEL };
}

/// A decoder's output, which stops growing at a limit.
struct Inflated {
    bytes: Vec<u8>,
    size_bytes_max: usize,
}

impl Inflated {
    fn allow(&self, size_bytes: usize) -> Result<(), InvalidBatch> {
        let size_bytes_max = self.size_bytes_max;
        if size_bytes > size_bytes_max {
            return Err(InvalidBatch::TooLarge { size_bytes_max, inflated: true });
        }
        Ok(())
    }

    fn read(&mut self, decoder: impl Read) -> Result<(), InvalidBatch> {
        let mut decoder = decoder.take((self.size_bytes_max as u64).saturating_add(1));
        decoder.read_to_end(&mut self.bytes).or(Err(UNREADABLE))?;
        self.allow(self.bytes.len())
    }

    /// Java consumers stop for good at linked blocks or a missing end mark, both of which this
    /// decoder would let through.
    fn lz4(&mut self, frame: &[u8]) -> Result<(), InvalidBatch> {
        let flags = frame.strip_prefix(LZ4_MAGIC).and_then(<[u8]>::first).ok_or(UNREADABLE)?;
        if flags & LZ4_INDEPENDENT_BLOCKS == 0 {
            return Err(UNREADABLE);
        }
        let impossible_block: &[u8] = &[0xff; 4];
        self.read(FrameDecoder::new(frame.chain(impossible_block)))
    }

    /// Java writes xerial's framing, and most other clients one raw block.
    fn snappy(&mut self, bytes: &[u8]) -> Result<(), InvalidBatch> {
        if !bytes.starts_with(XERIAL_MAGIC) {
            return self.snappy_block(bytes);
        }
        let mut blocks = bytes.get(XERIAL_HEADER_BYTES..).ok_or(UNREADABLE)?;
        while !blocks.is_empty() {
            let length = bytes::Buf::try_get_u32(&mut blocks).or(Err(UNREADABLE))?;
            self.snappy_block(blocks.split_off(..length as usize).ok_or(UNREADABLE)?)?;
        }
        Ok(())
    }

    fn snappy_block(&mut self, block: &[u8]) -> Result<(), InvalidBatch> {
        let claimed_bytes = snap::raw::decompress_len(block).or(Err(UNREADABLE))?;
        if claimed_bytes / SNAPPY_RATIO_MAX > block.len() {
            return Err(UNREADABLE);
        }
        let start = self.bytes.len();
        self.allow(start + claimed_bytes)?;
        self.bytes.resize(start + claimed_bytes, 0);
        snap::raw::Decoder::new()
            .decompress(block, &mut self.bytes[start..])
            .or(Err(UNREADABLE))?;
        Ok(())
    }
}
