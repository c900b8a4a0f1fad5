//! A consumer's side of a fetch session, for one partition.

use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};

use crate::rng;

#[derive(Default)]
pub struct FetchSession {
    id: i32,
    epoch: i32,
    /// The offset that the node has been asked for, and its last answer without the records.
    last: Option<(i64, PartitionData)>,
}

impl FetchSession {
    /// Puts `request` in this session. Mostly it leaves out a partition whose offset has not moved.
    pub fn continue_with(&self, mut request: FetchRequest, position: i64) -> FetchRequest {
        if self.last.as_ref().is_some_and(|(asked, _)| *asked == position) && rng::chance(80) {
            request.topics.clear();
        }
        request.with_session_id(self.id).with_session_epoch(self.epoch)
    }

    /// The partition's answer. A response that leaves it out says that the last one still holds.
    pub fn answer(&mut self, mut response: FetchResponse, position: i64) -> PartitionData {
        assert_eq!(response.error_code, 0, "a fetch session has failed");
        assert_ne!(response.session_id, 0, "a fetch session was refused");
        let news = response.responses.pop().and_then(|mut topic| topic.partitions.pop());
        let known = self.last.take().map(|(_, known)| known).filter(|it| it.error_code == 0);
        let answer = news.or(known).expect("a response leaves out a partition that has news");
        (self.id, self.epoch) = (response.session_id, self.epoch + 1);
        self.last = Some((position, answer.clone().with_records(None)));
        answer
    }
}
