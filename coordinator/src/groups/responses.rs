//! The parts of JoinGroup and SyncGroup responses that do not depend on the group.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{JoinGroupResponse, SyncGroupResponse};

use crate::step::Call;
use crate::wire::text;

pub(crate) fn new_member_id(call: Call, instance_id: Option<&str>) -> String {
    let prefix = instance_id.unwrap_or(call.client_id);
    format!("{prefix:.200}-{}", uuid::Uuid::from_u128(call.random))
}

pub(crate) fn join_error(version: i16, id: &str, error: ResponseError) -> JoinGroupResponse {
    JoinGroupResponse::default()
        .with_error_code(error.code())
        .with_generation_id(-1)
        // The name may be null only from version 7.
        .with_protocol_name((version < 7).then(|| text("")))
        .with_member_id(text(id))
}

pub(crate) fn sync_error(error: ResponseError) -> SyncGroupResponse {
    SyncGroupResponse::default().with_error_code(error.code())
}
