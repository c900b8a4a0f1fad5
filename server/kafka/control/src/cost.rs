//! What a request will cost, estimated before it is decoded.
//!
//! A request's size says little: one byte can be an array element, and ten can ask for a list of
//! all partitions. The estimate is of memory. It stands for time too, since a handler's work grows
//! with the entries that it reads and the rows that it builds.

use bytes::Bytes;
use esker_protocol::{ProtocolError, Request};
use kafka_protocol::messages::{ApiKey, MetadataRequest, OffsetFetchRequest};

use crate::api::metadata;
use crate::broker::Broker;

/// An element's decoded form, what its handler keeps about it, and its row in the response.
const ELEMENT_BYTES: usize = 512;
/// The same, for an element that is answered with all of a topic's or a group's settings.
const SETTINGS_BYTES: usize = 8 << 10;
/// One topic or partition in a Metadata response.
const METADATA_ROW_BYTES: usize = 256;
/// The least for a request whose response grows with what the cluster stores.
const LISTING_BYTES: usize = 4 << 20;

/// A request that costs more is large.
const SMALL_BYTES_MAX: usize = 512 << 10;
/// A request that costs more lets its thread's other tasks run first.
const UNYIELDING_BYTES_MAX: usize = 64 << 10;
/// A longer request is large whatever it holds, because checking or copying its bytes takes long.
const SMALL_FRAME_BYTES_MAX: usize = 16 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// The memory that serving the request takes, besides the request's own buffer.
    pub memory_bytes: usize,
}

impl Cost {
    /// Never fails. A bad request is refused when it is decoded, and costs what that takes.
    pub async fn of(broker: &Broker, frame: &Bytes) -> Cost {
        if frame.len() <= SMALL_FRAME_BYTES_MAX {
            match estimate(broker, frame, SMALL_BYTES_MAX / ELEMENT_BYTES) {
                Err(ProtocolError::TooManyElements { .. }) => {}
                estimated => return Cost { memory_bytes: estimated.unwrap_or(0) },
            }
        }
        let estimating = async { estimate(broker, frame, broker.config.request_elements_max) };
        let estimated = Box::pin(broker.long_work.run(estimating)).await;
        Cost { memory_bytes: estimated.unwrap_or(0).max(SMALL_BYTES_MAX + 1) }
    }

    /// Whether the request needs a share of the node's memory, and would hold up a request thread.
    pub fn is_large(self) -> bool {
        self.memory_bytes > SMALL_BYTES_MAX
    }

    /// Whether a run of such requests would hold up a request thread.
    pub fn must_yield(self) -> bool {
        self.memory_bytes > UNYIELDING_BYTES_MAX
    }
}

fn estimate(broker: &Broker, frame: &Bytes, elements_max: usize) -> Result<usize, ProtocolError> {
    let request = Request::parse(frame.clone())?;
    let elements = request.count_elements(elements_max)?;
    // A request's strings may be copied into its response, and again when that is encoded.
    let copied_bytes = 2 * frame.len();
    let usual_bytes = elements * ELEMENT_BYTES + copied_bytes;
    Ok(match request.key {
        // A JoinGroup waits for the rest of its group, so it must not hold memory that they need.
        // The copy of its metadata counts against the shard's limits instead.
        ApiKey::Produce | ApiKey::JoinGroup => elements * ELEMENT_BYTES,
        ApiKey::Metadata => {
            let body: MetadataRequest = request.body(elements)?;
            usual_bytes + metadata::count_rows(broker, request.version, &body) * METADATA_ROW_BYTES
        }
        ApiKey::OffsetFetch => {
            let body: OffsetFetchRequest = request.body(elements)?;
            if is_listing(&body) { usual_bytes.max(LISTING_BYTES) } else { usual_bytes }
        }
        ApiKey::DescribeConfigs | ApiKey::CreateTopics => elements * SETTINGS_BYTES + copied_bytes,
        ApiKey::DescribeTopicPartitions
        | ApiKey::DescribeLogDirs
        | ApiKey::DescribeProducers
        | ApiKey::ElectLeaders
        | ApiKey::ListPartitionReassignments
        | ApiKey::ListConfigResources
        | ApiKey::ListGroups
        | ApiKey::DescribeGroups
        | ApiKey::ConsumerGroupDescribe
        | ApiKey::ShareGroupDescribe
        | ApiKey::DescribeShareGroupOffsets
        | ApiKey::ListTransactions
        | ApiKey::DescribeTransactions
        | ApiKey::DescribeAcls
        | ApiKey::DeleteAcls
        | ApiKey::DescribeClientQuotas
        | ApiKey::DescribeUserScramCredentials => usual_bytes.max(LISTING_BYTES),
        _ => usual_bytes,
    })
}

/// A consumer names its partitions in its own group, and must not wait behind large requests.
fn is_listing(request: &OffsetFetchRequest) -> bool {
    match request.groups.as_slice() {
        [] => request.topics.is_none(),
        [group] => group.topics.is_none(),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;

    use super::*;

    #[test]
    fn asking_for_all_offsets_of_a_group_is_a_listing_in_every_version() {
        let (request, group) = (OffsetFetchRequest::default, OffsetFetchRequestGroup::default);
        assert!(is_listing(&request().with_topics(None)));
        assert!(is_listing(&request().with_groups(vec![group().with_topics(None)])));
        assert!(is_listing(&request().with_groups(vec![group(), group()])));
        assert!(!is_listing(&request().with_topics(Some(Vec::new()))));
        assert!(!is_listing(&request().with_groups(vec![group().with_topics(Some(Vec::new()))])));
    }
}
