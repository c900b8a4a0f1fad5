//! The client's side of SASL.

use std::time::Duration;

use bytes::Bytes;
use esker_access::random_word;
use esker_access::sasl::{self, Mechanism};
use esker_access::scram::ClientExchange;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};

use crate::{Connection, Error, Login, Result, check, text};

impl Connection {
    /// Logs in, and returns the session's lifetime if it has one.
    pub async fn log_in(&self, login: &Login) -> Result<Option<Duration>> {
        let lifetime = match login {
            Login::Token(source) => {
                let token = source().await.map_err(|cause| self.login_error(cause))?;
                self.handshake(Mechanism::OauthBearer).await?;
                self.authenticate(sasl::write_bearer(&token)).await?.1
            }
            Login::Password { mechanism, user, password } => {
                self.handshake(*mechanism).await?;
                let Some(hash) = mechanism.hash() else {
                    return Ok(self.authenticate(sasl::write_plain(user, password)).await?.1);
                };
                let unproven_server = || self.login_error("the server does not know the password");
                let (claim, first) = ClientExchange::new(hash, user, random_word());
                let (challenge, _) = self.authenticate(first).await?;
                let (last, expected) =
                    claim.prove(&challenge, password).ok_or_else(unproven_server)?;
                let (answer, lifetime) = self.authenticate(last).await?;
                if answer != expected {
                    return Err(unproven_server());
                }
                lifetime
            }
        };
        Ok(lifetime)
    }

    /// The mechanisms that the listener offers, which are none if it takes no login. The listener
    /// may close the connection afterwards.
    pub(crate) async fn mechanisms(&self) -> Result<Vec<String>> {
        let answer = self.call(&SaslHandshakeRequest::default()).await?;
        Ok(answer.mechanisms.iter().map(ToString::to_string).collect())
    }

    async fn handshake(&self, mechanism: Mechanism) -> Result<()> {
        let request = SaslHandshakeRequest::default().with_mechanism(text(&mechanism.to_string()));
        let answer = self.call(&request).await?;
        let offered = Vec::from_iter(answer.mechanisms.iter().map(|it| it.as_str())).join(", ");
        check(answer.error_code, None).map_err(|error| match error.code() {
            Some(ResponseError::IllegalSaslState) => {
                self.login_error("the listener takes no login")
            }
            _ => self.login_error(format!("it does not offer {mechanism}, but {offered}")),
        })
    }

    async fn authenticate(&self, message: String) -> Result<(Bytes, Option<Duration>)> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(message.into());
        let answer = self.call(&request).await?;
        check(answer.error_code, answer.error_message.as_ref())
            .map_err(|it| self.login_error(it))?;
        let lifetime_ms = u64::try_from(answer.session_lifetime_ms).ok().filter(|ms| *ms > 0);
        Ok((answer.auth_bytes, lifetime_ms.map(Duration::from_millis)))
    }

    fn login_error(&self, cause: impl ToString) -> Error {
        Error::Login { address: self.address().to_owned(), cause: cause.to_string() }
    }
}
