//! Reads a whole segment file with no index, for inspection.

use bytes::Bytes;

use super::frame::{Cursor, Entry, Frame};
use super::header::{FileHeader, HEADER};
use esker_types::envelope::FormatError;

pub struct Scan {
    pub created_ms: i64,
    /// Each entry, with the cursor at which it begins.
    pub entries: Vec<(Cursor, Entry)>,
    pub end: Cursor,
    /// Why the scan ends before the file does.
    pub fault: Option<&'static str>,
}

pub fn scan(file: &Bytes) -> Result<Scan, FormatError> {
    let (FileHeader { start, created_ms }, rest) = HEADER.decode(file)?;
    let end = Cursor::first(start, (file.len() - rest.len()) as u64);
    let mut scan = Scan { created_ms, entries: Vec::new(), end, fault: None };
    while let rest = file.slice(scan.end.byte as usize..)
        && !rest.is_empty()
    {
        match Frame::parse(&rest, scan.end.at).and_then(|frame| frame.verify(&rest).map(|()| frame))
        {
            Ok(frame) => {
                scan.entries
                    .push((scan.end, frame.entry(rest.slice(..frame.size_bytes()), scan.end.at)));
                scan.end = scan.end.after(&frame);
            }
            Err(fault) => return Ok(Scan { fault: Some(fault), ..scan }),
        }
    }
    Ok(scan)
}
