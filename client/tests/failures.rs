//! The client against scripted brokers, for failures that a real one cannot be asked to have.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_api_types::operator::{Operation, Outcome, Partition};
use esker_client::{Client, Connection, Error, NewTopic, Producer, Record, text};
use esker_segment::batch;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::list_offsets_response::ListOffsetsTopicResponse;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, CreatePartitionsResponse, CreateTopicsResponse,
    DeleteTopicsResponse, InitProducerIdResponse, ListOffsetsResponse, MetadataResponse,
    ProduceRequest, ProduceResponse, ResponseHeader,
};
use kafka_protocol::protocol::{Decodable, Encodable, decode_request_header_from_buffer};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

/// Two brokers, with one topic "t" of one partition.
#[derive(Default)]
struct Cluster {
    ports: Vec<u16>,
    leader: i32,
    /// Each time the leader gets a request with one of these numbers, it passes leadership on.
    moves_at: Vec<usize>,
    requests: usize,
    records_stored: i32,
    repeats: usize,
    is_kafka: bool,
    /// The changes that have been made. Each is made once, and then its answer is lost.
    changes: Vec<ApiKey>,
}

impl Cluster {
    async fn start(self) -> (Client, Arc<Mutex<Cluster>>) {
        let cluster = Arc::new(Mutex::new(self));
        for node in 0..2 {
            let (listener, cluster) = (listen().await, cluster.clone());
            cluster.lock().ports.push(listener.local_addr().unwrap().port());
            tokio::spawn(async move {
                while let Ok((socket, _)) = listener.accept().await {
                    tokio::spawn(serve(socket, node, cluster.clone()));
                }
            });
        }
        let bootstrap = format!("127.0.0.1:{}", cluster.lock().ports[0]);
        (Client::connect(&bootstrap).await.unwrap(), cluster)
    }

    /// `None` hangs up.
    fn answer(&mut self, node: i32, mut frame: Bytes) -> Option<Bytes> {
        if let Some((id, _)) = Operation::decode(&frame) {
            let led = node == self.leader && !self.moves();
            let partitions =
                Vec::from_iter(led.then(|| Partition { topic: "t".into(), partition: 0 }));
            return (!self.is_kafka).then(|| Outcome::Flushed { partitions }.encode(id));
        }
        let header = decode_request_header_from_buffer(&mut frame).unwrap();
        let (api, version) =
            (ApiKey::try_from(header.request_api_key).unwrap(), header.request_api_version);
        let mut out = Vec::new();
        let head = ResponseHeader::default().with_correlation_id(header.correlation_id);
        head.encode(&mut out, api.response_header_version(version)).unwrap();
        match api {
            ApiKey::ApiVersions => {
                let served = |api: ApiKey| {
                    ApiVersion::default().with_api_key(api as i16).with_max_version(5)
                };
                let served = ApiKey::iter().map(served).collect();
                ApiVersionsResponse::default().with_api_keys(served).encode(&mut out, version)
            }
            ApiKey::Metadata => self.metadata().encode(&mut out, version),
            ApiKey::InitProducerId => InitProducerIdResponse::default().encode(&mut out, version),
            ApiKey::ListOffsets => {
                let topic =
                    ListOffsetsTopicResponse::default().with_partitions(vec![Default::default()]);
                ListOffsetsResponse::default().with_topics(vec![topic]).encode(&mut out, version)
            }
            ApiKey::CreateTopics | ApiKey::CreatePartitions | ApiKey::DeleteTopics
                if !self.changes.contains(&api) =>
            {
                self.changes.push(api);
                return None;
            }
            ApiKey::CreateTopics => {
                let code = ResponseError::TopicAlreadyExists.code();
                let results = vec![CreatableTopicResult::default().with_error_code(code)];
                CreateTopicsResponse::default().with_topics(results).encode(&mut out, version)
            }
            ApiKey::CreatePartitions => {
                let code = ResponseError::InvalidPartitions.code();
                let results = vec![CreatePartitionsTopicResult::default().with_error_code(code)];
                CreatePartitionsResponse::default().with_results(results).encode(&mut out, version)
            }
            ApiKey::DeleteTopics => {
                let code = ResponseError::UnknownTopicOrPartition.code();
                let results = vec![DeletableTopicResult::default().with_error_code(code)];
                DeleteTopicsResponse::default().with_responses(results).encode(&mut out, version)
            }
            _ => {
                let request = ProduceRequest::decode(&mut frame, version).unwrap();
                self.produce(node, &request)?.encode(&mut out, version)
            }
        }
        .unwrap();
        Some([&(out.len() as u32).to_be_bytes(), &out[..]].concat().into())
    }

    fn moves(&mut self) -> bool {
        self.requests += 1;
        let moves = self.moves_at.contains(&self.requests);
        self.leader ^= i32::from(moves);
        moves
    }

