//! A client's connection settings, and the credentials that they yield.

use anyhow::{Result, bail};
use esker_access::Secret;
use esker_access::sasl::Mechanism;
use esker_client::{Credentials, Login, TokenSource};
use esker_host::network::tls::{Files, Pem, Tls};

/// What flags and a properties file can say.
#[derive(Default)]
pub struct Settings {
    pub bootstrap: Option<String>,
    pub(super) tls: Option<Files>,
    pub(super) mechanism: Option<Mechanism>,
    pub(super) user: Option<String>,
    pub(super) password: Option<Secret>,
    pub(super) token: Option<TokenSource>,
}

/// Whether one of Kafka's security protocols has SASL, and whether it has TLS.
pub fn security_protocol(name: &str) -> Result<(bool, bool), &'static str> {
    match name.to_ascii_uppercase().as_str() {
        "PLAINTEXT" => Ok((false, false)),
        "SSL" => Ok((false, true)),
        "SASL_PLAINTEXT" => Ok((true, false)),
        "SASL_SSL" => Ok((true, true)),
        _ => Err("give PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"),
    }
}

pub fn mechanism(text: &str) -> Result<Mechanism, &'static str> {
    text.trim().parse().map_err(|_| "give SCRAM-SHA-512, SCRAM-SHA-256, PLAIN or OAUTHBEARER")
}

impl Settings {
    pub(super) fn add_tls(
        &mut self,
        is_on: bool,
        authorities: Option<Pem>,
        identity: [Option<Pem>; 2],
    ) -> Result<()> {
        let identity = match identity {
            [Some(certificate), Some(key)] => Some((certificate, key)),
            [None, None] => None,
            _ => bail!("a client's certificate and its key go together: give both"),
        };
        if is_on || authorities.is_some() || identity.is_some() {
            let old = self.tls.take().unwrap_or_default();
            let authorities = authorities.or(old.authorities);
            self.tls = Some(Files { identity: identity.or(old.identity), authorities });
        }
        Ok(())
    }

    pub fn credentials(self) -> Result<Credentials> {
        let mechanism = self.mechanism.unwrap_or(Mechanism::ScramSha512);
        let login = match (self.token, self.user, self.password) {
            (Some(source), ..) => Some(Login::Token(source)),
            _ if mechanism == Mechanism::OauthBearer => {
                bail!("OAUTHBEARER needs a token file, or sasl.oauthbearer.token.endpoint.url")
            }
            (_, Some(user), Some(password)) => Some(Login::Password { mechanism, user, password }),
            (_, Some(user), None) => {
                bail!(
                    "there is no password for {user}: give it in a file or a variable, as --help says"
                )
            }
            (_, None, None) if self.mechanism.is_none() => None,
            (_, None, _) => bail!("a login needs a user: name one, as --help says"),
        };
        Ok(Credentials { tls: self.tls.map(Tls::load).transpose()?, login })
    }
}
