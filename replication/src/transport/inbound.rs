//! Answering the connections that peers open.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use esker_host::network::{Connection, Frames, Listener, Writer};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::connection::write_all;
use super::state::{PEER_TIMEOUT, Transport};
use crate::message::{self, Hello, Request, Response};

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// A leader that still wants to send asks again, so requests that were given up do not pile up.
const ADMIT_WAIT_MAX: Duration = Duration::from_secs(30);
const REQUESTS_IN_FLIGHT_MAX: usize = 32 << 10;

impl Transport {
    /// The future is boxed so that it is compiled here, and optimised for speed, whoever spawns it.
    pub fn serve(self: Arc<Self>, listener: Box<dyn Listener>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            tokio::join!(biased; self.heartbeats.record_liveness(&self.threads), self.accept(listener));
        })
    }

    async fn accept(self: &Arc<Self>, listener: Box<dyn Listener>) {
        loop {
            match listener.accept().await {
                Ok(connection) => {
                    let (transport, remote) = (self.clone(), connection.remote);
                    tokio::spawn(async move {
                        let Err(error) = transport.answer(connection).await;
                        tracing::debug!(%remote, %error, "a peer's connection has closed");
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "can't accept a peer");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn answer(self: Arc<Self>, mut connection: Connection) -> io::Result<Infallible> {
        let mut frames = Frames::new(connection.reader, self.buffers.clone());
        let (hello, is_for_heartbeats) =
            match message::decode(timeout(PEER_TIMEOUT, frames.next()).await??)?.1 {
                Request::Hello(hello) => (hello, false),
                Request::Heartbeats(hello) if self.is_member(&hello) => (hello, true),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
        connection.writer.send(&message::encode(0, &Response::Hello(self.hello()), vec![])).await?;
        self.versions.check(&hello)?;
        self.check_for_rollback(&hello);
        if self.is_member(&hello) {
            self.add_peer(hello.id.node, &hello.address);
        }
        if is_for_heartbeats {
            let pongs = self.clone().answer_pings(frames.into_reader(), connection.writer);
            return self.heartbeats.runtime.spawn(pongs).await?;
        }
        let thread = self.threads.get(hello.thread.into()).clone();
        let requests = async move {
            let (reader, writer) = connection.writer.relocate(frames.into_reader())?;
            self.answer_requests(hello, Frames::new(reader, self.buffers.clone()), writer).await
        };
        thread.spawn(requests).await?
    }

    async fn answer_requests(
        &self,
        hello: Hello,
        frames: Frames,
        writer: Box<dyn Writer>,
    ) -> io::Result<Infallible> {
        let (outbox, queued) = mpsc::unbounded_channel();
        let requests =
            stream::try_unfold(frames, async |mut frames| Ok(Some((frames.next().await?, frames))));
        // Requests start in the order they came. Tokio's task budget could put off one's first step
        // until after the next one's, and a follower must see a leader's appends in order.
        let answers = requests.map(|frame: io::Result<Bytes>| {
            tokio::task::unconstrained(async {
                let (number, request, payload) = message::decode(frame?)?;
                let response = match request {
                    Request::Call(request) => self.call_service(hello.clone(), request).await,
                    _ if !self.is_member(&hello) => {
                        return Err(io::ErrorKind::PermissionDenied.into());
                    }
                    Request::Hello(_) | Request::Heartbeats(_) | Request::Ping => {
                        return Err(io::ErrorKind::InvalidData.into());
                    }
                    Request::Admit(size_bytes) => {
                        let admitting = self.follower_throttle.admit(size_bytes);
                        let admitted = timeout(ADMIT_WAIT_MAX, admitting).await;
                        admitted.map_or(Response::Throttled, |()| Response::Admitted)
                    }
                    Request::Raft(group, to, request) => {
                        match self.replica(group).filter(|_| to == self.me) {
                            Some(replica) => replica.answer(request, payload).await?,
                            None => Response::Absent,
                        }
                    }
                };
                outbox.send(message::encode(number, &response, vec![])).map_err(io::Error::other)
            })
        });
        let reading = answers.buffer_unordered(REQUESTS_IN_FLIGHT_MAX).try_collect::<()>();
        Ok(tokio::try_join!(biased; reading, write_all(writer, queued))?.1)
    }

    async fn call_service(&self, from: Hello, request: Bytes) -> Response {
        match self.service.get().and_then(Weak::upgrade) {
            Some(service) => Response::Called(service.call(from, request).await),
            None => Response::Absent,
        }
    }
}
