//! Reading around sectors that the disk can't read, and writing over them.

use std::io::{self, IoSlice};
use std::ops::Range;

use rustix::io::Errno;

use super::File;
use crate::rig::planted;

/// A file system reads, and fails to read, in blocks of this size.
const BLOCK_BYTES: u64 = 4096;

/// Whether the device or the file system could not produce the stored bytes.
pub fn is_unreadable(error: &io::Error) -> bool {
    let errors = [Errno::IO, Errno::NODATA, Errno::ILSEQ, Errno::BADMSG, Errno::UCLEAN];
    Errno::from_io_error(error).is_some_and(|errno| errors.contains(&errno))
        && !planted("read-error-not-repaired")
}

/// A copy of all that can be read of a file.
pub struct Readable {
    /// The whole file, with zeros in the place of `gaps`.
    pub bytes: Vec<u8>,
    /// The blocks that can't be read, in order.
    pub gaps: Vec<Range<usize>>,
}

impl Readable {
    pub fn of(file: &dyn File) -> io::Result<Readable> {
        let (mut bytes, mut gaps) = (vec![0; file.size_bytes() as usize], Vec::new());
        if try_read(file, &mut bytes, 0)? {
            return Ok(Readable { bytes, gaps });
        }
        for (number, block) in bytes.chunks_mut(BLOCK_BYTES as usize).enumerate() {
            let start = number * BLOCK_BYTES as usize;
            if !try_read(file, block, start as u64)? {
                block.fill(0);
                gaps.push(start..start + block.len());
            }
        }
        Ok(Readable { bytes, gaps })
    }
}

/// Returns whether the bytes were readable.
fn try_read(file: &dyn File, buffer: &mut [u8], position: u64) -> io::Result<bool> {
    match file.read_at(buffer, position) {
        Err(error) if is_unreadable(&error) => Ok(false),
        read => read.map(|()| true),
    }
}

/// Writes `bytes` over a place that may be unreadable.
///
/// To change a part of a block, the kernel first reads the block. So an unreadable block at either
/// end is first filled with zeros, and the rest of it then fails its checksums until that is
/// written again too. This can lengthen the file, so nothing may append to it meanwhile.
pub fn overwrite(file: &dyn File, bytes: &[u8], position: u64) -> io::Result<()> {
    let write = |bytes: &[u8], position| file.write_at(&mut [IoSlice::new(bytes)], position);
    match write(bytes, position) {
        Err(error) if is_unreadable(&error) => {}
        written => return written,
    }
    let last_byte = position + bytes.len().saturating_sub(1) as u64;
    for block in [position, last_byte].map(|byte| byte - byte % BLOCK_BYTES) {
        let size_bytes = file.size_bytes().saturating_sub(block).min(BLOCK_BYTES);
        if !try_read(file, &mut vec![0; size_bytes as usize], block)? {
            write(&[0; BLOCK_BYTES as usize], block)?;
        }
    }
    write(bytes, position)
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use bytes::Bytes;

    use super::*;
    use crate::disk::{Descriptor, Disk, MemoryDisk};

    /// Like Linux, it reads a block before it changes a part of it.
    struct Blocks(Arc<dyn File>);

    impl File for Blocks {
        fn write_at(&self, parts: &mut [IoSlice<'_>], position: u64) -> io::Result<()> {
            for edge in [position, position + parts[0].len() as u64] {
                if edge % BLOCK_BYTES != 0 {
                    self.read_at(&mut [0; BLOCK_BYTES as usize], edge - edge % BLOCK_BYTES)?;
                }
            }
            self.0.write_at(parts, position)
        }

        fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<()> {
            self.0.read_at(buffer, position)
        }

        fn map(&self, range: Range<u64>) -> io::Result<Bytes> {
            self.0.map(range)
        }

        fn size_bytes(&self) -> u64 {
            self.0.size_bytes()
        }

        fn sync(&self) -> io::Result<()> {
            self.0.sync()
        }

        fn write_behind(&self, _: Range<u64>) {}

        fn descriptor(&self) -> Option<Arc<Descriptor>> {
            None
        }
    }

    #[test]
    fn a_part_of_an_unreadable_block_can_be_overwritten() {
        let (disk, path) = (MemoryDisk::default(), Path::new("/file"));
        let file = Blocks(disk.create(path).unwrap());
        overwrite(&file, &[1; 3 * 4096], 0).unwrap();
        disk.make_unreadable(path, 8000);
        let Readable { gaps, .. } = Readable::of(&file).unwrap();
        assert_eq!((gaps.len(), &gaps[0]), (1, &(4096..8192)));

        overwrite(&file, &[2; 200], 4000).unwrap();
        let expected = [vec![1; 4000], vec![2; 200], vec![0; 8192 - 4200], vec![1; 4096]];
        assert_eq!(file.map(0..3 * 4096).unwrap(), expected.concat());
    }
}
