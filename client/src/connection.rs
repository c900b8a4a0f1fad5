//! One pipelined connection to one broker.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use esker_host::network::tls::Tls;
use futures::FutureExt;
use futures::future::BoxFuture;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest, ProduceRequest};
use kafka_protocol::protocol::{Request, VersionRange};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::only;
use crate::wire::{self, Outgoing, REQUESTS_IN_FLIGHT_MAX, Socket, Waiter};
use crate::{Credentials, Error, Result, check, text};

const CLIENT_ID: &str = "esker";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const REQUESTS_QUEUED_MAX: usize = 64;
/// How long a broker may wait for its replicas. Shorter than a request's timeout, so that a slow
/// broker says so and keeps its connection.
pub(crate) const BROKER_TIMEOUT_MS: i32 = 20_000;
/// The last version of Produce that ends with the records.
const PRODUCE_VERSION: i16 = 8;

/// The answer to a request that is already on its way.
pub type Reply<T> = BoxFuture<'static, Result<T>>;

/// Clones share the socket, which closes with the last of them.
#[derive(Clone)]
pub struct Connection {
    link: Arc<Link>,
    versions: Arc<BTreeMap<i16, VersionRange>>,
    timeout: Duration,
    /// From this time, shortly before its login expires, the connection counts as closed so that it
    /// is replaced.
    stale_at: Option<Instant>,
}

struct Link {
    address: String,
    credentials: Credentials,
    outgoing: mpsc::Sender<Outgoing>,
    correlation_id: AtomicI32,
    /// Why the socket closed.
    cause: Arc<OnceLock<String>>,
    task: AbortHandle,
}

impl Connection {
    /// Connects to `host:port`, and learns which versions the broker serves.
    pub async fn open(address: &str) -> Result<Connection> {
        Connection::open_with(address, Credentials::default()).await
    }

