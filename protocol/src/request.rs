//! A request, with its header read and its body not yet.

use bytes::{Buf, Bytes};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::{self, StrBytes};

use crate::{ProtocolError, Responder, SERVED, shape, share, wire};

/// The protocol defines no tagged field for a header.
const HEADER_TAGS_MAX: usize = 1024;

/// A request of a served API and version. Every string taken from it keeps its whole frame in
/// memory, so copy those that are kept for long.
#[derive(Clone, Debug)]
pub struct Request {
    pub key: ApiKey,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: Option<StrBytes>,
    header_tags: usize,
    body: Bytes,
}

impl Request {
    /// Reads the header of a frame that has lost its length prefix.
    pub fn parse(mut frame: Bytes) -> Result<Request, ProtocolError> {
        let rest = &mut &frame[..];
        let (key, version) = (rest.try_get_i16()?, rest.try_get_i16()?);
        let correlation_id = rest.try_get_i32()?;
        let served = SERVED.iter().find(|served| served.key as i16 == key);
        let served = served.ok_or(ProtocolError::UnsupportedApi(key))?;
        let key = served.key;
        if !served.accepts(version) {
            return Err(ProtocolError::UnsupportedVersion { key, version, correlation_id });
        }

        let client_id = match usize::try_from(rest.try_get_i16()?) {
            Ok(length) => {
                let text = StrBytes::from_utf8(frame.slice_ref(wire::take(rest, length)?));
                Some(text.map_err(|_| ProtocolError::malformed("the client id is not UTF-8"))?)
            }
            Err(_) => None,
        };
        let header_tags =
            if wire::is_flexible(key, version) { wire::take_varint(rest)? } else { 0 };
        if header_tags > HEADER_TAGS_MAX {
            return Err(ProtocolError::malformed("the header has too many tagged fields"));
        }
        for _ in 0..header_tags {
            wire::take_tagged(rest)?;
        }
        frame.advance(frame.len() - rest.len());
        let body = share::downgrade(key, version, frame)?;
        Ok(Request { key, version, correlation_id, client_id, header_tags, body })
    }

    /// Counts the array elements and tagged fields, without decoding them. The time that this takes
    /// is bounded by `elements_max`.
    pub fn count_elements(&self, elements_max: usize) -> Result<usize, ProtocolError> {
        shape::count(self.key, self.version, self.header_tags, &self.body, elements_max)
    }

    /// Decodes the body, unless the request has more than `elements_max` array elements and tagged
    /// fields in all. Like Kafka, overlooks bytes after the body, which some clients send.
    pub fn body<T: protocol::Request>(&self, elements_max: usize) -> Result<T, ProtocolError> {
        if T::KEY != self.key as i16 {
            return Err(ProtocolError::malformed("it was read as another API's request"));
        }
        self.count_elements(elements_max)?;
        T::decode(&mut self.body.clone(), share::known_version(self.key, self.version))
            .map_err(ProtocolError::malformed)
    }

    pub fn responder(&self) -> Responder {
        Responder { key: self.key, version: self.version, correlation_id: self.correlation_id }
    }
}
