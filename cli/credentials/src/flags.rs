//! The TLS and SASL flags of client commands.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use esker_access::sasl::Mechanism;
use esker_host::network::tls::Pem;

use crate::properties;
use crate::secrets::{secret_from, token_file};
use crate::settings::{Settings, mechanism};

/// Defines the flags once for the cluster, and again with a prefix for a mirror's source.
macro_rules! flags {
    ($name:ident, $flag:literal, $variable:literal, $heading:literal) => {
        #[derive(clap::Args)]
        #[command(next_help_heading = $heading)]
        pub struct $name {
            /// A Kafka client's properties file, for Java or librdkafka
            #[arg(global = true, value_name = "FILE", id = concat!($flag, "command-config"))]
            #[arg(long = concat!($flag, "command-config"), env = concat!($variable, "COMMAND_CONFIG"))]
            properties: Option<PathBuf>,
            /// Connect over TLS, and trust the system's authorities
            #[arg(global = true, id = concat!($flag, "tls"), long = concat!($flag, "tls"))]
            #[arg(env = concat!($variable, "TLS"), value_parser = clap::builder::BoolishValueParser::new())]
            tls: bool,
            /// Connect over TLS, and trust the authorities in this PEM file
            #[arg(global = true, value_name = "FILE", id = concat!($flag, "tls-ca"))]
            #[arg(long = concat!($flag, "tls-ca"), env = concat!($variable, "TLS_CA"))]
            authorities: Option<PathBuf>,
            /// The client certificate, for nodes that require one
            #[arg(global = true, value_name = "FILE", id = concat!($flag, "tls-client-cert"))]
            #[arg(long = concat!($flag, "tls-client-cert"), env = concat!($variable, "TLS_CLIENT_CERT"))]
            certificate: Option<PathBuf>,
            /// The key of that certificate
            #[arg(global = true, value_name = "FILE", id = concat!($flag, "tls-client-key"))]
            #[arg(long = concat!($flag, "tls-client-key"), env = concat!($variable, "TLS_CLIENT_KEY"))]
            key: Option<PathBuf>,
            /// Log in as this user
            #[arg(global = true, value_name = "NAME", id = concat!($flag, "sasl-user"))]
            #[arg(long = concat!($flag, "sasl-user"), env = concat!($variable, "SASL_USER"))]
            user: Option<String>,
            #[arg(help = concat!("A file with the password, which may instead be in ", $variable, "SASL_PASSWORD"))]
            #[arg(global = true, value_name = "FILE", id = concat!($flag, "sasl-password-file"))]
            #[arg(long = concat!($flag, "sasl-password-file"), env = concat!($variable, "SASL_PASSWORD_FILE"))]
            password_file: Option<PathBuf>,
            /// SCRAM-SHA-512, SCRAM-SHA-256 or PLAIN [default: SCRAM-SHA-512]
            #[arg(global = true, value_name = "NAME", id = concat!($flag, "sasl-mechanism"))]
            #[arg(long = concat!($flag, "sasl-mechanism"), env = concat!($variable, "SASL_MECHANISM"))]
            #[arg(value_parser = mechanism)]
            mechanism: Option<Mechanism>,
            /// Log in with the OAuth token in this file, which is read for each connection
            #[arg(global = true, value_name = "FILE", id = concat!($flag, "sasl-token-file"))]
            #[arg(long = concat!($flag, "sasl-token-file"), env = concat!($variable, "SASL_TOKEN_FILE"))]
            token_file: Option<PathBuf>,
        }

        impl $name {
            pub fn settings(&self) -> Result<Settings> {
                let mut it = self.properties.as_deref().map_or(Ok(Settings::default()), properties::read)?;
                let pem = |path: &Option<PathBuf>| path.clone().map(Pem::File);
                it.add_tls(self.tls, pem(&self.authorities), [&self.certificate, &self.key].map(pem))?;
                let password = secret_from(self.password_file.as_deref(), concat!($variable, "SASL_PASSWORD"))?;
                it.password = password.or(it.password);
                it.user = self.user.clone().or(it.user);
                it.mechanism = self.mechanism.or(it.mechanism);
                if self.user.is_some() {
                    ensure!(self.token_file.is_none(), "give a user or a token file, and not both");
                    it.token = None;
                    it.mechanism.take_if(|it| *it == Mechanism::OauthBearer);
                }
                it.token = self.token_file.clone().map(token_file).or(it.token);
                Ok(it)
            }
        }
    };
}

flags!(Flags, "", "ESKER_", "Security");
flags!(SourceFlags, "from-", "ESKER_FROM_", "Security of the source");
