//! The protocol's primitives that are needed outside generated messages.

use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::Encodable;

use crate::ProtocolError;

pub const PREFIX_BYTES: usize = 4;

/// Whether this version has varint lengths and tagged fields.
pub fn is_flexible(key: ApiKey, version: i16) -> bool {
    key.request_header_version(version) >= 2
}

pub fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Result<&'a [u8], ProtocolError> {
    bytes.split_off(..length).ok_or(ProtocolError::Short)
}

pub fn take_varint(bytes: &mut &[u8]) -> Result<usize, ProtocolError> {
    let mut value = 0;
    for shift in [0, 7, 14, 21, 28] {
        let byte = bytes.try_get_u8()?;
        value |= u64::from(byte & 0x7f) << shift;
        if value > u32::MAX.into() {
            break;
        } else if byte < 0x80 {
            return Ok(value as usize);
        }
    }
    Err(ProtocolError::malformed("a varint has more than 32 bits"))
}

/// A tagged field's tag and content.
pub fn take_tagged<'a>(bytes: &mut &'a [u8]) -> Result<(usize, &'a [u8]), ProtocolError> {
    let (tag, length) = (take_varint(bytes)?, take_varint(bytes)?);
    Ok((tag, take(bytes, length)?))
}

pub fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Writes a string's, an array's or a byte string's length, which is `width_bytes` wide in versions
/// that are not flexible. -1 stands for null.
pub fn put_length(out: &mut Vec<u8>, length: i64, width_bytes: usize, flexible: bool) {
    if flexible { put_varint(out, (length + 1) as usize) } else { out.put_int(length, width_bytes) }
}

/// A length prefix, a header and a body, the last two each in its own version.
pub fn frame(
    (header, header_version): (&impl Encodable, i16),
    (body, version): (&impl Encodable, i16),
) -> Result<Bytes, ProtocolError> {
    let length = header.compute_size(header_version).map_err(ProtocolError::unencodable)?
        + body.compute_size(version).map_err(ProtocolError::unencodable)?;
    let prefix = i32::try_from(length).map_err(ProtocolError::unencodable)?;
    let mut out = Vec::with_capacity(PREFIX_BYTES + length);
    out.put_i32(prefix);
    header.encode(&mut out, header_version).map_err(ProtocolError::unencodable)?;
    body.encode(&mut out, version).map_err(ProtocolError::unencodable)?;
    Ok(out.into())
}