    fn metadata(&self) -> MetadataResponse {
        let brokers = (0..).zip(&self.ports).map(|(id, &port): (i32, _)| {
            let broker = MetadataResponseBroker::default().with_node_id(id.into());
            broker.with_host(text("127.0.0.1")).with_port(port.into())
        });
        let partition = MetadataResponsePartition::default().with_leader_id(self.leader.into());
        let topic = MetadataResponseTopic::default()
            .with_name(Some(text("t")))
            .with_partitions(vec![partition]);
        MetadataResponse::default().with_brokers(brokers.collect()).with_topics(vec![topic])
    }

    /// A leader that moves has stored the batch, and hangs up without saying so.
    fn produce(&mut self, node: i32, request: &ProduceRequest) -> Option<ProduceResponse> {
        let records = request.topic_data[0].partition_data[0].records.as_ref().unwrap();
        let header = batch::verify(records).unwrap();
        let mut code = 0;
        if node != self.leader {
            code = ResponseError::NotLeaderOrFollower.code();
        } else if header.base_sequence > self.records_stored {
            code = ResponseError::OutOfOrderSequenceNumber.code();
        } else if header.base_sequence < self.records_stored {
            self.repeats += 1;
        } else {
            self.records_stored += header.record_count;
            if self.moves() {
                return None;
            }
        }
        let answer = PartitionProduceResponse::default().with_error_code(code);
        let answer = TopicProduceResponse::default().with_partition_responses(vec![answer]);
        Some(ProduceResponse::default().with_responses(vec![answer]))
    }
}

async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

async fn serve(mut socket: TcpStream, node: i32, cluster: Arc<Mutex<Cluster>>) -> Option<()> {
    loop {
        let mut frame = vec![0; socket.read_u32().await.ok()? as usize];
        socket.read_exact(&mut frame).await.ok()?;
        let answer = cluster.lock().answer(node, frame.into())?;
        socket.write_all(&answer).await.ok()?;
    }
}

#[tokio::test]
async fn a_producer_stores_each_record_once_through_failovers() {
    let (client, cluster) =
        Cluster { moves_at: vec![1, 7, 8, 30], ..Cluster::default() }.start().await;
    let mut producer = Producer::new(&client, "t").await.unwrap();
    for sent in 1..=90 {
        producer.send(None, &Record::default()).await.unwrap();
        if sent % 3 == 0 {
            producer.dispatch().await.unwrap();
        }
    }
    producer.flush().await.unwrap();
    assert_eq!(producer.acknowledged(), 90);
    assert_eq!(cluster.lock().records_stored, 90);
    assert!(cluster.lock().repeats >= 4);
}

#[tokio::test]
async fn a_change_whose_answer_is_lost_is_not_taken_for_a_refusal() {
    let (client, _) = Cluster::default().start().await;
    let changes = async || {
        [
            client.create_topic("t", &NewTopic::default()).await.err(),
            client.grow_topic("t", 1).await.err(),
            client.delete_topic("t").await.err(),
        ]
    };
    assert_eq!(changes().await, [None, None, None]);
    let refusals = [
        ResponseError::TopicAlreadyExists.into(),
        ResponseError::InvalidPartitions.into(),
        Error::UnknownTopic("t".into()),
    ];
    assert_eq!(changes().await, refusals.map(Some));
}

#[tokio::test]
async fn a_survey_asks_again_for_a_partition_that_moved() {
    let (client, _) = Cluster { moves_at: vec![1, 2, 3], ..Cluster::default() }.start().await;
    let survey = client.tier_flush(None).await.complete().unwrap();
    assert_eq!(survey.answered, [Partition { topic: "t".into(), partition: 0 }].into());
}

#[tokio::test]
async fn a_survey_names_the_partition_that_nobody_answered_for() {
    let (client, _) = Cluster { leader: -1, ..Cluster::default() }.start().await;
    let survey = client.with_retry_timeout(Duration::ZERO).tier_flush(None).await;
    assert_eq!(survey.complete().unwrap_err().to_string(), "no node leads partition 0 of \"t\"");
}

#[tokio::test]
async fn a_kafka_broker_is_told_from_a_node_that_is_down() {
    let (client, _) = Cluster { is_kafka: true, ..Cluster::default() }.start().await;
    assert!(matches!(client.cluster_status().await, Err(Error::Unsupported { .. })));
    assert!(matches!(client.queue("q").await, Err(Error::Unsupported { .. })));
}

#[tokio::test]
async fn another_protocol_is_refused_at_once() {
    for greeting in [&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], b"\0\0\0\x04\0\0\0\x63"] {
        let listener = listen().await;
        let address = listener.local_addr().unwrap().to_string();
        let server = async {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.write_all(greeting).await.unwrap();
            socket
        };
        let (opened, _socket) = tokio::join!(Connection::open(&address), server);
        assert!(matches!(opened, Err(Error::NotKafka { .. })));
    }
}
