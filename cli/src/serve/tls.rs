//! The flags that put a node's ports under TLS.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use esker_host::network::tls::{Files, Pem, Tls};

use super::listener::Listener;

#[derive(clap::Args)]
#[command(next_help_heading = "TLS, with files in PEM")]
pub struct TlsFlags {
    /// Serve Kafka and HTTP over TLS alone, with this certificate and its chain
    #[arg(long, env = "ESKER_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, env = "ESKER_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Serve only clients with a certificate from these authorities
    #[arg(long, env = "ESKER_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// The certificate and chain that this node presents to its peers
    #[arg(long, env = "ESKER_PEER_TLS_CERT", value_name = "FILE")]
    peer_tls_cert: Option<PathBuf>,
    /// The key of --peer-tls-cert
    #[arg(long, env = "ESKER_PEER_TLS_KEY", value_name = "FILE")]
    peer_tls_key: Option<PathBuf>,
    /// Accept only peers that have a certificate from these authorities
    #[arg(long, env = "ESKER_PEER_TLS_CA", value_name = "FILE")]
    peer_tls_ca: Option<PathBuf>,
}

impl TlsFlags {
    pub fn checks_clients(&self) -> bool {
        self.tls_client_ca.is_some()
    }

    pub fn checks_peers(&self) -> bool {
        self.peer_tls_ca.is_some()
    }

    /// A listener that has SASL asks for certificates only if it says so itself.
    pub fn client_ca_of(&self, listener: &Listener) -> Option<PathBuf> {
        let inherited =
            self.tls_client_ca.clone().filter(|_| listener.has_tls && !listener.has_sasl);
        listener.files[2].clone().or(inherited)
    }

    // clap's own rules for flags that go together would not see what the config file has set.

    pub fn for_clients(&self) -> Result<Option<Tls>> {
        match (&self.tls_cert, &self.tls_key, self.tls_client_ca.clone()) {
            (None, None, None) => Ok(None),
            (Some(certificate), Some(key), authorities) => load(certificate, key, authorities),
            _ => bail!("TLS for clients needs both --tls-cert and --tls-key"),
        }
    }

    pub fn for_peers(&self) -> Result<Option<Tls>> {
        match (&self.peer_tls_cert, &self.peer_tls_key, self.peer_tls_ca.clone()) {
            (None, None, None) => Ok(None),
            (Some(certificate), Some(key), ca @ Some(_)) => load(certificate, key, ca),
            _ => bail!("TLS between nodes needs --peer-tls-cert, --peer-tls-key and --peer-tls-ca"),
        }
    }

    pub fn for_listener(&self, listener: &Listener) -> Result<Option<Tls>> {
        let [certificate, key, _] = &listener.files;
        match (
            certificate.as_ref().or(self.tls_cert.as_ref()),
            key.as_ref().or(self.tls_key.as_ref()),
        ) {
            _ if !listener.has_tls => Ok(None),
            (Some(certificate), Some(key)) => load(certificate, key, self.client_ca_of(listener)),
            _ => bail!(
                "listener {} needs cert= and key=, or --tls-cert and --tls-key",
                listener.name
            ),
        }
    }
}

fn load(certificate: &Path, key: &Path, authorities: Option<PathBuf>) -> Result<Option<Tls>> {
    let identity = Some((Pem::File(certificate.into()), Pem::File(key.into())));
    Ok(Some(Tls::load(Files { identity, authorities: authorities.map(Pem::File) })?))
}
