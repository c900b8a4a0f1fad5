//! The two journal files, which take turns, and their replay (redo) at a start.
//!
//! A journal file is overwritten in place, which syncs about twice as fast as a growing file. It is
//! a run of envelopes. The first holds only a random salt, drawn for each turn, and tells the
//! records of this turn from the stale ones behind them. The others:
//!
//! | Bytes | Field |
//! |---|---|
//! | 8 | salt |
//! | 8 | position in the file |
//! | 2 | length of the path |
//! | n | path, relative to the data directory |
//! | the rest | what the file holds there |

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytes::Buf;
use esker_host::Random;
use esker_host::disk::{Disk, File, Readable, is_unreadable};
use esker_host::rig::planted;
use esker_types::envelope::{Format, FormatError, OVERHEAD_BYTES, skip};

use super::failed::leave_marker;
use super::tracked::TrackedFile;
use crate::files::{if_exists, open_if_exists};
use crate::unreadable::{note_journal_loss, note_journal_loss_in_all};

const RECORD: Format = Format { magic: *b"EJNL", version: 1 };
const NAMES: [&str; 2] = ["journal-0", "journal-1"];
/// A journal file is full past this size. It is small in tests, so that they fill it.
const JOURNAL_FILE_BYTES: u64 = if cfg!(test) { 2 << 10 } else { 16 << 20 };
/// Zeros are laid ahead of the records in steps of this size.
const STEP_BYTES: u64 = JOURNAL_FILE_BYTES / 64;
/// What one round may stage.
const STAGED_BYTES_MAX: usize = 4 << 20;

pub(super) struct Redo {
    /// The first is the one in use.
    journal_files: [Arc<dyn File>; 2],
    salt: [u8; 8],
    position: u64,
    staged: Vec<u8>,
    /// The files that the journal file in use has records for.
    covered: BTreeSet<PathBuf>,
    other_is_free: bool,
    /// The files that the other journal file has records for, if syncing them has failed in a way
    /// that can be retried.
    syncs_to_retry: Option<BTreeSet<PathBuf>>,
    failed: bool,
}

impl Redo {
    pub fn recover(disk: &dyn Disk, random: &Random, root: &Path) -> io::Result<Redo> {
        let open = |name: &str| {
            let path = root.join(name);
            open_if_exists(disk, &path)?.map_or_else(|| disk.create(&path), Ok)
        };
        let mut journal_files = [open(NAMES[0])?, open(NAMES[1])?];
        let contents = [Readable::of(&*journal_files[0])?, Readable::of(&*journal_files[1])?];
        for (content, name) in contents.iter().zip(NAMES) {
            if let Err(error @ FormatError::Newer { .. }) = RECORD.open(&content.bytes) {
                return Err(error.at(&root.join(name)));
            }
        }
        disk.sync_directory(root)?;
        let mut redone = BTreeSet::new();
        for (content, name) in contents.iter().zip(NAMES) {
            if !planted("journal-not-replayed") && !replay(disk, root, content, None, &mut redone)?
            {
                let path = root.join(name);
                tracing::error!(
                    "the disk can't read all of {}: logs may lack writes",
                    path.display()
                );
                note_journal_loss_in_all(disk, root)?;
            }
        }
        sync_paths(disk, &redone)?;
        for ((journal_file, content), name) in journal_files.iter_mut().zip(&contents).zip(NAMES) {
            if !content.gaps.is_empty() {
                disk.remove(&root.join(name))?;
                *journal_file = disk.create(&root.join(name))?;
                disk.sync_directory(root)?;
            } else if journal_file.size_bytes() > 0 {
                journal_file.write_at(&mut [IoSlice::new(&[0; 4])], 0)?;
                journal_file.sync()?;
            }
        }
        let (salt, staged, covered) = (random.u64().to_be_bytes(), Vec::new(), BTreeSet::new());
        Ok(Redo {
            journal_files,
            salt,
            position: 0,
            staged,
            covered,
            other_is_free: true,
            syncs_to_retry: None,
            failed: false,
        })
    }

    /// Copies `range` of `file` into the next commit. Returns `false` if it can't.
    pub fn stage(&mut self, root: &Path, file: &TrackedFile, range: Range<u64>) -> bool {
        if self.failed
            || self.position >= JOURNAL_FILE_BYTES
            || self.staged.len() >= STAGED_BYTES_MAX
        {
            return false;
        }
        let Ok(path) = file.path.strip_prefix(root) else { return false };
        let mut data = vec![0; (range.end - range.start) as usize];
        if file.file.read_at(&mut data, range.start).is_err() {
            return false;
        }
        if self.position == 0 && self.staged.is_empty() {
            RECORD.wrap(&[&self.salt], &mut self.staged);
        }
        let path = path.as_os_str().as_bytes();
        let (position, length) = (range.start.to_be_bytes(), (path.len() as u16).to_be_bytes());
        RECORD.wrap(&[&self.salt, &position, &length, path, &data], &mut self.staged);
        if !self.covered.contains(&file.path) {
            self.covered.insert(file.path.clone());
        }
        true
    }

    pub fn commit(&mut self) -> io::Result<()> {
        let (journal_file, end) =
            (&self.journal_files[0], self.position + self.staged.len() as u64);
        if end > journal_file.size_bytes() {
            self.staged.resize(self.staged.len() + STEP_BYTES as usize, 0);
        }
        let written = journal_file.write_at(&mut [IoSlice::new(&self.staged)], self.position);
        self.staged.clear();
        // On a full disk, the next commit tries the same place.
        written?;
        self.position = end;
        journal_file.sync().inspect_err(|error| {
            tracing::error!(%error, "can't sync the journal: small writes will be slow until a restart");
            self.failed = true;
        })
    }

