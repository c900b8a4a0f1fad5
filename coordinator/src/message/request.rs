//! The Kafka requests that a coordinator serves, and their responses.

use bytes::BytesMut;
use esker_types::{Offset, PartitionId};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Encodable;

use super::queue::{QueueRequest, QueueResult};
use super::transaction::{Staging, TransactionRequest, TransactionResult};
use esker_coordinator_state::transaction::TransactionMarker;

macro_rules! messages {
    ($($name:ident($request:ty) -> $response:ty,)*) => {
        /// A request that names several groups must hold only those of one shard.
        #[derive(Clone, Debug)]
        pub enum Request {
            $($name($request),)*
            /// Stages a transaction's offsets. The response is that of an OffsetCommit.
            Stage(Staging),
            /// A transaction marker, which commits or aborts the offsets that the transaction has
            /// staged for a group.
            Mark(String, TransactionMarker),
            /// Moves every group and queue that is beyond this offset of the partition back to it.
            Rewind(PartitionId, Offset),
            Transaction(TransactionRequest),
            Queue(QueueRequest),
        }

        /// Valid to encode at the version of its request.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Response {
            $($name($response),)*
            /// This also answers `Request::Mark` and `Request::Rewind`.
            Transaction(TransactionResult),
            Queue(QueueResult),
        }

        impl Response {
            pub fn encode(&self, out: &mut BytesMut, version: i16) -> anyhow::Result<()> {
                match self {
                    $(Self::$name(response) => response.encode(out, version),)*
                    Self::Transaction(_) | Self::Queue(_) => Ok(()),
                }
            }
        }

        $(
            impl From<$request> for Request {
                fn from(request: $request) -> Self {
                    Self::$name(request)
                }
            }

            impl From<$response> for Response {
                fn from(response: $response) -> Self {
                    Self::$name(response)
                }
            }

            impl TryFrom<Response> for $response {
                type Error = Response;

                fn try_from(response: Response) -> Result<Self, Response> {
                    match response {
                        Response::$name(response) => Ok(response),
                        other => Err(other),
                    }
                }
            }
        )*
    };
}

messages! {
    JoinGroup(JoinGroupRequest) -> JoinGroupResponse,
    SyncGroup(SyncGroupRequest) -> SyncGroupResponse,
    Heartbeat(HeartbeatRequest) -> HeartbeatResponse,
    LeaveGroup(LeaveGroupRequest) -> LeaveGroupResponse,
    OffsetCommit(OffsetCommitRequest) -> OffsetCommitResponse,
    OffsetFetch(OffsetFetchRequest) -> OffsetFetchResponse,
    OffsetDelete(OffsetDeleteRequest) -> OffsetDeleteResponse,
    ListGroups(ListGroupsRequest) -> ListGroupsResponse,
    DescribeGroups(DescribeGroupsRequest) -> DescribeGroupsResponse,
    DeleteGroups(DeleteGroupsRequest) -> DeleteGroupsResponse,
    ConsumerGroupHeartbeat(ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse,
    ConsumerGroupDescribe(ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse,
    ShareGroupHeartbeat(ShareGroupHeartbeatRequest) -> ShareGroupHeartbeatResponse,
    ShareGroupDescribe(ShareGroupDescribeRequest) -> ShareGroupDescribeResponse,
}
