//! What the handlers build their responses with.

use bytes::Bytes;
use esker_cluster::ApiError;
use esker_host::network::Chunk;
use esker_protocol::{ProtocolError, Responder};
use futures::future::BoxFuture;
use kafka_protocol::protocol::{Encodable, StrBytes};

/// The bytes to send, or `None` to close the connection.
pub type Reply = BoxFuture<'static, Option<Vec<Chunk>>>;

/// The error code and message of a response.
pub fn error_fields<T>(result: &Result<T, ApiError>) -> (i16, Option<StrBytes>) {
    match result {
        Ok(_) => (0, None),
        Err(ApiError { error, message, .. }) => (error.code(), message.as_deref().map(text)),
    }
}

pub fn text<T: From<StrBytes>>(string: &str) -> T {
    StrBytes::from_string(string.to_owned()).into()
}

pub fn encode(responder: Responder, response: &impl Encodable) -> Option<Vec<Chunk>> {
    chunks_of(responder, responder.encode(response).map(|frame| [frame]))
}

/// What to send for the parts of an encoded frame.
pub(crate) fn chunks_of(
    responder: Responder,
    encoded: Result<impl IntoIterator<Item = Bytes>, ProtocolError>,
) -> Option<Vec<Chunk>> {
    let logged =
        encoded.inspect_err(|error| tracing::error!(api = ?responder.key, "no answer: {error}"));
    Some(logged.ok()?.into_iter().map(Chunk::Memory).collect())
}
