//! The flags that put a node's ports under TLS.

use std::path::PathBuf;

use anyhow::{Result, bail};
use esker_host::network::tls::{Files, Tls};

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
    /// The certificate that this node shows the others, and its chain
    #[arg(long, env = "ESKER_PEER_TLS_CERT", value_name = "FILE")]
    peer_tls_cert: Option<PathBuf>,
    /// The key of --peer-tls-cert
    #[arg(long, env = "ESKER_PEER_TLS_KEY", value_name = "FILE")]
    peer_tls_key: Option<PathBuf>,
    /// Take only those with a certificate from these authorities for nodes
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

    /// For clients, and for peers. clap's own rules would not see what the config file has set.
    pub fn load(self) -> Result<(Option<Tls>, Option<Tls>)> {
        let load = |certificate, key, authorities| {
            Tls::load(Files { identity: Some((certificate, key)), authorities }).map(Some)
        };
        let clients = match (self.tls_cert, self.tls_key, self.tls_client_ca) {
            (None, None, None) => None,
            (Some(certificate), Some(key), authorities) => load(certificate, key, authorities)?,
            _ => bail!("TLS for clients needs both --tls-cert and --tls-key"),
        };
        let peers = match (self.peer_tls_cert, self.peer_tls_key, self.peer_tls_ca) {
            (None, None, None) => None,
            (Some(certificate), Some(key), Some(ca)) => load(certificate, key, Some(ca))?,
            _ => bail!("TLS between nodes needs --peer-tls-cert, --peer-tls-key and --peer-tls-ca"),
        };
        Ok((clients, peers))
    }
}
