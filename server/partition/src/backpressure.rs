//! Back-pressure. A queue that is past its backlog limit has every node hold back the producers of its
//! topics. That lapses unless it is repeated, so a coordinator that is lost leaves none behind.

use std::collections::BTreeMap;
use std::time::Duration;

use esker_cluster::{ApiError, PeerCall};
use esker_types::TopicId;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// How long back-pressure lasts unless it is repeated.
pub const BACKPRESSURE_TIME: Duration = Duration::from_secs(3);
/// A producer that is slowed pauses this long after each request.
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TopicBackpressure {
    pub topic: TopicId,
    pub refuses: bool,
}

/// Whether each topic's producers are refused, or only slowed.
type Refusals = BTreeMap<TopicId, bool>;

/// Each shard's topics under back-pressure, and when that lapses.
#[derive(Default)]
pub struct Backpressure(Mutex<BTreeMap<u16, (Instant, Refusals)>>);

impl Backpressure {
    pub fn set(&self, shard: u16, pressured: Vec<TopicBackpressure>) {
        let mut topics = Refusals::new();
        for TopicBackpressure { topic, refuses } in pressured {
            *topics.entry(topic).or_default() |= refuses;
        }
        self.0.lock().insert(shard, (Instant::now() + BACKPRESSURE_TIME, topics));
    }

    /// How long a write to the topic must pause. A refusal has an error code that all clients retry.
    pub fn check(&self, topic: TopicId) -> Result<Duration, ApiError> {
        let all = self.0.lock();
        let held = all
            .values()
            .filter_map(|(until, topics)| topics.get(&topic).filter(|_| Instant::now() < *until));
        let cause = "A queue on this topic is past its queue.backlog.max. Try again later.";
        match held.max() {
            Some(true) => Err(ApiError::new(ResponseError::NotEnoughReplicas, cause)),
            Some(false) => Ok(PAUSE),
            None => Ok(Duration::ZERO),
        }
    }
}

/// Tells a node whose producers the queues of one shard hold back.
#[derive(Serialize, Deserialize)]
pub struct SetBackpressure(pub u16, pub Vec<TopicBackpressure>);

impl PeerCall for SetBackpressure {
    const NAME: &str = "set-holds";
    type Response = ();
}
