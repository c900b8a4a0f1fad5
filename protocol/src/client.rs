//! The client's side of an exchange.

use bytes::Bytes;
use kafka_protocol::messages::{RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request, StrBytes};

use crate::{ProtocolError, wire};

/// The whole frame, with its length prefix.
pub fn encode_request<T: Request>(
    request: &T,
    version: i16,
    correlation_id: i32,
    client_id: &str,
) -> Result<Bytes, ProtocolError> {
    let header = RequestHeader::default()
        .with_request_api_key(T::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(StrBytes::from_string(client_id.to_owned())));
    wire::frame((&header, T::header_version(version)), (request, version))
}

/// The correlation id and the answer to a `T`, from a frame that has lost its length prefix.
///
/// Array lengths in the response are trusted, so a server must not use this to read from its peers.
pub fn decode_response<T: Request>(
    mut frame: Bytes,
    version: i16,
) -> Result<(i32, T::Response), ProtocolError> {
    let header = ResponseHeader::decode(&mut frame, T::Response::header_version(version));
    let correlation_id = header.map_err(ProtocolError::malformed)?.correlation_id;
    let response = T::Response::decode(&mut frame, version).map_err(ProtocolError::malformed)?;
    Ok((correlation_id, response))
}
