//! A producer that a partition does not know may start at any sequence, but not out of order.

use esker_client::{Client, Connection};
use esker_segment::batch::Builder;
use esker_tests::{Esker, Process};
use kafka_protocol::ResponseError::{NotLeaderOrFollower, UnknownTopicOrPartition};

use crate::log::{Entry, FOREVER, LONG_AGO_MS, batch, create_topic};
use crate::program::Program;

#[tokio::test]
async fn an_idempotent_librdkafka_producer_outlives_its_topic() {
    let mut node = Esker::new().start().await;
    Process::run(&mut Program::ConfluentKafka.command("recreate", &node.bootstrap(), &["t"]), "")
        .await;
    assert_eq!(node.run(&["consume", "t"]).await, "new 0\nnew 1\nnew 2\n");
    node.assert_quiet();
}

#[tokio::test]
async fn a_batch_does_not_overtake_an_earlier_one_that_was_refused() {
    let mut node = Esker::new().start().await;
    let client = Client::connect(&node.bootstrap()).await.unwrap();
    let connection = Connection::open(&node.bootstrap()).await.unwrap();
    let send = async |producer, sequence| {
        let record = Entry { timestamp_ms: LONG_AGO_MS, value: vec![] };
        let batch = batch(Builder::new().producer(producer, 0, sequence), &[record]);
        let answer = connection.produce("t", 0, -1, batch).await.unwrap().await;
        answer.map_err(|error| error.code().unwrap())
    };
    assert_eq!(send(2, 7).await, Err(UnknownTopicOrPartition));
    assert_eq!(send(3, 7).await, Err(UnknownTopicOrPartition));
    assert_eq!([send(4, 7).await, send(4, 8).await], [Err(UnknownTopicOrPartition); 2]);
    create_topic(&client, "t", 1, &[FOREVER]).await;

    // The first batch of producer 1 was lost on its way to another node.
    assert_eq!([send(1, 1).await, send(1, 2).await], [Err(NotLeaderOrFollower); 2]);
    assert_eq!([send(1, 0).await, send(1, 1).await, send(1, 2).await], [Ok(0), Ok(1), Ok(2)]);
    // Producer 2 retries its refused batch, and producer 3 has given its own up.
    assert_eq!(
        [send(2, 8).await, send(2, 7).await, send(2, 8).await],
        [Err(NotLeaderOrFollower), Ok(3), Ok(4)]
    );
    assert_eq!([send(3, 8).await, send(3, 8).await], [Err(NotLeaderOrFollower), Ok(5)]);
    // Producer 4 has stored its refused batches, and many more, through another node.
    assert_eq!([send(4, 50).await, send(4, 51).await], [Err(NotLeaderOrFollower); 2]);
    assert_eq!([send(4, 50).await, send(4, 51).await], [Ok(6), Ok(7)]);
    node.assert_quiet();
}
