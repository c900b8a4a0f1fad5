//! TLS over the operating system's TCP, with certificates that can be replaced while it runs.

mod credentials;
mod listener;
mod stream;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_cert::Certificate;
use x509_cert::der::Decode;

use super::{Connection, Listener, Network, names, tcp};
use credentials::Credentials;
pub use credentials::{Files, Pem};
pub use listener::TlsListener;

pub type Stream = tokio_rustls::TlsStream<TcpStream>;

const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(10);
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// Anyone can fail a handshake, so only one in this long is logged.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

/// The subject of the other side's certificate, in the form of RFC 4514.
pub fn subject(stream: &Stream) -> io::Result<Option<String>> {
    let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let parsed =
        shown.map(|der| Certificate::from_der(der)).transpose().map_err(io::Error::other)?;
    Ok(parsed.map(|certificate| certificate.tbs_certificate().subject().to_string()))
}

/// Clones share their credentials.
#[derive(Clone)]
pub struct Tls(Arc<Shared>);

struct Shared {
    files: Files,
    credentials: Mutex<Credentials>,
    complained: Mutex<Option<Instant>>,
}

impl Tls {
    /// An error names the file at fault.
    pub fn load(files: Files) -> io::Result<Tls> {
        let credentials = Mutex::new(files.load()?);
        Ok(Tls(Arc::new(Shared { files, credentials, complained: Mutex::default() })))
    }

    /// Whether a listener takes only those with a certificate.
    pub fn checks_clients(&self) -> bool {
        self.0.files.authorities.is_some()
    }

    /// Takes up changed files for new connections. Faulty ones leave the last good ones in use.
    pub async fn follow_files(self) {
        let (mut seen, mut tried) = (Vec::new(), Vec::new());
        loop {
            sleep(RELOAD_INTERVAL).await;
            let this = self.clone();
            let now =
                crate::spawn_blocking(move || this.0.files.contents()).await.unwrap_or_default();
            // A certificate and its key are not replaced at once, so they are left to settle.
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
        self.conclude(address, connector.connect(name, socket)).await
    }

    async fn answer(&self, socket: TcpStream) -> io::Result<Stream> {
        let config = self.0.credentials.lock().server.clone();
        let acceptor = TlsAcceptor::from(config.ok_or(io::ErrorKind::Unsupported)?);
        let remote = socket.peer_addr()?.to_string();
        self.conclude(&remote, acceptor.accept(tcp::tuned(socket)?)).await
    }

    async fn conclude(
        &self,
        remote: &str,
        handshake: impl Future<Output = io::Result<impl Into<Stream>>>,
    ) -> io::Result<Stream> {
        let shaken = timeout(HANDSHAKE_TIME_MAX, handshake).await?;
        if let Err(error) = &shaken
            && error.kind() == io::ErrorKind::InvalidData
            && let mut complained = self.0.complained.lock()
            && complained.is_none_or(|at| at.elapsed() >= COMPLAINT_INTERVAL)
        {
            *complained = Some(Instant::now());
            tracing::warn!(%remote, "a TLS handshake has failed: {error}");
        }
        shaken.map(Into::into)
    }
}

#[async_trait]
impl Network for Tls {
    async fn listen(&self, address: &str) -> io::Result<Box<dyn Listener>> {
        Ok(Box::new(TlsListener::new(self.clone(), tokio::net::TcpListener::bind(address).await?)))
    }

    async fn connect(&self, address: &str) -> io::Result<Connection> {
        stream::split(self.open(address).await?)
    }
}
