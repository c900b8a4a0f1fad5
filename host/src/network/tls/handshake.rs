//! Both sides of a TLS handshake, and reloading the certificates that they use.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::credentials::{Credentials, Files};
use super::stream::Stream;
use crate::network::{names, tcp};

const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Anyone can fail a handshake, so at most one failure is logged in this interval.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// Clones share their credentials.
#[derive(Clone)]
pub struct Tls(Arc<Shared>);

struct Shared {
    files: Files,
    credentials: Mutex<Credentials>,
    warned_at: Mutex<Option<Instant>>,
}

impl Tls {
    /// An error names the file at fault.
    pub fn load(files: Files) -> io::Result<Tls> {
        let credentials = Mutex::new(files.load()?);
        Ok(Tls(Arc::new(Shared { files, credentials, warned_at: Mutex::default() })))
    }

    /// Whether a listener requires a client certificate.
    pub fn checks_clients(&self) -> bool {
        self.0.files.authorities.is_some()
    }

    /// Reloads the files when they change, for new connections. If the new files are invalid, the
    /// last valid ones stay in use.
    pub async fn follow_files(self) {
        let (mut seen, mut tried) = (Vec::new(), Vec::new());
        loop {
            sleep(RELOAD_INTERVAL).await;
            let this = self.clone();
            let now =
                crate::spawn_blocking(move || this.0.files.contents()).await.unwrap_or_default();
            // A certificate and its key are not replaced atomically, so the files are loaded only
            // once two reads in a row agree.
            if now == seen && now != tried {
                match self.0.files.load() {
                    Ok(credentials) => *self.0.credentials.lock() = credentials,
                    Err(error) => tracing::warn!("keeping the old certificates: {error}"),
                }
                tried = now.clone();
            }
            seen = now;
        }
    }

    /// Connects to `host:port`, whose certificate must name that host. An error of the kind
    /// `InvalidData` is a refusal by either side.
    pub async fn open(&self, address: &str) -> io::Result<Stream> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
        let name = name.map_err(io::Error::other)?;
        let socket = tcp::tuned(names::connect(address).await?)?;
        let connector = TlsConnector::from(self.0.credentials.lock().client.clone());
        self.finish_handshake(address, connector.connect(name, socket)).await
    }

    pub(super) async fn answer(&self, socket: TcpStream) -> io::Result<Stream> {
        let config = self.0.credentials.lock().server.clone();
        let acceptor = TlsAcceptor::from(config.ok_or(io::ErrorKind::Unsupported)?);
        let remote = socket.peer_addr()?.to_string();
        self.finish_handshake(&remote, acceptor.accept(tcp::tuned(socket)?)).await
    }

    async fn finish_handshake(
        &self,
        remote: &str,
        handshake: impl Future<Output = io::Result<impl Into<Stream>>>,
    ) -> io::Result<Stream> {
        let result = timeout(HANDSHAKE_TIME_MAX, handshake).await?;
        if let Err(error) = &result
            && error.kind() == io::ErrorKind::InvalidData
            && let mut warned_at = self.0.warned_at.lock()
            && warned_at.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL)
        {
            *warned_at = Some(Instant::now());
            tracing::warn!(%remote, "a TLS handshake has failed: {error}");
        }
        result.map(Into::into)
    }
}
