//! The state that Produce and Fetch are served from.

use std::ops::Deref;
use std::sync::Arc;

use esker_kafka_control::Broker;
use tokio::sync::Semaphore;

use crate::fetch::changed_topics::ChangedTopics;
use crate::first_batches::SuspectBatches;

/// A broker, with what only Produce and Fetch need.
pub struct KafkaServer {
    pub(crate) broker: Arc<Broker>,
    /// One permit for each byte that fetch sessions may hold.
    pub(crate) fetch_session_memory: Arc<Semaphore>,
    pub(crate) suspect_batches: SuspectBatches,
    pub(crate) changed_topics: ChangedTopics,
}

impl KafkaServer {
    pub fn new(broker: Arc<Broker>) -> Arc<KafkaServer> {
        let size_bytes = broker.config.memory_bytes_max.min(u32::MAX as usize);
        Arc::new(KafkaServer {
            broker,
            fetch_session_memory: Arc::new(Semaphore::new(size_bytes)),
            suspect_batches: SuspectBatches::default(),
            changed_topics: ChangedTopics::default(),
        })
    }
}

impl Deref for KafkaServer {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}