    pub async fn open_with(address: &str, credentials: Credentials) -> Result<Connection> {
        let address = address.to_owned();
        let socket = timeout(CONNECT_TIMEOUT, dial(&address, credentials.tls.as_ref())).await;
        let socket = socket.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            let (address, cause) = (address.clone(), error.to_string());
            match error.kind() {
                io::ErrorKind::InvalidData => Error::Tls { address, cause },
                _ => Error::Unreachable { address, cause },
            }
        })?;
        let link = Arc::new(Link::spawn(address, credentials, socket));
        let handshake =
            Connection { link, versions: Arc::default(), timeout: CONNECT_TIMEOUT, stale_at: None };
        let versions = Arc::new(handshake.fetch_versions().await?);
        let mut connection = Connection { versions, timeout: REQUEST_TIMEOUT, ..handshake };
        if let Some(login) = &connection.link.credentials.login {
            let lifetime = connection.log_in(login).await?;
            connection.stale_at =
                lifetime.and_then(|it| Instant::now().checked_add(it.mul_f64(0.8)));
        }
        Ok(connection)
    }

    /// Sends the first request of a connection, which also shows whether the peer speaks Kafka.
    async fn fetch_versions(&self) -> Result<BTreeMap<i16, VersionRange>> {
        let served = match self.call_at(0, &ApiVersionsRequest::default()).await {
            Err(Error::Disconnected { cause, .. } | Error::Malformed(cause))
                if cause != HUNG_UP =>
            {
                // In TLS 1.3, a client hears only now that its certificate is refused.
                let address = self.address().to_owned();
                return Err(match self.link.credentials.tls {
                    Some(_) => Error::Tls { address, cause },
                    None => Error::NotKafka { address, cause },
                });
            }
            served => served?,
        };
        check(served.error_code, None)?;
        let versions = (served.api_keys.iter())
            .map(|api| (api.api_key, VersionRange { min: api.min_version, max: api.max_version }));
        Ok(versions.collect())
    }

    /// Opens another connection to the same broker.
    pub(crate) async fn open_again(&self) -> Result<Connection> {
        Connection::open_with(self.address(), self.link.credentials.clone()).await
    }

    pub fn address(&self) -> &str {
        &self.link.address
    }

    /// The versions that the broker advertises, by API key.
    pub fn versions(&self) -> &BTreeMap<i16, VersionRange> {
        &self.versions
    }

    pub fn is_closed(&self) -> bool {
        self.link.cause.get().is_some() || self.stale_at.is_some_and(|at| at <= Instant::now())
    }

    /// Sets how long this handle's requests wait. A request that times out closes the socket.
    pub fn with_timeout(self, timeout: Duration) -> Connection {
        Connection { timeout, ..self }
    }

    /// The newest version of `T` that both sides know, short of those that replace names by ids or
    /// one subject by a list. A request can thus be filled in without knowing its version.
    pub fn version<T: Request>(&self) -> Result<i16> {
        let api = ApiKey::try_from(T::KEY);
        let ceiling = match api {
            Ok(ApiKey::Produce | ApiKey::Fetch) => 12,
            Ok(ApiKey::OffsetFetch) => 7,
            Ok(ApiKey::DeleteTopics | ApiKey::DescribeGroups) => 5,
            Ok(ApiKey::FindCoordinator) => 3,
            Ok(ApiKey::LeaveGroup) => 2,
            _ => i16::MAX,
        };
        let ours = T::VERSIONS.intersect(&VersionRange { min: 0, max: ceiling });
        let shared = self.versions.get(&T::KEY).map(|theirs| theirs.intersect(&ours));
        shared.filter(|shared| !shared.is_empty()).map(|shared| shared.max).ok_or_else(|| {
            let api = api.map_or_else(|()| T::KEY.to_string(), |api| format!("{api:?}"));
            Error::Unsupported { address: self.address().to_owned(), api }
        })
    }

    pub async fn call<T: Request + 'static>(&self, request: &T) -> Result<T::Response> {
        self.send(request).await?.await
    }

    pub async fn call_at<T: Request + 'static>(
        &self,
        version: i16,
        request: &T,
    ) -> Result<T::Response> {
        self.send_at(version, request).await?.await
    }

    /// Queues a request behind those sent before it, without waiting for their answers.
    pub async fn send<T: Request + 'static>(&self, request: &T) -> Result<Reply<T::Response>> {
        self.send_at(self.version::<T>()?, request).await
    }

    pub async fn send_at<T: Request + 'static>(
        &self,
        version: i16,
        request: &T,
    ) -> Result<Reply<T::Response>> {
        let id = self.next_correlation_id();
        let reply = self.exchange(id, [encode(request, version, id)?, Bytes::new()]).await?;
        Ok(async move { decode::<T>(reply.await?, version) }.boxed())
    }

    /// Queues one batch, without copying it. The reply is its base offset, or -1 with `acks` 0.
    pub async fn produce(
        &self,
        topic: &str,
        partition: i32,
        acks: i16,
        batch: Bytes,
    ) -> Result<Reply<i64>> {
        let data =
            PartitionProduceData::default().with_index(partition).with_records(Some(Bytes::new()));
        let data =
            TopicProduceData::default().with_name(text(topic)).with_partition_data(vec![data]);
        let request = ProduceRequest::default()
            .with_acks(acks)
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_topic_data(vec![data]);
        let version = self.version::<ProduceRequest>()?.min(PRODUCE_VERSION);
        let id = self.next_correlation_id();

        // The frame starts with its own length and ends with that of the records. Both grow.
        let mut head = BytesMut::from(encode(&request, version, id)?);
        let last = head.len() - 4;
        let frame_bytes = i32::try_from(last + batch.len()).map_err(Error::malformed)?;
        head[..4].copy_from_slice(&frame_bytes.to_be_bytes());
        head[last..].copy_from_slice(&(batch.len() as i32).to_be_bytes());
        let parts = [head.freeze(), batch];

        if acks == 0 {
            self.enqueue(Outgoing { parts, waiter: None }, Instant::now() + self.timeout).await?;
            return Ok(async { Ok(-1) }.boxed());
        }
        let reply = self.exchange(id, parts).await?;
        Ok(Box::pin(async move {
            let response = decode::<ProduceRequest>(reply.await?, version)?;
            let answer = only(only(response.responses)?.partition_responses)?;
            check(answer.error_code, answer.error_message.as_ref()).map(|()| answer.base_offset)
        }))
    }

    pub(crate) fn next_correlation_id(&self) -> i32 {
        self.link.correlation_id.fetch_add(1, Ordering::Relaxed)
    }

    /// Queues a frame. The reply is the answering frame, without its length.
    pub(crate) async fn exchange(&self, id: i32, parts: [Bytes; 2]) -> Result<Reply<Bytes>> {
        let deadline = Instant::now() + self.timeout;
        let (answer, answered) = oneshot::channel();
        let waiter = Some(Waiter { correlation_id: id, answer });
        self.enqueue(Outgoing { parts, waiter }, deadline).await?;
        let connection = self.clone();
        Ok(async move { connection.within(deadline, answered).await }.boxed())
    }

    async fn enqueue(&self, outgoing: Outgoing, deadline: Instant) -> Result<()> {
        self.within(deadline, self.link.outgoing.send(outgoing)).await
    }

    /// Waits on a channel to the socket's task, which closes only when the socket does.
    async fn within<T, Closed>(
        &self,
        deadline: Instant,
        channel: impl Future<Output = Result<T, Closed>>,
    ) -> Result<T> {
        let Link { address, cause, task, .. } = &*self.link;
        match timeout_at(deadline, channel).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(_)) => {
                let cause = cause.get_or_init(|| HUNG_UP.to_owned()).clone();
                Err(Error::Disconnected { address: address.clone(), cause })
            }
            Err(_) => {
                // Answers come in order, so nothing behind this one can be answered either.
                cause.get_or_init(|| "an earlier request timed out".to_owned());
                task.abort();
                Err(Error::TimedOut { address: address.clone(), after: self.timeout })
            }
        }
    }
}

