//! Calls between nodes, apart from Raft's own messages.
//!
//! Each call is a type that implements [`PeerCall`]. The part of the server that answers a call
//! registers its handler with [`Peers::register`] before the node starts to serve its peers.
//!
//! | Bytes | A request |
//! |---|---|
//! | 1 | the length of the call's name |
//! | n | the name |
//! | the rest | the request, as MessagePack with named fields |
//!
//! A response is MessagePack too. An empty response means that the call was refused.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use esker_replication::{Hello, Service, Transport};
use esker_types::NodeId;
use esker_types::envelope::{pack, unpack};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub trait PeerCall: Serialize + DeserializeOwned + Send + 'static {
    /// Identifies the call between nodes, so it must be unique and must never change.
    const NAME: &str;
    type Response: Serialize + DeserializeOwned + Send + 'static;
}

/// A handler gives `None` if the part that registered it has been dropped.
type LocalHandler<C> =
    Arc<dyn Fn(C) -> Option<BoxFuture<'static, <C as PeerCall>::Response>> + Send + Sync>;
/// This one also gives `None` for a request that is malformed or not allowed.
type RemoteHandler = Arc<dyn Fn(Hello, &[u8]) -> Option<BoxFuture<'static, Bytes>> + Send + Sync>;

pub struct Peers {
    transport: Arc<Transport>,
    /// Each value is the [`LocalHandler`] of the call with that name.
    local: RwLock<BTreeMap<&'static str, Box<dyn Any + Send + Sync>>>,
    remote: RwLock<BTreeMap<&'static str, RemoteHandler>>,
}

impl Peers {
    pub fn new(transport: Arc<Transport>) -> Arc<Peers> {
        Arc::new(Peers { transport, local: RwLock::default(), remote: RwLock::default() })
    }

    /// Has `handler` answer the calls of type `C` that come from this node or from its cluster.
    pub fn register<P, C, F>(&self, part: &Arc<P>, handler: fn(Arc<P>, C) -> F)
    where
        P: Send + Sync + 'static,
        C: PeerCall,
        F: Future<Output = C::Response> + Send + 'static,
    {
        // The parts own this registry, so it must not own them.
        let part = Arc::downgrade(part);
        let local: LocalHandler<C> =
            Arc::new(move |request| Some(handler(part.upgrade()?, request).boxed()));
        self.local.write().insert(C::NAME, Box::new(local.clone()));
        let transport = self.transport.clone();
        self.register_remote(move |from, request: C| {
            if from.cluster == transport.cluster() { local(request) } else { None }
        });
    }

    /// Like [`Peers::register`], for a call that comes from nodes that are not in the cluster yet.
    pub(crate) fn register_for_any_node<P, C, F>(
        &self,
        part: &Arc<P>,
        handler: fn(Arc<P>, Hello, C) -> F,
    ) where
        P: Send + Sync + 'static,
        C: PeerCall,
        F: Future<Output = C::Response> + Send + 'static,
    {
        let part = Arc::downgrade(part);
        self.register_remote(move |from, request: C| {
            Some(handler(part.upgrade()?, from, request).boxed())
        });
    }

    fn register_remote<C: PeerCall>(
        &self,
        handler: impl Fn(Hello, C) -> Option<BoxFuture<'static, C::Response>> + Send + Sync + 'static,
    ) {
        let remote: RemoteHandler = Arc::new(move |from, body| {
            let answering = handler(from, unpack(body).ok()?)?;
            Some(answering.map(|response| pack(&response).into()).boxed())
        });
        let earlier = self.remote.write().insert(C::NAME, remote);
        assert!(earlier.is_none(), "two peer calls are named {}", C::NAME);
    }

    /// Starts to answer other nodes. Call it once every part has registered its handlers.
    pub fn serve(self: &Arc<Self>) {
        self.transport.set_service(Arc::downgrade(self) as Weak<Peers>);
    }

    /// `node` may be this node, and then nothing is serialized.
    pub async fn call<C: PeerCall>(&self, node: NodeId, request: C) -> io::Result<C::Response> {
        if node != self.transport.me().node {
            return decode(&self.transport.call(node, encode(request)).await?);
        }
        let handler = self
            .local
            .read()
            .get(C::NAME)
            .and_then(|it| it.downcast_ref::<LocalHandler<C>>())
            .cloned();
        let answering = handler.and_then(|handler| handler(request));
        Ok(answering.ok_or(io::ErrorKind::NotConnected)?.await)
    }

    /// For a node whose id is not known yet.
    pub(crate) async fn call_at<C: PeerCall>(
        &self,
        address: &str,
        request: C,
    ) -> io::Result<C::Response> {
        decode(&self.transport.call_at(address, encode(request)).await?)
    }

    fn answer(&self, from: Hello, request: &[u8]) -> Option<BoxFuture<'static, Bytes>> {
        let (name_bytes, rest) = request.split_first()?;
        let (name, body) = rest.split_at_checked((*name_bytes).into())?;
        let handler = self.remote.read().get(str::from_utf8(name).ok()?)?.clone();
        handler(from, body)
    }
}

impl Service for Peers {
    fn call(self: Arc<Self>, from: Hello, request: Bytes) -> BoxFuture<'static, Bytes> {
        self.answer(from, &request).unwrap_or_else(|| std::future::ready(Bytes::new()).boxed())
    }
}

fn encode<C: PeerCall>(request: C) -> Bytes {
    [&[C::NAME.len() as u8], C::NAME.as_bytes(), &pack(&request)].concat().into()
}

fn decode<T: DeserializeOwned>(response: &[u8]) -> io::Result<T> {
    unpack(response).map_err(io::Error::other)
}
