//! Accepts HTTP connections, with limits on their number and on how long each may be idle.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use esker_host::network::tls::{self, Tls, TlsListener};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The time allowed for a request's head, counted from the last response.
const IDLE_TIME_MAX: Duration = Duration::from_secs(60);
const HEAD_BYTES_MAX: usize = 32 << 10;

/// The other end of a request's connection.
#[derive(Clone)]
pub struct Remote {
    pub address: SocketAddr,
    /// The subject of the client's certificate.
    pub subject: Option<String>,
}

pub async fn serve(
    listener: TcpListener,
    tls: Option<Tls>,
    connections_max: usize,
    routes: Router,
) {
    let permits = Arc::new(Semaphore::new(connections_max.min(Semaphore::MAX_PERMITS)));
    let listener = match tls {
        Some(tls) => Ok(TlsListener::new(tls, listener)),
        None => Err(listener),
    };
    loop {
        let permit = || permits.clone().try_acquire_owned().map_err(io::Error::other);
        let accepted = async {
            match &listener {
                Ok(secure) => {
                    let stream = secure.next().await?;
                    let address = stream.get_ref().0.peer_addr()?;
                    let remote = Remote { address, subject: tls::subject(&stream)? };
                    tokio::spawn(serve_connection(stream, remote, routes.clone(), permit()?));
                }
                Err(plain) => {
                    let (stream, address) = plain.accept().await?;
                    stream.set_nodelay(true)?;
                    let remote = Remote { address, subject: None };
                    tokio::spawn(serve_connection(stream, remote, routes.clone(), permit()?));
                }
            }
            io::Result::Ok(())
        };
        // Only an operating system error, such as running out of file descriptors, would recur at
        // once.
        if accepted.await.is_err_and(|error| error.raw_os_error().is_some()) {
            sleep(ACCEPT_PAUSE).await;
        }
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    remote: Remote,
    routes: Router,
    _seat: OwnedSemaphorePermit,
) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request| {
        request.extensions_mut().insert(remote.clone());
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIME_MAX).max_buf_size(HEAD_BYTES_MAX);
    http.serve_connection(TokioIo::new(stream), service).await.ok();
}
