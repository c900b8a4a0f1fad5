//! SaslHandshake and SaslAuthenticate. After a handshake of version 0, the mechanism's messages come
//! in frames of their own. A client that logs in again must do so as the same user.

use std::sync::Arc;

use bytes::Bytes;
use esker_access::random_word;
use esker_access::sasl::{self, Mechanism};
use esker_access::scram::ServerExchange;
use esker_cluster::ApiError;
use esker_security::{LoginAttempt, Principal};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};
use tokio::time::Instant;

use crate::broker::Broker;
use crate::responses::{error_fields, text};
use crate::sasl_state::SaslState;
use crate::session::Session;

const MESSAGE_BYTES_MAX: usize = 16 << 10;

pub fn handshake(
    broker: &Broker,
    session: &mut Session,
    version: i16,
    request: &SaslHandshakeRequest,
) -> SaslHandshakeResponse {
    let (response, offered) =
        (SaslHandshakeResponse::default(), &broker.security.config.mechanisms);
    if !matches!(session.sasl, SaslState::Resting) || (version == 0 && session.principal.is_some())
    {
        return response.with_error_code(ResponseError::IllegalSaslState.code());
    }
    let chosen = offered.iter().copied().find(|it| it.to_string() == *request.mechanism);
    session.sasl = chosen.map_or(SaslState::Failed, |mechanism| SaslState::Exchanging {
        mechanism,
        is_bare: version == 0,
        challenge: None,
    });
    response
        .with_error_code(chosen.map_or(ResponseError::UnsupportedSaslMechanism.code(), |_| 0))
        .with_mechanisms(offered.iter().map(|it| text(&it.to_string())).collect())
}

pub async fn authenticate(
    broker: &Broker,
    session: &mut Session,
    request: SaslAuthenticateRequest,
) -> SaslAuthenticateResponse {
    let answer = step(broker, session, &request.auth_bytes).await;
    let (code, message) = error_fields(&answer);
    let expires = session.principal.as_ref().filter(|_| code == 0 && !session.sasl.is_under_way());
    let left = expires.and_then(|it| it.expires).map(|at| at - Instant::now());
    SaslAuthenticateResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_auth_bytes(answer.unwrap_or_default().into())
        .with_session_lifetime_ms(left.map_or(0, |left| left.as_millis().max(1) as i64))
}

/// Returns the whole response frame. Closing the connection is the only way to refuse.
pub async fn answer_bare(broker: &Broker, session: &mut Session, message: &[u8]) -> Option<Bytes> {
    let answer = step(broker, session, message).await.ok()?;
    Some([&(answer.len() as u32).to_be_bytes(), answer.as_bytes()].concat().into())
}

async fn step(broker: &Broker, session: &mut Session, message: &[u8]) -> Result<String, ApiError> {
    let SaslState::Exchanging { mechanism, challenge, .. } = &mut session.sasl else {
        return Err(ApiError::new(ResponseError::IllegalSaslState, "No login has been begun."));
    };
    let message = if message.len() <= MESSAGE_BYTES_MAX { message } else { &[] };
    let credential =
        |user: &str| broker.cluster.catalog().access.users.credential(user, mechanism.hash());
    if challenge.is_none()
        && mechanism.hash().is_some()
        && let Some((begun, answer)) = ServerExchange::new(message, &random_word(), credential)
    {
        *challenge = Some(Box::new(begun));
        return Ok(answer);
    }
    let attempt = LoginAttempt::new(
        &broker.security,
        session.remote,
        format!("{mechanism}, port {}", session.remote.port()),
    );
    let proven = match (*mechanism, challenge) {
        (_, Some(challenge)) => attempt.scram(challenge, message).await,
        (Mechanism::Plain, _) if let Some((user, password)) = sasl::read_plain(message) => {
            attempt.password(user, password).await.map(|principal| (principal, String::new()))
        }
        (Mechanism::OauthBearer, _)
            if let Some((acting_as, token)) = sasl::read_bearer(message) =>
        {
            attempt.token(&token, acting_as.as_deref()).await.map(|it| (it, String::new()))
        }
        _ => attempt.refuse(None, "the message is malformed, or names two users").await,
    };
    session.sasl = SaslState::Failed;
    let failure = |cause| ApiError::new(ResponseError::SaslAuthenticationFailed, cause);
    let (principal, answer) = proven.map_err(failure)?;
    if session.principal.as_ref().is_some_and(|before| before.actor != principal.actor) {
        return Err(failure("A connection can't change its user.".to_owned()));
    }
    (session.sasl, session.principal) =
        (SaslState::Resting, Some(Arc::new(limited(broker, principal))));
    Ok(answer)
}

fn limited(broker: &Broker, mut principal: Principal) -> Principal {
    let limit =
        broker.security.config.session_time_max.and_then(|it| Instant::now().checked_add(it));
    principal.expires = principal.expires.into_iter().chain(limit).min();
    principal
}
