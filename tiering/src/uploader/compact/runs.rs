//! An external merge sort. Every call that touches a file blocks.
//!
//! A run is a range of a temporary file, with sorted items in blocks:
//!
//! | Bytes | Part |
//! |---|---|
//! | 4 | the size of the items |
//! | 4 | their CRC-32, which starts from the block's position |
//! | the rest | whole items, each encoded against the item before it in the run |

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Buf;
use esker_host::rig::scaled;
use esker_types::Offset;

use super::workspace::{TemporaryFile, Workspace};

const HEADER_BYTES: usize = 8;
/// A block ends with the item that brings it to this size.
const BLOCK_BYTES: usize = 32 << 10;
/// A merge holds one block of each run in memory.
const MERGED_RUNS_MAX: usize = 256;

pub trait Item: Copy + Default + Ord {
    fn encode(&self, previous: &Self, out: &mut Vec<u8>);
    fn decode(previous: &Self, bytes: &mut &[u8]) -> Option<Self>;
}

impl Item for Offset {
    fn encode(&self, previous: &Offset, out: &mut Vec<u8>) {
        put_varint(out, self.0.wrapping_sub(previous.0) as u64);
    }

    fn decode(previous: &Offset, bytes: &mut &[u8]) -> Option<Offset> {
        Some(Offset(previous.0.wrapping_add(take_varint(bytes)? as i64)))
    }
}

pub fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn checksum(position: u64, items: &[u8]) -> u32 {
    let mut crc = crc32fast::Hasher::new_with_initial(position as u32);
    crc.update(items);
    crc.finalize()
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a temporary file is damaged")
}

#[derive(Clone)]
pub struct Run {
    file: Arc<TemporaryFile>,
    bytes: Range<u64>,
}

/// Appends a run to a file that has no other writer.
pub struct RunWriter<T> {
    file: Arc<TemporaryFile>,
    start: u64,
    items: Vec<u8>,
    previous: T,
}

impl<T: Item> RunWriter<T> {
    pub fn new(file: Arc<TemporaryFile>) -> RunWriter<T> {
        RunWriter { start: file.size_bytes(), file, items: Vec::new(), previous: T::default() }
    }

    pub fn push(&mut self, item: T) -> io::Result<()> {
        item.encode(&self.previous, &mut self.items);
        self.previous = item;
        if self.items.len() >= BLOCK_BYTES { self.write_block() } else { Ok(()) }
    }

    pub fn finish(&mut self) -> io::Result<Run> {
        if !self.items.is_empty() {
            self.write_block()?;
        }
        Ok(Run { file: self.file.clone(), bytes: self.start..self.file.size_bytes() })
    }

    fn write_block(&mut self) -> io::Result<()> {
        let size = (self.items.len() as u32).to_be_bytes();
        let crc = checksum(self.file.size_bytes(), &self.items).to_be_bytes();
        self.file.append(&[&size[..], &crc[..], &self.items[..]].concat())?;
        self.items.clear();
        Ok(())
    }
}

struct RunReader<T> {
    unread: Run,
    items: Vec<u8>,
    decoded_bytes: usize,
    previous: T,
}

impl<T: Item> RunReader<T> {
    fn new(unread: Run) -> RunReader<T> {
        RunReader { unread, items: Vec::new(), decoded_bytes: 0, previous: T::default() }
    }

    fn pop(&mut self) -> io::Result<Option<T>> {
        if self.decoded_bytes == self.items.len() {
            if self.unread.bytes.is_empty() {
                return Ok(None);
            }
            self.read_block()?;
        }
        let mut rest = &self.items[self.decoded_bytes..];
        self.previous = T::decode(&self.previous, &mut rest).ok_or_else(damaged)?;
        self.decoded_bytes = self.items.len() - rest.len();
        Ok(Some(self.previous))
    }

