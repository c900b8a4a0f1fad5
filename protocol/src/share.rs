//! Version 2 of ShareFetch and ShareAcknowledge, by which a worker renews its leases.
//!
//! `kafka-protocol` has only version 1. The later requests differ by flags that Esker has no use for:
//! it always keeps to a fetch's limit on records, and finds renewals among the acknowledgements. So
//! those are cut out. This module can go once that crate has the version.

use bytes::Bytes;
use kafka_protocol::messages::ApiKey;

use crate::{ProtocolError, wire};

/// The version in which the crate reads and writes a message.
pub(crate) fn known_version(key: ApiKey, version: i16) -> i16 {
    if matches!(key, ApiKey::ShareFetch | ApiKey::ShareAcknowledge) { 1 } else { version }
}

pub(crate) fn downgrade(key: ApiKey, version: i16, body: Bytes) -> Result<Bytes, ProtocolError> {
    // After the group and the member come some numbers, and then the flags.
    let (numbers_bytes, flags_bytes) = match (key, version) {
        (ApiKey::ShareFetch, 2) => (24, 2),
        (ApiKey::ShareAcknowledge, 2) => (4, 1),
        _ => return Ok(body),
    };
    let rest = &mut &body[..];
    skip_text(rest).and_then(|()| skip_text(rest))?;
    wire::take(rest, numbers_bytes + flags_bytes)?;
    Ok([&body[..body.len() - rest.len() - flags_bytes], rest].concat().into())
}

pub(crate) fn skip_text(bytes: &mut &[u8]) -> Result<(), ProtocolError> {
    let length = wire::take_varint(bytes)?.saturating_sub(1);
    wire::take(bytes, length).map(drop)
}
