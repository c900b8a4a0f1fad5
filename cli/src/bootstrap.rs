//! The flags that every client command shares.

use std::path::PathBuf;

use anyhow::Result;
use esker_client::Client;
use esker_host::network::tls::{Files, Tls};

#[derive(clap::Args)]
pub struct Bootstrap {
    /// Any node's Kafka address, or several with commas between
    #[arg(long, global = true, env = "ESKER_BOOTSTRAP", value_name = "HOST:PORT")]
    #[arg(default_value = "127.0.0.1:9092")]
    bootstrap: String,
    /// Connect over TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "ESKER_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// The certificate to show, for nodes that ask for one
    #[arg(long, global = true, env = "ESKER_TLS_CLIENT_CERT", value_name = "FILE")]
    tls_client_cert: Option<PathBuf>,
    /// The key of --tls-client-cert
    #[arg(long, global = true, env = "ESKER_TLS_CLIENT_KEY", value_name = "FILE")]
    tls_client_key: Option<PathBuf>,
}

impl Bootstrap {
    pub async fn connect(&self) -> Result<Client> {
        let identity = self.tls_client_cert.clone().zip(self.tls_client_key.clone());
        let shows_none = self.tls_client_cert.is_none() && self.tls_client_key.is_none();
        anyhow::ensure!(
            shows_none || identity.is_some() && self.tls_ca.is_some(),
            "a certificate needs --tls-client-cert, --tls-client-key and --tls-ca"
        );
        let files = self.tls_ca.clone().map(|ca| Files { identity, authorities: Some(ca) });
        Ok(Client::connect_with(&self.bootstrap, files.map(Tls::load).transpose()?).await?)
    }
}