    /// Moves to the other journal file if this one is full and the other is free. Returns the files
    /// to sync before [`Redo::free_other_file`].
    pub fn rotate(&mut self, random: &Random) -> Option<BTreeSet<PathBuf>> {
        if self.syncs_to_retry.is_some() {
            return self.syncs_to_retry.take();
        }
        if self.position < JOURNAL_FILE_BYTES || !self.other_is_free {
            return None;
        }
        Some(self.switch_files(random).1)
    }

    /// Takes the other journal file out of use until [`Redo::free_other_file`], if it is free.
    pub fn reserve_other_file(&mut self) -> Option<Arc<dyn File>> {
        std::mem::take(&mut self.other_is_free).then(|| self.journal_files[1].clone())
    }

    /// Moves to the other journal file, which must be free or reserved. Returns the one that was in
    /// use, and the files to sync before [`Redo::free_other_file`].
    pub fn switch_files(&mut self, random: &Random) -> (Arc<dyn File>, BTreeSet<PathBuf>) {
        self.journal_files.swap(0, 1);
        self.salt = random.u64().to_be_bytes();
        self.position = 0;
        self.other_is_free = false;
        (self.journal_files[1].clone(), std::mem::take(&mut self.covered))
    }

    pub fn files(&self) -> [Arc<dyn File>; 2] {
        self.journal_files.clone()
    }

    pub fn free_other_file(&mut self) {
        self.other_is_free = true;
    }

    pub fn take_syncs_to_retry(&mut self) -> Option<BTreeSet<PathBuf>> {
        self.syncs_to_retry.take()
    }

    /// Makes the next [`Redo::rotate`] return the same files again.
    pub fn retry_later(&mut self, covered: BTreeSet<PathBuf>) {
        self.syncs_to_retry = Some(covered);
    }
}

/// Writes again what `journal_files` have for the file at `path`.
pub(super) fn replay_into(
    disk: &dyn Disk,
    root: &Path,
    journal_files: &[Arc<dyn File>],
    path: &Path,
) -> io::Result<()> {
    journal_files.iter().try_for_each(|file| {
        replay(disk, root, &Readable::of(&**file)?, Some(path), &mut BTreeSet::new()).map(drop)
    })
}

/// Writes the records of one journal file again, or `only` those for one file. Returns whether the disk
/// could read them all.
fn replay(
    disk: &dyn Disk,
    root: &Path,
    journal_file: &Readable,
    only: Option<&Path>,
    redone: &mut BTreeSet<PathBuf>,
) -> io::Result<bool> {
    let Ok((salt, mut rest)) = RECORD.open(&journal_file.bytes) else {
        return Ok(gap_in_record(journal_file, &journal_file.bytes).is_none());
    };
    let mut is_whole = true;
    loop {
        let Some((body, next)) = open_salted(rest, salt) else {
            let Some(gap) = gap_in_record(journal_file, rest) else { return Ok(is_whole) };
            is_whole = false;
            // No producer knows the salt, so no bytes inside a record can be mistaken for the next
            // record.
            let mut tails =
                (gap.end..journal_file.bytes.len()).map(|start| &journal_file.bytes[start..]);
            rest = tails.find(|tail| open_salted(tail, salt).is_some()).unwrap_or_default();
            continue;
        };
        let Some((path, position, data)) = parse(body) else { return Ok(is_whole) };
        let path = root.join(path);
        // A file's name is durable before its first record, so one that is missing was removed.
        if only.is_none_or(|only| only == path)
            && let Some(file) = open_if_exists(disk, &path)?
        {
            match file.write_at(&mut [IoSlice::new(data)], position) {
                // To write a part of a sector, the kernel has to read it.
                Err(error) if is_unreadable(&error) => {
                    note_journal_loss(disk, path.parent().unwrap_or(root))?;
                }
                written => written?,
            }
        }
        redone.insert(path);
        rest = next;
    }
}

/// If `bytes` start with a whole record of this turn: its body after the salt, and what follows it.
fn open_salted<'a>(bytes: &'a [u8], salt: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    // The salt comes first, so that a search spends no checksum on other bytes.
    bytes.get(OVERHEAD_BYTES - 4..)?.strip_prefix(salt)?;
    let (body, next) = RECORD.open(bytes).ok()?;
    Some((body.strip_prefix(salt)?, next))
}

/// The first unreadable part of the record that would begin at `rest`, a tail of `journal_file`.
fn gap_in_record<'a>(journal_file: &'a Readable, rest: &[u8]) -> Option<&'a Range<usize>> {
    let start = journal_file.bytes.len() - rest.len();
    let end = match skip(rest).filter(|_| rest.starts_with(&RECORD.magic)) {
        Some(next) => journal_file.bytes.len() - next.len(),
        None => start + OVERHEAD_BYTES,
    };
    journal_file.gaps.iter().find(|gap| gap.start < end && start < gap.end)
}

fn parse(mut body: &[u8]) -> Option<(&Path, u64, &[u8])> {
    let (position, length) = (body.try_get_u64().ok()?, body.try_get_u16().ok()?);
    let (path, data) = body.split_at_checked(length.into())?;
    let path = Path::new(OsStr::from_bytes(path));
    let inside = path.components().all(|part| matches!(part, Component::Normal(_)));
    inside.then_some((path, position, data))
}

/// A removal is synced too, or a power cut could bring the file back without what the journal held.
pub(super) fn sync_paths(disk: &dyn Disk, paths: &BTreeSet<PathBuf>) -> io::Result<()> {
    paths.iter().try_for_each(|path| match open_if_exists(disk, path)? {
        Some(file) => file.sync().inspect_err(|_| leave_marker(disk, path)),
        None => if_exists(disk.sync_directory(path.parent().unwrap_or(path))).map(drop),
    })
}
