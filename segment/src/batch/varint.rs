//! The zigzag varints inside records, and the byte strings whose lengths they give.
//!
//! Readers advance the slice they are given, and return `None` for anything malformed.

const LONG_BYTES_MAX: usize = 10;
const INT_BYTES_MAX: usize = 5;

#[inline(always)]
fn take(bytes: &mut &[u8], size_bytes_max: usize) -> Option<i64> {
    // Nearly every length and delta fits in two bytes, which need no loop.
    let (zigzag, rest) = match **bytes {
        [low @ ..0x80, ref rest @ ..] => (u64::from(low), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => {
            let last = bytes.iter().take(size_bytes_max).position(|&byte| byte < 0x80)?;
            let (digits, rest) = bytes.split_at(last + 1);
            (digits.iter().rfold(0, |value, &byte| value << 7 | u64::from(byte & 0x7f)), rest)
        }
    };
    *bytes = rest;
    Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline(always)]
pub fn take_long(bytes: &mut &[u8]) -> Option<i64> {
    take(bytes, LONG_BYTES_MAX)
}

#[inline(always)]
pub fn take_int(bytes: &mut &[u8]) -> Option<i32> {
    take(bytes, INT_BYTES_MAX)?.try_into().ok()
}

/// A byte string. Any negative length stands for null, as in Kafka.
#[inline(always)]
pub fn take_nullable<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match usize::try_from(take_int(bytes)?) {
        Ok(length) => bytes.split_off(..length).map(Some),
        Err(_) => Some(None),
    }
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

pub fn put(out: &mut Vec<u8>, value: i64) {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

pub fn size(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

pub fn put_nullable(out: &mut Vec<u8>, bytes: Option<&[u8]>) {
    put(out, bytes.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(bytes.unwrap_or_default());
}

pub fn size_nullable(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| size(bytes.len() as i64) + bytes.len())
}
