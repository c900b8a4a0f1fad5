//! What a fuzzer can't do by itself: keep the parts of an input apart, and get checksums right.

use esker_segment::batch::{self, Builder, Compression, Header};
use esker_types::{Offset, envelope};

const SEPARATOR: &[u8] = b"<<>>";
const MARKER_MAGIC: u8 = 0xE5;

pub fn join<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>) -> Vec<u8> {
    parts.into_iter().map(|part| part.as_ref().to_vec()).collect::<Vec<_>>().join(SEPARATOR)
}

/// The reverse of [`join`], with each part sealed. There is always one.
pub fn parts(mut input: &[u8]) -> Vec<Vec<u8>> {
    let mut parts = Vec::new();
    while let Some(end) = input.windows(SEPARATOR.len()).position(|bytes| bytes == SEPARATOR) {
        parts.push(sealed(&input[..end]));
        input = &input[end + SEPARATOR.len()..];
    }
    parts.push(sealed(input));
    parts
}

/// Corrects the checksum of all that looks like a batch, a marker or an envelope, innermost first.
pub fn sealed(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for start in (0..bytes.len()).rev() {
        let rest = &mut bytes[start..];
        if rest.starts_with(b"E") && rest.iter().take(4).all(u8::is_ascii_uppercase) {
            let Some(after) = envelope::skip(rest).map(<[u8]>::len) else { continue };
            let (summed, sum) = rest.split_at_mut(rest.len() - after - 4);
            sum[..4].copy_from_slice(&crc32fast::hash(summed).to_be_bytes());
        } else if let Some(&magic @ (2 | MARKER_MAGIC)) = rest.get(16) {
            let length = u32::from_be_bytes([rest[8], rest[9], rest[10], rest[11]]) as usize;
            match rest.get_mut(..12 + length) {
                Some(frame) if magic == 2 && Header::parse(frame).is_ok() => batch::reseal(frame),
                Some(frame) if magic == MARKER_MAGIC && frame.len() >= 25 => {
                    let sum = crc32fast::hash(&[&frame[..12], &frame[16..]].concat());
                    frame[12..16].copy_from_slice(&sum.to_be_bytes());
                }
                _ => {}
            }
        }
    }
    bytes
}

/// Two records, stamped 1 and 2 milliseconds after `offset`.
pub fn batch(codec: Compression, offset: i64) -> Vec<u8> {
    let mut builder = Builder::new().compression(codec);
    builder.push(offset + 1, Some(b"key"), Some(b"value value value"), &[]);
    builder.push(offset + 2, None, None, &[(b"name", Some(b"header"))]);
    let mut bytes = builder.finish().to_vec();
    let stamp = batch::stamp(Offset(offset), bytes.len(), 1);
    bytes[..stamp.len()].copy_from_slice(&stamp);
    bytes
}
