//! A client for a whole cluster. It tracks leaders and coordinators, keeps a connection to each,
//! and retries while they change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{FindCoordinatorRequest, MetadataRequest};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::error::only;
use crate::metadata::{Metadata, Topic, address};
use crate::{Connection, Credentials, Error, Result, Retries, check, text};

const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// Any broker can answer a look-up, so a silent broker is abandoned quickly.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Clones share what they know of the cluster, and their connections.
#[derive(Clone)]
pub struct Client {
    known: Arc<Mutex<MetadataCache>>,
    pool: Arc<Pool>,
    /// Look-ups keep their own connections, so as never to queue behind a long poll.
    lookup_pool: Arc<Pool>,
    retry_timeout: Duration,
    credentials: Credentials,
}

#[derive(Default)]
struct MetadataCache {
    /// Whom to ask, in order: the bootstrap addresses and every broker heard of.
    contacts: Vec<String>,
    brokers: BTreeMap<i32, String>,
    topics: BTreeMap<String, Arc<Topic>>,
    coordinators: BTreeMap<String, String>,
    /// Held while a topic is looked up, so that its partitions share one request.
    lookup: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
struct Pool(Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<Option<Connection>>>>>);

impl Pool {
    async fn connection(&self, address: &str, credentials: &Credentials) -> Result<Connection> {
        let slot = self.0.lock().entry(address.to_owned()).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
            Some(connection) if !connection.is_closed() => Ok(connection.clone()),
            _ => {
                Ok(slot.insert(Connection::open_with(address, credentials.clone()).await?).clone())
            }
        }
    }
}

impl Client {
    /// Takes comma-separated `host:port` addresses. Fails at once if none of them answers.
    pub async fn connect(bootstrap: &str) -> Result<Client> {
        Client::connect_with(bootstrap, Credentials::default()).await
    }

    pub async fn connect_with(bootstrap: &str, credentials: Credentials) -> Result<Client> {
        let contacts = bootstrap.split(',').map(|address| address.trim().to_owned()).collect();
        let client = Client {
            known: Arc::new(Mutex::new(MetadataCache { contacts, ..MetadataCache::default() })),
            pool: Arc::default(),
            lookup_pool: Arc::default(),
            retry_timeout: RETRY_TIMEOUT,
            credentials,
        };
        let first = client.any_broker().await?;
        // A listener that requires a login closes the connection on any other request, without
        // saying why.
        let greeting = MetadataRequest::default().with_topics(Some(Vec::new()));
        if client.credentials.login.is_none()
            && let Err(Error::Disconnected { address, .. }) = first.call(&greeting).await
            && let Ok(offered) = async { first.open_again().await?.mechanisms().await }.await
            && !offered.is_empty()
        {
            return Err(Error::NeedsLogin { address, mechanisms: offered.join(", ") });
        }
        client.metadata(Some(&[])).await?;
        Ok(client)
    }

    /// Sets how long retriable errors are retried. The default is a minute.
    pub fn with_retry_timeout(self, retry_timeout: Duration) -> Client {
        Client { retry_timeout, ..self }
    }

    /// The same cluster over new connections. A broker answers each connection in order, so work
    /// that waits on the broker needs its own.
    pub fn with_own_connections(&self) -> Client {
        Client { pool: Arc::default(), ..self.clone() }
    }

    pub fn retries(&self) -> Retries {
        Retries::new(self.retry_timeout)
    }

    /// Forgets leaders and coordinators, and says when to try again, if at all.
    pub fn failed(&self, retries: &mut Retries, error: Error) -> Result<Instant> {
        let mut known = self.known.lock();
        known.topics.clear();
        known.coordinators.clear();
        // The contact may be cut off from its cluster, and still answer.
        known.contacts.rotate_left(1);
        retries.failed(error)
    }

