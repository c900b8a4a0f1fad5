//! The wrapper around every small stored structure.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | magic |
//! | 2 | format version |
//! | 4 | length of the body |
//! | n | body |
//! | 4 | CRC-32 of everything above |
//!
//! Integers are big-endian. A body is raw bytes, or MessagePack with named fields, so that a later
//! release can add a field with a default and still open what an earlier one wrote.

use std::io;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

const HEAD_BYTES: usize = 10;
/// What an envelope adds to its body.
pub const OVERHEAD_BYTES: usize = HEAD_BYTES + 4;
const LONG_BODY_BYTES: usize = if cfg!(test) { 8 } else { 1 << 30 };

/// One stored format: what it is called, and the newest version that this release reads.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub magic: [u8; 4],
    pub version: u16,
}

/// Why bytes are not the structure that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is cut short")]
    Short,
    #[error("it does not start with the expected magic")]
    Magic,
    #[error("its checksum is wrong")]
    Checksum,
    #[error("it has format version {found} and this release reads up to {known}: upgrade Esker")]
    Newer { found: u16, known: u16 },
    #[error("its content is not understood: {0}")]
    Content(String),
}

impl FormatError {
    /// Converts this to an I/O error that names the file at `path`.
    pub fn at(&self, path: &Path) -> io::Error {
        let kind = match self {
            FormatError::Newer { .. } => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, format!("can't read {}: {self}", path.display()))
    }
}

/// The bytes after the envelope at the front of `bytes`, going by its length field, which is not
/// verified.
pub fn skip(bytes: &[u8]) -> Option<&[u8]> {
    let length = u32::from_be_bytes(*bytes.get(6..)?.first_chunk()?) as usize;
    bytes.get(OVERHEAD_BYTES + length..)
}

impl Format {
    /// Wraps the concatenation of `parts`, and appends it to `out`.
    pub fn wrap(self, parts: &[&[u8]], out: &mut Vec<u8>) {
        let start = out.len();
        let length: usize = parts.iter().map(|part| part.len()).sum();
        out.extend(self.magic);
        out.extend(self.version.to_be_bytes());
        out.extend(u32::try_from(length).expect("bodies are far below 4 GiB").to_be_bytes());
        parts.iter().for_each(|part| out.extend_from_slice(part));
        out.extend(crc32fast::hash(&out[start..]).to_be_bytes());
    }

    /// Checks the envelope at the front of `bytes`. Returns its body, and what follows it.
    pub fn open(self, bytes: &[u8]) -> Result<(&[u8], &[u8]), FormatError> {
        let head = bytes.first_chunk::<HEAD_BYTES>().ok_or(FormatError::Short)?;
        if head[..4] != self.magic {
            return Err(FormatError::Magic);
        }
        let length = u32::from_be_bytes([head[6], head[7], head[8], head[9]]) as usize;
        let (summed, rest) =
            bytes.split_at_checked(HEAD_BYTES + length).ok_or(FormatError::Short)?;
        let (checksum, rest) = rest.split_first_chunk().ok_or(FormatError::Short)?;
        if crc32fast::hash(summed) != u32::from_be_bytes(*checksum) {
            return Err(FormatError::Checksum);
        }
        let found = u16::from_be_bytes([head[4], head[5]]);
        if found > self.version {
            return Err(FormatError::Newer { found, known: self.version });
        }
        Ok((&summed[HEAD_BYTES..], rest))
    }

    /// Wraps `value` as MessagePack.
    pub fn encode<T: Serialize>(self, value: &T) -> Vec<u8> {
        let mut out = Vec::new();
        self.wrap(&[&pack(value)], &mut out);
        out
    }

    /// The reverse of [`Format::encode`]. Returns the value, and what follows its envelope.
    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<(T, &[u8]), FormatError> {
        let (body, rest) = self.open(bytes)?;
        Ok((unpack(body)?, rest))
    }

    /// Like [`Format::encode`], for a value that may exceed the 4 GiB of one envelope. The result is
    /// a run of envelopes, whose bodies make up the value.
    pub fn encode_long<T: Serialize>(self, value: &T) -> Vec<u8> {
        let mut out = Vec::new();
        pack(value).chunks(LONG_BODY_BYTES).for_each(|body| self.wrap(&[body], &mut out));
        out
    }

    /// The reverse of [`Format::encode_long`]. It also reads what [`Format::encode`] has written.
    pub fn decode_long<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, FormatError> {
        let (first, mut rest) = self.open(bytes)?;
        let mut joined = first.to_vec();
        while !rest.is_empty() {
            let (body, next) = self.open(rest)?;
            joined.extend_from_slice(body);
            rest = next;
        }
        unpack(&joined)
    }
}

/// MessagePack with named fields, for a value that something else will checksum.
pub fn pack<T: Serialize>(value: &T) -> Vec<u8> {
    rmp_serde::to_vec_named(value).expect("stored types always serialize")
}

/// The reverse of [`pack`].
pub fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FormatError> {
    rmp_serde::from_slice(bytes).map_err(|error| FormatError::Content(error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_value_spans_envelopes_and_is_refused_if_cut_anywhere() {
        let (format, value) = (Format { magic: *b"TEST", version: 1 }, "abc".repeat(10));
        let bytes = format.encode_long(&value);
        assert_eq!(bytes.len(), pack(&value).len() + 4 * OVERHEAD_BYTES);
        assert_eq!(format.decode_long::<String>(&bytes).unwrap(), value);
        assert_eq!(format.decode_long::<String>(&format.encode(&value)).unwrap(), value);
        for length in 0..bytes.len() {
            assert!(format.decode_long::<String>(&bytes[..length]).is_err(), "{length}");
        }
    }
}
