//! The codecs that a batch's records may be compressed with, and compressing with them.

use std::io::{self, Write};

use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};

use super::InvalidBatch;

/// Up to this level zstd's window is at most 4 MiB. Higher levels are held to that window, because
/// their tables grow with it: level 22 would take over 600 MiB for a large batch.
const ZSTD_MODEST_LEVEL_MAX: i32 = 16;
const ZSTD_MODEST_WINDOW_LOG: u32 = 22;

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
