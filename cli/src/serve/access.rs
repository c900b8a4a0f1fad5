//! The flags for logins and administrators.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::builder::BoolishValueParser;
use esker_access::sasl::Mechanism;
use esker_access::token::Expected;
use esker_access::{NAME_BYTES_MAX, principal_of};
use esker_server::SecurityConfig;

use esker_credentials::{mechanism, secret_from};

#[derive(clap::Args)]
#[command(next_help_heading = "Logins")]
pub struct AccessFlags {
    /// Have the clients of --listen and --http-listen log in, and deny what no ACL allows
    #[arg(long, env = "ESKER_SASL", value_parser = BoolishValueParser::new())]
    pub sasl: bool,
    /// The SASL mechanisms to offer [default: SCRAM-SHA-512, SCRAM-SHA-256, PLAIN, and OAUTHBEARER if --oauth-jwks is set]
    #[arg(long, env = "ESKER_SASL_MECHANISMS", value_name = "NAME,…", value_delimiter = ',')]
    #[arg(value_parser = mechanism)]
    sasl_mechanisms: Vec<Mechanism>,
    /// Have clients log in again after this long [default: when their token expires]
    #[arg(long, env = "ESKER_REAUTHENTICATE_AFTER", value_name = "TIME")]
    #[arg(value_parser = humantime::parse_duration)]
    reauthenticate_after: Option<Duration>,
    /// The first administrator, who is made if the cluster has no ACLs
    #[arg(long, env = "ESKER_ADMIN_USER", value_name = "NAME", default_value = "admin")]
    admin_user: String,
    /// A file with that user's password, which may instead be in ESKER_ADMIN_PASSWORD
    #[arg(long, env = "ESKER_ADMIN_PASSWORD_FILE", value_name = "FILE")]
    admin_password_file: Option<PathBuf>,
    /// Users or certificate subjects that bypass all ACLs, separated by semicolons
    #[arg(long, env = "ESKER_SUPER_USERS", value_name = "NAME;…", value_delimiter = ';')]
    super_users: Vec<String>,
    /// The keys of a token issuer: a JWKS file, or its URL
    #[arg(long, env = "ESKER_OAUTH_JWKS", value_name = "FILE|URL")]
    oauth_jwks: Option<String>,
    /// The audience that a token must be for
    #[arg(long, env = "ESKER_OAUTH_AUDIENCE", value_name = "NAME")]
    oauth_audience: Option<String>,
    /// The issuer that a token must name [default: any]
    #[arg(long, env = "ESKER_OAUTH_ISSUER", value_name = "NAME")]
    oauth_issuer: Option<String>,
    /// The claim that names a token's user
    #[arg(long, env = "ESKER_OAUTH_USER_CLAIM", value_name = "NAME", default_value = "sub")]
    oauth_user_claim: String,
    /// Where to write the audit log [default: audit in --data-dir, if clients authenticate]
    #[arg(long, env = "ESKER_AUDIT_DIR", value_name = "DIR")]
    pub audit_dir: Option<PathBuf>,
}

impl AccessFlags {
    pub fn load(self, authenticates: bool) -> Result<SecurityConfig> {
        let password = secret_from(self.admin_password_file.as_deref(), "ESKER_ADMIN_PASSWORD")?;
        let tokens = match (self.oauth_jwks, self.oauth_audience, self.oauth_issuer) {
            (Some(keys), Some(audience), issuer) => {
                Some((keys, Expected { audience, issuer, user_claim: self.oauth_user_claim }))
            }
            (None, None, None) => None,
            _ => bail!("tokens need both --oauth-jwks and --oauth-audience"),
        };
        ensure!(
            authenticates
                || (password.is_none() && tokens.is_none() && self.super_users.is_empty()),
            "no listener asks who its clients are, so users and tokens would guard nothing: add --sasl"
        );
        ensure!(
            (1..=NAME_BYTES_MAX).contains(&self.admin_user.len()) && self.admin_user != "*",
            "--admin-user is not a user's name"
        );
        let is_possible = |it: &Mechanism| *it != Mechanism::OauthBearer || tokens.is_some();
        ensure!(self.sasl_mechanisms.iter().all(is_possible), "OAUTHBEARER needs --oauth-jwks");
        let mechanisms = match self.sasl_mechanisms.is_empty() {
            true => Mechanism::ALL.iter().copied().filter(is_possible).collect(),
            false => self.sasl_mechanisms,
        };
        let names = self.super_users.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
        Ok(SecurityConfig {
            mechanisms,
            super_users: names
                .map(|it| principal_of(it.strip_prefix("User:").unwrap_or(it)))
                .collect(),
            first_admin: password.map(|password| (self.admin_user, password)),
            tokens,
            session_time_max: self.reauthenticate_after.filter(|time| !time.is_zero()),
        })
    }
}
