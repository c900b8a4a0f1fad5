//! The response that fails a whole request.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::*;

use crate::admin;
use crate::groups::responses::{join_error, sync_error};
use crate::groups::{consumers, describe, offset_fetch, offsets};
use crate::message::request::{Request, Response};
use crate::message::transaction::Staging;
use crate::queues::members;

impl Request {
    /// The response that fails all of this request with `error`.
    pub fn error_response(&self, version: i16, error: ResponseError) -> Response {
        let code = error.code();
        match self {
            Self::JoinGroup(request) => join_error(version, &request.member_id, error).into(),
            Self::SyncGroup(_) => sync_error(error).into(),
            Self::Heartbeat(_) => HeartbeatResponse::default().with_error_code(code).into(),
            Self::LeaveGroup(_) => LeaveGroupResponse::default().with_error_code(code).into(),
            Self::Mark(..) | Self::Rewind(..) | Self::Transaction(_) => {
                Response::Transaction(Err(error))
            }
            Self::OffsetCommit(request) | Self::Stage(Staging { commit: request, .. }) => {
                offsets::commit_response(request, |_, _| code).into()
            }
            Self::OffsetFetch(request) => {
                offset_fetch::fetch_response(request, version, Err(error), |_| Ok(())).into()
            }
            Self::OffsetDelete(_) => OffsetDeleteResponse::default().with_error_code(code).into(),
            Self::ListGroups(_) => ListGroupsResponse::default().with_error_code(code).into(),
            Self::DescribeGroups(request) => describe::describe_error(request, error).into(),
            Self::DeleteGroups(request) => admin::delete_response(request, |_| Err(error)).into(),
            Self::Queue(_) => Response::Queue(Err(error)),
            Self::ShareGroupHeartbeat(_) => members::error_response(error).into(),
            Self::ShareGroupDescribe(request) => members::describe(Err(error), request).into(),
            Self::ConsumerGroupHeartbeat(_) => consumers::heartbeat::error_response(error).into(),
            Self::ConsumerGroupDescribe(request) => {
                consumers::describe::response(request, |_| Err(error)).into()
            }
        }
    }
}
