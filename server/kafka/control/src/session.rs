//! What is remembered of a connection, and who sent a request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use esker_cluster::ApiError;
use esker_coordination::Requester;
use esker_protocol::Request;
use esker_security::{LOGIN_TIME_MAX, LoginAttempt, Principal, RateLimit};
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::broker::{Broker, Endpoint};
use crate::sasl_state::SaslState;
use crate::share_sessions::SessionOwner;

const REFUSAL_THROTTLE: Duration = Duration::from_secs(60);

pub struct Session {
    pub(crate) remote: SocketAddr,
    pub(crate) listener: Arc<str>,
    /// `None` until a client of a listener with SASL has logged in.
    pub(crate) principal: Option<Arc<Principal>>,
    pub(crate) sasl: SaslState,
    pub(crate) shares: Option<Arc<SessionOwner>>,
    pub pause: Pause,
    began: Instant,
}

impl Session {
    /// `subject` is that of the client's certificate.
    pub fn new(
        broker: &Broker,
        to: &Endpoint,
        remote: SocketAddr,
        subject: Option<String>,
    ) -> Session {
        let principal = match subject {
            _ if to.sasl => None,
            Some(subject) => {
                let way = format!("certificate, port {}", remote.port());
                LoginAttempt::new(&broker.security, remote, way).certificate(&subject).ok()
            }
            None => Some(broker.security.principal(None, remote.ip())),
        };
        Session {
            remote,
            listener: to.name.clone(),
            principal: principal.map(Arc::new),
            sasl: SaslState::new(to.sasl),
            shares: None,
            pause: Pause::default(),
            began: Instant::now(),
        }
    }

    /// The time by which an unauthenticated client must have logged in.
    pub fn login_deadline(&self) -> Option<Instant> {
        self.principal.is_none().then(|| self.began + LOGIN_TIME_MAX)
    }

    /// Whether the connection is to close once it has been answered.
    pub fn is_over(&self) -> bool {
        self.sasl.has_failed()
    }

    /// Whether the next frame is a SASL message, which has no request header.
    pub fn expects_bare_message(&self) -> bool {
        self.sasl.expects_bare_message()
    }

    /// Who has sent `request`, or the reason why the connection may send only a login.
    pub fn caller(&self, broker: &Broker, request: &Request) -> Result<Caller, &'static str> {
        Ok(Caller {
            version: request.version,
            client_id: request.client_id.clone().unwrap_or_default(),
            listener: self.listener.clone(),
            principal: self.standing(broker)?,
        })
    }

    /// Returns the principal that may send requests other than a login, or the reason why there is
    /// none.
    pub(crate) fn standing(&self, broker: &Broker) -> Result<Arc<Principal>, &'static str> {
        match self.principal.clone().filter(|_| !self.sasl.is_under_way()) {
            None => Err("the client has not logged in"),
            Some(it) if it.expires.is_some_and(|at| at <= Instant::now()) => {
                Err("its session has expired")
            }
            Some(it) if broker.security.is_removed(&it) => Err("its user has been removed"),
            Some(principal) => Ok(principal),
        }
    }
}

/// Keeps a connection that is over a quota from being read. Clones share it.
#[derive(Clone, Default)]
pub struct Pause(Arc<Mutex<Option<Instant>>>);

impl Pause {
    /// Pauses the connection, and returns the throttle time in milliseconds for the response.
    pub fn impose(&self, broker: &Broker, throttle: Duration) -> i32 {
        broker.metrics.throttled_seconds.inc_by(throttle.as_secs_f64());
        let until = &mut *self.0.lock();
        *until = (*until).max(Some(Instant::now() + throttle));
        throttle.as_millis() as i32
    }

    /// Charges a write to its quota, and imposes the pause. A client could escape its pauses by
    /// reconnecting, so while it is far over its quota, writes are refused with an error that all
    /// clients retry.
    pub fn charge(
        &self,
        broker: &Broker,
        quota: RateLimit<'_>,
        size_bytes: usize,
    ) -> (i32, Option<ApiError>) {
        match quota.throttle_time() {
            throttle if throttle < REFUSAL_THROTTLE => {
                (self.impose(broker, quota.charge(size_bytes)), None)
            }
            throttle => {
                let problem =
                    ApiError::new(ResponseError::NotEnoughReplicas, "The quota is used up.");
                (self.impose(broker, throttle), Some(problem))
            }
        }
    }

    pub async fn wait(&self) {
        let until = self.0.lock().filter(|until| *until > Instant::now());
        if let Some(until) = until {
            sleep_until(until).await;
        }
    }
}

/// Who sent a request, by which listener and in which version.
#[derive(Clone)]
pub struct Caller {
    pub version: i16,
    pub client_id: StrBytes,
    pub listener: Arc<str>,
    pub principal: Arc<Principal>,
}

impl Caller {
    pub fn requester(&self) -> Requester {
        Requester {
            version: self.version,
            client_id: self.client_id.clone(),
            principal: self.principal.clone(),
        }
    }
}
