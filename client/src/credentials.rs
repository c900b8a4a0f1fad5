//! How a client secures its connections and identifies itself.

use std::sync::Arc;

use esker_access::Secret;
use esker_access::sasl::Mechanism;
use esker_host::network::tls::Tls;
use futures::future::BoxFuture;

/// How a client secures its connections, and says who it is.
#[derive(Clone, Default)]
pub struct Credentials {
    pub tls: Option<Tls>,
    pub login: Option<Login>,
}

/// Called once for each connection. Its error is a message for the user.
pub type TokenSource = Arc<dyn Fn() -> BoxFuture<'static, Result<Secret, String>> + Send + Sync>;

#[derive(Clone)]
pub enum Login {
    Password { mechanism: Mechanism, user: String, password: Secret },
    Token(TokenSource),
}