    /// Repeats `attempt`, looking leaders up afresh, until it succeeds or the retry timeout passes.
    pub async fn retry<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut retries = self.retries();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => sleep_until(self.failed(&mut retries, error)?).await,
            }
        }
    }

    /// Retries a change that can be made only once. A failed attempt may still have made the
    /// change, so after such an attempt the error `done_already` counts as success.
    pub(crate) async fn change<F>(
        &self,
        done_already: ResponseError,
        attempt: impl Fn() -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let (mut retries, mut may_be_done) = (self.retries(), false);
        while let Err(error) = attempt().await {
            if error.code() == Some(done_already) {
                return if may_be_done { Ok(()) } else { Err(error) };
            }
            may_be_done |= !matches!(error, Error::Unreachable { .. });
            sleep_until(self.failed(&mut retries, error)?).await;
        }
        Ok(())
    }

    /// Sends the request to any broker, and retries until `read` accepts the response.
    pub(crate) async fn ask_any<T, R>(
        &self,
        request: &T,
        read: impl Fn(T::Response) -> Result<R>,
    ) -> Result<R>
    where
        T: kafka_protocol::protocol::Request + 'static,
    {
        self.retry(|| async { read(self.any_broker().await?.call(request).await?) }).await
    }

    /// Fresh metadata for these topics, or for all of them.
    pub async fn metadata(&self, topics: Option<&[&str]>) -> Result<Metadata> {
        self.retry(|| self.look_up(topics, false)).await
    }

    /// Fresh metadata for one topic.
    pub async fn topic(&self, name: &str) -> Result<Topic> {
        only(self.metadata(Some(&[name])).await?.topics)
    }

    /// Like [`Client::topic`], but lets the broker make a missing topic if it is set to.
    pub async fn topic_or_create(&self, name: &str) -> Result<Topic> {
        let names = [name];
        match self.retry(|| self.look_up(Some(&names), true)).await {
            // Kafka says "unknown" while it is still making the topic.
            Err(Error::UnknownTopic(_)) => self.topic(name).await,
            metadata => only(metadata?.topics),
        }
    }

    /// A connection to the first broker that answers. This and the next three make one attempt.
    pub async fn any_broker(&self) -> Result<Connection> {
        self.first_to_answer(&self.pool).await
    }

    pub async fn broker(&self, id: i32) -> Result<Connection> {
        let address = self.known.lock().brokers.get(&id).cloned();
        self.pool
            .connection(&address.ok_or(ResponseError::LeaderNotAvailable)?, &self.credentials)
            .await
    }

    pub async fn leader(&self, topic: &str, partition: i32) -> Result<Connection> {
        self.broker(self.leader_id(topic, partition).await?).await
    }

    pub async fn coordinator(&self, group: &str) -> Result<Connection> {
        let cached = self.known.lock().coordinators.get(group).cloned();
        if let Some(address) = cached {
            return self.pool.connection(&address, &self.credentials).await;
        }
        let found = self.ask(&FindCoordinatorRequest::default().with_key(text(group))).await?;
        check(found.error_code, found.error_message.as_ref())?;
        let address = address(&found.host, found.port);
        self.known.lock().coordinators.insert(group.to_owned(), address.clone());
        self.pool.connection(&address, &self.credentials).await
    }

    pub(crate) async fn leader_id(&self, topic: &str, partition: i32) -> Result<i32> {
        let lookup = self.known.lock().lookup.clone();
        let _turn = lookup.lock().await;
        let cached = self.known.lock().topics.get(topic).cloned();
        let found = match cached {
            Some(found) => found,
            None => Arc::new(only(self.look_up(Some(&[topic]), false).await?.topics)?),
        };
        Ok(found.partition(partition)?.leader.ok_or(ResponseError::LeaderNotAvailable)?)
    }

    pub(crate) async fn look_up(&self, topics: Option<&[&str]>, create: bool) -> Result<Metadata> {
        let named = |name: &&str| MetadataRequestTopic::default().with_name(Some(text(name)));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|topics| topics.iter().map(named).collect()))
            .with_allow_auto_topic_creation(create);
        let metadata = Metadata::try_from(self.ask(&request).await?)?;
        let mut known = self.known.lock();
        for (id, address) in &metadata.brokers {
            if !known.contacts.contains(address) {
                known.contacts.push(address.clone());
            }
            known.brokers.insert(*id, address.clone());
        }
        for topic in &metadata.topics {
            known.topics.insert(topic.name.clone(), Arc::new(topic.clone()));
        }
        Ok(metadata)
    }

    async fn ask<T>(&self, request: &T) -> Result<T::Response>
    where
        T: kafka_protocol::protocol::Request + 'static,
    {
        let contact = self.first_to_answer(&self.lookup_pool).await?.with_timeout(LOOKUP_TIMEOUT);
        contact.call(request).await.inspect_err(|_| self.move_to_back(contact.address()))
    }

    async fn first_to_answer(&self, pool: &Pool) -> Result<Connection> {
        let contacts = self.known.lock().contacts.clone();
        let mut errors = Vec::new();
        for address in contacts {
            match pool.connection(&address, &self.credentials).await {
                Ok(connection) => return Ok(connection),
                Err(error) => errors.push(error),
            }
            self.move_to_back(&address);
        }
        Err(only(errors)?)
    }

    fn move_to_back(&self, address: &str) {
        self.known.lock().contacts.sort_by_key(|contact| contact == address);
    }
}
