//! Checks what a client shows, for SASL and for HTTP.
//!
//! A wrong password and an unknown user get the same answer, after the same time. One address has
//! a few guesses a second at one name, however many connections it opens.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use esker_access::scram::Challenge;
use esker_access::{Secret, random_word};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Event, Tap, Visitor};
use crate::node::Node;

/// From connecting to having logged in.
pub const LOGIN_TIME_MAX: Duration = Duration::from_secs(10);
const FAILURE_DELAY: Duration = Duration::from_millis(250);
const GUESSES_PER_SECOND: u64 = 4;
const HASHING_MAX: usize = 2;
const REMEMBERED_MAX: usize = 10_000;
const WRONG: &str = "the user or the password is wrong";

/// Spares a client that sends its password with every request the slow hash.
pub struct Passwords {
    /// Drawn at the first login, because seeding the generator takes tens of milliseconds.
    key: LazyLock<String>,
    fingerprints: Mutex<BTreeMap<String, Vec<u8>>>,
    hashing: Arc<Semaphore>,
}

impl Default for Passwords {
    fn default() -> Passwords {
        let hashing = Arc::new(Semaphore::new(HASHING_MAX));
        Passwords { key: LazyLock::new(random_word), fingerprints: Mutex::default(), hashing }
    }
}

/// An error is a sentence for the client.
pub struct Attempt<'a> {
    node: &'a Node,
    remote: SocketAddr,
    /// How the client logs in, for the audit log.
    way: String,
    began: Instant,
}

impl<'a> Attempt<'a> {
    pub fn new(node: &'a Node, remote: SocketAddr, way: String) -> Attempt<'a> {
        Attempt { node, remote, way, began: Instant::now() }
    }

    pub async fn password(self, user: &str, password: Secret) -> Result<Visitor, String> {
        let (node, guesses) = (self.node, self.await_turn(user).await);
        let Passwords { key, fingerprints, hashing } = &node.sentry.passwords;
        let credential = node.catalog().access.users.credential(user, None);
        let fingerprint = credential.fingerprint(key, &password);
        if fingerprints.lock().get(user) != Some(&fingerprint) {
            guesses.charge(node, 1);
            let (turn, stored) = (hashing.clone().acquire_owned().await, credential.clone());
            let is_right =
                esker_host::spawn_blocking(move || (stored.is_of(&password), turn).0).await;
            if !is_right.unwrap_or(false) {
                return self.refuse(Some(user), WRONG).await;
            }
            let mut fingerprints = fingerprints.lock();
            if fingerprints.len() >= REMEMBERED_MAX {
                fingerprints.pop_first();
            }
            fingerprints.insert(user.to_owned(), fingerprint);
        }
        self.admit_stored(user, node.catalog().access.users.holder(user, &credential)).await
    }

    /// Gives the server's last message too.
    pub async fn scram(self, it: &Challenge, last: &[u8]) -> Result<(Visitor, String), String> {
        let guesses = self.await_turn(&it.user).await;
        let Some(answer) = it.verify(last) else {
            guesses.charge(self.node, 1);
            return self.refuse(Some(&it.user), WRONG).await;
        };
        let serial = self.node.catalog().access.users.holder(&it.user, it.credential());
        Ok((self.admit_stored(&it.user, serial).await?, answer))
    }

    pub async fn token(self, token: &Secret, acting_as: Option<&str>) -> Result<Visitor, String> {
        match self.node.check_token(token).await {
            Ok(bearer) if acting_as.is_none_or(|other| other == bearer.user) => {
                let left_ms = bearer.expires_ms.saturating_sub(self.node.clock.own_ms());
                let left = Duration::from_millis(left_ms.clamp(1, i32::MAX.into()) as u64);
                Ok(Visitor { expires: Some(Instant::now() + left), ..self.admit(&bearer.user) })
            }
            Ok(_) => self.refuse(None, "the token is another user's").await,
            Err(fault) => self.refuse(None, &format!("the token is refused: {fault}")).await,
        }
    }

    /// For one whose name has been proved.
    pub fn admit(self, user: &str) -> Visitor {
        let visitor = Visitor::new(self.node, Some(user), self.remote.ip());
        self.node.audit(Event::Login, &visitor.actor, &self.way);
        visitor
    }

    pub async fn refuse<T>(self, user: Option<&str>, cause: &str) -> Result<T, String> {
        // What is not a user's name may be a password in the wrong place.
        let known = user.filter(|user| self.node.catalog().access.users.get(user).is_some());
        let who = Visitor::new(self.node, known, self.remote.ip()).actor;
        self.node.audit(Event::FailedLogin, &who, format_args!("{}: {cause}", self.way));
        self.node.metrics.failed_logins.inc();
        sleep_until(self.began + FAILURE_DELAY).await;
        Err(format!("Authentication failed: {cause}."))
    }

    async fn admit_stored(self, user: &str, serial: Option<u64>) -> Result<Visitor, String> {
        match serial {
            Some(_) => Ok(Visitor { serial, ..self.admit(user) }),
            None => self.refuse(Some(user), WRONG).await,
        }
    }

    async fn await_turn(&self, user: &str) -> Tap {
        let guesses = Tap::new((self.remote.ip(), user), GUESSES_PER_SECOND);
        while let debt = guesses.debt(self.node)
            && !debt.is_zero()
        {
            sleep(debt).await;
        }
        guesses
    }
}
