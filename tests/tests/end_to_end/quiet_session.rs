//! A fetch session on an empty partition, which its client never names again.

use esker_client::Connection;
use esker_tests::{Esker, eventually};
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::log::fetch_request;

/// The last version that names topics by name.
const VERSION: i16 = 12;

pub struct QuietSession {
    connection: Connection,
    id: i32,
    epoch: i32,
}

impl QuietSession {
    /// Returns once the node serves partition 0 of `topic`, and has had no news of it for a while.
    pub async fn open(node: &Esker, topic: &str) -> QuietSession {
        let connection = Connection::open(&node.bootstrap()).await.unwrap();
        let (request, mut id) = (fetch_request(topic, 0, 0).with_session_epoch(0), 0);
        eventually("the node serves the partition", async || {
            let response = connection.call_at(VERSION, &request).await.unwrap();
            id = response.session_id;
            response.responses[0].partitions[0].error_code == 0
        })
        .await;
        let mut session = QuietSession { connection, id, epoch: 0 };
        for _ in 0..3 {
            assert_eq!(session.fetch().await, None);
        }
        session
    }

    pub async fn await_news(&mut self) -> PartitionData {
        let mut news = None;
        eventually("the session has news", async || {
            news = self.fetch().await;
            news.is_some()
        })
        .await;
        news.unwrap()
    }

    async fn fetch(&mut self) -> Option<PartitionData> {
        self.epoch += 1;
        let request = FetchRequest::default()
            .with_min_bytes(1)
            .with_max_wait_ms(500)
            .with_session_id(self.id)
            .with_session_epoch(self.epoch);
        let mut response = self.connection.call_at(VERSION, &request).await.unwrap();
        assert_eq!(response.error_code, 0);
        response.responses.pop()?.partitions.pop()
    }
}