    fn read_block(&mut self) -> io::Result<()> {
        let position = self.unread.bytes.start;
        let mut header = [0_u8; HEADER_BYTES];
        self.unread.file.read(&mut header, position)?;
        let mut fields = &header[..];
        let (size_bytes, crc) = (fields.get_u32() as usize, fields.get_u32());
        if !(1..2 * BLOCK_BYTES).contains(&size_bytes) {
            return Err(damaged());
        }
        let mut items = vec![0; size_bytes];
        self.unread.file.read(&mut items, position + HEADER_BYTES as u64)?;
        if checksum(position, &items) != crc {
            return Err(damaged());
        }
        self.unread.bytes.start += (HEADER_BYTES + size_bytes) as u64;
        self.items = items;
        self.decoded_bytes = 0;
        Ok(())
    }
}

/// The items of several runs, in order. After an error, drop it.
pub struct Merge<T> {
    readers: Vec<RunReader<T>>,
    /// The next item of each reader that has one, with the reader's number.
    heads: BinaryHeap<Reverse<(T, usize)>>,
}

impl<T: Item> Merge<T> {
    pub fn new(runs: Vec<Run>) -> io::Result<Merge<T>> {
        let readers = runs.into_iter().map(RunReader::new).collect();
        let mut merge: Merge<T> = Merge { readers, heads: BinaryHeap::new() };
        for number in 0..merge.readers.len() {
            merge.advance(number)?;
        }
        Ok(merge)
    }

    pub fn peek(&self) -> Option<T> {
        self.heads.peek().map(|Reverse((item, _))| *item)
    }

    pub fn pop(&mut self) -> io::Result<Option<T>> {
        let Some(Reverse((item, number))) = self.heads.pop() else { return Ok(None) };
        self.advance(number)?;
        Ok(Some(item))
    }

    fn advance(&mut self, number: usize) -> io::Result<()> {
        if let Some(item) = self.readers[number].pop()? {
            self.heads.push(Reverse((item, number)));
        }
        Ok(())
    }
}

/// Turns items into few enough runs for one merge. After an error, drop it.
pub struct Sorter<T> {
    workspace: Arc<Workspace>,
    buffer: Vec<T>,
    file: Option<Arc<TemporaryFile>>,
    runs: VecDeque<Run>,
    merging: Option<(Merge<T>, RunWriter<T>)>,
}

impl<T: Item> Sorter<T> {
    pub fn new(workspace: &Arc<Workspace>) -> Sorter<T> {
        let (workspace, runs) = (workspace.clone(), VecDeque::new());
        Sorter { workspace, buffer: Vec::new(), file: None, runs, merging: None }
    }

    /// If so, call [`Sorter::write_run`] before the next push.
    pub fn is_full(&self) -> bool {
        self.buffer.len() >= self.workspace.keys_max
    }

    pub fn push(&mut self, item: T) {
        self.buffer.push(item);
    }

    pub fn write_run(&mut self) -> io::Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let file = match self.file.take() {
            Some(file) => file,
            None => TemporaryFile::create(&self.workspace)?,
        };
        self.file = Some(file.clone());
        self.buffer.sort_unstable();
        let mut writer = RunWriter::new(file);
        self.buffer.drain(..).try_for_each(|item| writer.push(item))?;
        self.runs.push_back(writer.finish()?);
        Ok(())
    }

    /// Does a bounded amount of work, after the last push. Call it until it returns the runs.
    pub fn finish_some(&mut self) -> io::Result<Option<Vec<Run>>> {
        self.write_run()?;
        self.buffer = Vec::new();
        self.file = None;
        let (mut merge, mut writer) = match self.merging.take() {
            Some(merging) => merging,
            None => {
                let runs_max = scaled(MERGED_RUNS_MAX, 3);
                if self.runs.len() <= runs_max {
                    return Ok(Some(std::mem::take(&mut self.runs).into()));
                }
                // As few runs as possible are read twice.
                let count = runs_max.min(self.runs.len() - runs_max + 1);
                let merge = Merge::new(self.runs.drain(..count).collect())?;
                (merge, RunWriter::new(TemporaryFile::create(&self.workspace)?))
            }
        };
        for _ in 0..self.workspace.keys_max {
            let Some(item) = merge.pop()? else {
                self.runs.push_back(writer.finish()?);
                return Ok(None);
            };
            writer.push(item)?;
        }
        self.merging = Some((merge, writer));
        Ok(None)
    }
}
