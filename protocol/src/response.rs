//! Frames the answer to a request.

use bytes::{BufMut, Bytes};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ResponseHeader, ShareAcknowledgeResponse};
use kafka_protocol::protocol::Encodable;

use crate::{ProtocolError, api_versions, share, wire};

/// All that must be remembered of a request in order to answer it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Responder {
    pub key: ApiKey,
    pub version: i16,
    pub correlation_id: i32,
}

impl Responder {
    /// The whole frame. Fails if a field is set that this version can neither carry nor ignore.
    pub fn encode<T: Encodable>(self, response: &T) -> Result<Bytes, ProtocolError> {
        let header = ResponseHeader::default().with_correlation_id(self.correlation_id);
        let header_version = self.key.response_header_version(self.version);
        wire::frame(
            (&header, header_version),
            (response, share::known_version(self.key, self.version)),
        )
    }

    /// From version 2, the answer tells how long a lease lasts, after its error message.
    pub fn encode_acknowledged(
        self,
        response: &ShareAcknowledgeResponse,
        lease_ms: i32,
    ) -> Result<Bytes, ProtocolError> {
        let frame = self.encode(response)?;
        if self.version < 2 {
            return Ok(frame);
        }
        // The length, the header, the throttle time and the error code.
        let rest = &mut &frame[wire::PREFIX_BYTES + 5 + 6..];
        share::skip_text(rest)?;
        let mut longer =
            [&frame[..frame.len() - rest.len()], &lease_ms.to_be_bytes(), rest].concat();
        (&mut longer[..]).put_u32(frame.len() as u32);
        Ok(longer.into())
    }
}

impl ProtocolError {
    /// The frame that answers an ApiVersions request of an unknown version: version 0, which every
    /// client reads, with UNSUPPORTED_VERSION and the versions to choose from.
    pub fn reply(&self) -> Option<Bytes> {
        let &Self::UnsupportedVersion { key: key @ ApiKey::ApiVersions, correlation_id, .. } = self
        else {
            return None;
        };
        let response = api_versions().with_error_code(ResponseError::UnsupportedVersion.code());
        Responder { key, version: 0, correlation_id }.encode(&response).ok()
    }
}
