//! Checks a client's credentials, for SASL and for HTTP.
//!
//! A wrong password and an unknown user get the same response, after the same time. One address
//! gets a few guesses a second at one user name, however many connections it opens.

use std::net::SocketAddr;
use std::time::Duration;

use esker_access::Secret;
use esker_access::scram::ServerExchange;
use esker_access::token::TokenError;
use esker_host::spawn_blocking;
use esker_metadata::settings::PRINCIPAL_MAPPING;
use tokio::time::{Instant, sleep, sleep_until};

use crate::audit::AuditEvent;
use crate::meters::RateLimit;
use crate::passwords::Passwords;
use crate::principal::Principal;
use crate::security::Security;

/// The time that a client has from connecting until it has logged in.
pub const LOGIN_TIME_MAX: Duration = Duration::from_secs(10);
const FAILURE_DELAY: Duration = Duration::from_millis(250);
const GUESSES_PER_SECOND: u64 = 4;
const REMEMBERED_MAX: usize = 10_000;
const WRONG: &str = "the user or the password is wrong";

/// One attempt to log in. Its errors are messages for the client.
pub struct LoginAttempt<'a> {
    security: &'a Security,
    remote: SocketAddr,
    /// How the client logs in, for the audit log.
    way: String,
    began: Instant,
}

impl<'a> LoginAttempt<'a> {
    pub fn new(security: &'a Security, remote: SocketAddr, way: String) -> LoginAttempt<'a> {
        LoginAttempt { security, remote, way, began: Instant::now() }
    }

    pub async fn password(self, user: &str, password: Secret) -> Result<Principal, String> {
        let (security, guesses) = (self.security, self.await_turn(user).await);
        let Passwords { key, fingerprints, hashing } = &security.passwords;
        let credential = security.cluster.catalog().access.users.credential(user, None);
        let fingerprint = credential.fingerprint(key, &password);
        if fingerprints.lock().get(user) != Some(&fingerprint) {
            guesses.charge(1);
            let (turn, stored) = (hashing.clone().acquire_owned().await, credential.clone());
            let is_right = spawn_blocking(move || (stored.is_of(&password), turn).0).await;
            if !is_right.unwrap_or(false) {
                return self.refuse(Some(user), WRONG).await;
            }
            let mut fingerprints = fingerprints.lock();
            if fingerprints.len() >= REMEMBERED_MAX {
                fingerprints.pop_first();
            }
            fingerprints.insert(user.to_owned(), fingerprint);
        }
        self.admit_stored(user, security.cluster.catalog().access.users.holder(user, &credential))
            .await
    }

    /// Also returns the server's final message.
    pub async fn scram(
        self,
        it: &ServerExchange,
        last: &[u8],
    ) -> Result<(Principal, String), String> {
        let guesses = self.await_turn(&it.user).await;
        let Some(answer) = it.verify(last) else {
            guesses.charge(1);
            return self.refuse(Some(&it.user), WRONG).await;
        };
        let serial = self.security.cluster.catalog().access.users.holder(&it.user, it.credential());
        Ok((self.admit_stored(&it.user, serial).await?, answer))
    }

    pub async fn token(self, token: &Secret, acting_as: Option<&str>) -> Result<Principal, String> {
        let security = self.security;
        let checked = match &security.config.tokens {
            Some(issuer) => {
                security.keyring.check(token, issuer, || security.cluster.clock.own_ms()).await
            }
            None => Err(TokenError::UnknownKey),
        };
        match checked {
            Ok(bearer) if acting_as.is_none_or(|other| other == bearer.user) => {
                let left_ms =
                    bearer.expires_ms.saturating_sub(self.security.cluster.clock.own_ms());
                let left = Duration::from_millis(left_ms.clamp(1, i32::MAX.into()) as u64);
                Ok(Principal { expires: Some(Instant::now() + left), ..self.admit(&bearer.user) })
            }
            Ok(_) => self.refuse(None, "the token is another user's").await,
            Err(fault) => self.refuse(None, &format!("the token is refused: {fault}")).await,
        }
    }

    /// Admits the holder of a verified certificate, as the user that its subject maps to.
    pub fn certificate(self, subject: &str) -> Result<Principal, String> {
        let mapping = self.security.cluster.catalog().cluster_overrides.principal_mapping();
        match mapping.and_then(|mapping| mapping.user(subject)) {
            Some(user) => Ok(self.admit(&user)),
            None => {
                let cause =
                    format!("no rule of {PRINCIPAL_MAPPING} gives a user for {subject:.255}");
                Err(self.record_failure(None, &cause))
            }
        }
    }

    /// Admits a user whose identity has been proved.
    fn admit(self, user: &str) -> Principal {
        let principal = self.security.principal(Some(user), self.remote.ip());
        self.security.audit.record(AuditEvent::Login, &principal.actor, &self.way);
        principal
    }

    pub async fn refuse<T>(self, user: Option<&str>, cause: &str) -> Result<T, String> {
        let message = self.record_failure(user, cause);
        sleep_until(self.began + FAILURE_DELAY).await;
        Err(message)
    }

    /// Returns the message for the client.
    fn record_failure(&self, user: Option<&str>, cause: &str) -> String {
        // A name that matches no user may be a password that was typed in the wrong place.
        let known =
            user.filter(|user| self.security.cluster.catalog().access.users.get(user).is_some());
        let who = self.security.principal(known, self.remote.ip()).actor;
        self.security.audit.record(
            AuditEvent::FailedLogin,
            &who,
            format_args!("{}: {cause}", self.way),
        );
        self.security.failed_logins.inc();
        format!("Authentication failed: {cause}.")
    }

    async fn admit_stored(self, user: &str, serial: Option<u64>) -> Result<Principal, String> {
        match serial {
            Some(_) => Ok(Principal { serial, ..self.admit(user) }),
            None => self.refuse(Some(user), WRONG).await,
        }
    }

    async fn await_turn(&self, user: &str) -> RateLimit<'a> {
        let guesses = self.security.meters.limit((self.remote.ip(), user), GUESSES_PER_SECOND);
        while let wait = guesses.throttle_time()
            && !wait.is_zero()
        {
            sleep(wait).await;
        }
        guesses
    }
}
