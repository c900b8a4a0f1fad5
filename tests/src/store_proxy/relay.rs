//! Passes requests on to the store, or fails them, according to the current `Conditions`.

use std::error::Error;
use std::future::pending;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::conditions::{Conditions, StoreFault};
use super::paced::Paced;
use super::record::Recording;
use super::record::StoreRequest;

const SLOW_DOWN: &str = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
    <Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>";

type Payload = Either<Paced, Full<Bytes>>;
/// Closes the connection without a reply.
type RelayError = Box<dyn Error + Send + Sync>;

#[derive(Clone)]
pub(super) struct Relay {
    upstream_endpoint: Arc<str>,
    upstream: Client<HttpConnector, Payload>,
    conditions: watch::Receiver<Conditions>,
    requests: Arc<Mutex<Vec<Arc<Mutex<StoreRequest>>>>>,
}

impl Relay {
    pub(super) fn new(
        upstream_endpoint: &str,
        conditions: watch::Receiver<Conditions>,
        requests: Arc<Mutex<Vec<Arc<Mutex<StoreRequest>>>>>,
    ) -> Relay {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let upstream = Client::builder(TokioExecutor::new()).build(connector);
        let upstream_endpoint = upstream_endpoint.trim_end_matches('/').into();
        Relay { upstream_endpoint, upstream, conditions, requests }
    }

    pub async fn accept(self, listener: TcpListener) {
        loop {
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(self.clone().serve(stream));
        }
    }

    async fn serve(self, mut stream: TcpStream) {
        // Socket options fail only on a connection that is over anyway.
        let _ = stream.set_nodelay(true);
        let must_reset = Arc::new(AtomicBool::new(false));
        let service = service_fn(|request| {
            let (relay, must_reset) = (self.clone(), must_reset.clone());
            async move {
                if must_reset.load(Relaxed) {
                    return Err(io::ErrorKind::ConnectionReset.into());
                }
                let (head, body) = Request::into_parts(request);
                let recording = Arc::new(Recording::begin(&head));
                let fault = relay.conditions.borrow().fault;
                relay.requests.lock().unwrap().push(recording.0.clone());
                let response =
                    relay.answer(Request::from_parts(head, body), recording.clone()).await;
                let is_precondition_failed = response
                    .as_ref()
                    .is_ok_and(|reply| reply.status() == StatusCode::PRECONDITION_FAILED);
                must_reset.store(
                    is_precondition_failed && fault == StoreFault::ResetAfterRefusal,
                    Relaxed,
                );
                io::Result::Ok(response.map_err(io::Error::other)?.map(|body| {
                    body.map_frame(move |frame| {
                        recording.replied(frame.data_ref().map_or(0, Bytes::len));
                        frame
                    })
                }))
            }
        });
        let connection = http1::Builder::new().serve_connection(TokioIo::new(&mut stream), service);
        let is_down = tokio::select! {
            biased;
            () = self.until(|fault| fault == StoreFault::Down) => true,
            _ = connection => false,
        };
        if is_down || must_reset.load(Relaxed) {
            let _ = stream.set_zero_linger();
        }
    }

    async fn answer(
        self,
        mut request: Request<Incoming>,
        recording: Arc<Recording>,
    ) -> Result<Response<Payload>, RelayError> {
        let Conditions { fault, first_byte, bytes_per_second } = *self.conditions.borrow();
        if !first_byte.is_zero() {
            tokio::time::sleep(first_byte).await;
        }
        // The Host header stays as it came, because the signature covers it.
        *request.uri_mut() = format!("{}{}", self.upstream_endpoint, request.uri()).parse()?;
        let (head, body) = request.into_parts();
        let mut body = Paced::new(body, bytes_per_second);
        let puts = |part| {
            let request = recording.0.lock().unwrap();
            request.method == "PUT" && request.path.contains(part)
        };
        let is_matched = match fault {
            StoreFault::HoldFragments => puts(".fragment"),
            StoreFault::HoldRoots => puts("/roots/"),
            StoreFault::SwallowRecords => puts(".fragment") || puts("/tails/"),
            _ => false,
        };
        let response = match fault {
            StoreFault::Down => return Err("the store is down".into()),
            StoreFault::Hang => {
                // Read the body first. Only then can the proxy see the sender disconnect.
                body.collect().await?;
                pending().await
            }
            StoreFault::Throttle => {
                body.collect().await?;
                let response = Response::builder().status(StatusCode::SERVICE_UNAVAILABLE);
                return Ok(response.body(Either::Right(SLOW_DOWN.into()))?);
            }
            StoreFault::HoldFragments | StoreFault::HoldRoots if is_matched => {
                let whole = Either::Right(body.collect().await?.to_bytes().into());
                let held = tokio::spawn(async move {
                    let _under_way = recording;
                    self.until(|now| now != fault).await;
                    self.upstream.request(Request::from_parts(head, whole)).await
                });
                held.await??
            }
            StoreFault::SwallowRecords if is_matched => {
                while body.frame().await.transpose()?.is_some() {}
                let response = Response::builder().header("ETag", "\"swallowed\"");
                return Ok(response.body(Either::Right(Full::default()))?);
            }
            _ => self.upstream.request(Request::from_parts(head, Either::Left(body))).await?,
        };
        if fault == StoreFault::IgnoreCreateOnly
            && response.status() == StatusCode::PRECONDITION_FAILED
        {
            let response = Response::builder().header("ETag", "\"ignored\"");
            return Ok(response.body(Either::Right(Full::default()))?);
        }
        if fault == StoreFault::LoseReplies {
            return Err("the reply is lost".into());
        }
        Ok(response.map(|body| Either::Left(Paced::new(body, bytes_per_second))))
    }

    /// Also returns when the proxy has been dropped.
    async fn until(&self, holds: impl Fn(StoreFault) -> bool) {
        let _ = self.conditions.clone().wait_for(|now| holds(now.fault)).await;
    }
}