const HUNG_UP: &str = "the server closed it";

async fn dial(address: &str, tls: Option<&Tls>) -> io::Result<Socket> {
    if let Some(tls) = tls {
        let (reader, writer) = tokio::io::split(tls.open(address).await?);
        return Ok((Box::new(reader), Box::new(writer)));
    }
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (reader, writer) = socket.into_split();
    Ok((Box::new(reader), Box::new(writer)))
}

impl Link {
    fn spawn(address: String, credentials: Credentials, mut socket: Socket) -> Link {
        let (outgoing, mut queue) = mpsc::channel(REQUESTS_QUEUED_MAX);
        let cause = Arc::new(OnceLock::new());
        let noted = cause.clone();
        let task = tokio::spawn(async move {
            // The channels are dropped only after the cause is recorded, so a caller that sees them
            // close finds the cause.
            let mut waiters = mpsc::channel(REQUESTS_IN_FLIGHT_MAX);
            if let Err(error) = wire::drive(&mut socket, &mut queue, &mut waiters).await {
                noted.get_or_init(|| match error.kind() {
                    io::ErrorKind::Other | io::ErrorKind::InvalidData => error.to_string(),
                    _ => HUNG_UP.to_owned(),
                });
            }
        });
        Link {
            address,
            credentials,
            outgoing,
            correlation_id: 1.into(),
            cause,
            task: task.abort_handle(),
        }
    }
}

fn encode<T: Request>(request: &T, version: i16, correlation_id: i32) -> Result<Bytes> {
    esker_protocol::encode_request(request, version, correlation_id, CLIENT_ID)
        .map_err(Error::malformed)
}

fn decode<T: Request>(frame: Bytes, version: i16) -> Result<T::Response> {
    let (_, response) =
        esker_protocol::decode_response::<T>(frame, version).map_err(Error::malformed)?;
    Ok(response)
}
