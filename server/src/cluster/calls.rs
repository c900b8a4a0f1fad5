//! What nodes ask of each other, apart from Raft. Both ways it is MessagePack with named fields.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_coordinator::catalog;
use esker_coordinator::groups::queues::ask::{self as queues_ask, Extent};
use esker_coordinator::groups::{Ask, Marker, Participant};
use esker_replication::{GroupId, Hello, Mesh, ReplicaId, Service};
use esker_segment::envelope::{pack, unpack};
use esker_segment::{NodeId, Offset, PartitionId};
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{forming, members};
use crate::monitor::{lag, vitals};
use crate::node::Node;
use crate::queues::{self, Hold};
use crate::reach::Chore;
use crate::{archive, transactions};

/// Calls share a connection with the votes, which must not wait behind them.
const READ_BYTES_MAX: usize = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// The cluster's [`Membership`](crate::identity::Membership). A stranger may ask.
    Describe,
    /// Registers the caller, and gives the catalog's version after that. A stranger may ask.
    Join(catalog::Node),
    /// A catalog command, for its leader.
    Propose(Bytes),
    /// The version of the node's catalog.
    Version,
    /// Answers once the node's catalog has this version, or after a moment.
    Reach(u64),
    /// Whether the catalog's leader knows that the member has been removed or replaced.
    IsOusted(ReplicaId),
    /// A partition's committed batches from an offset, if the node has them on its disk.
    Read(PartitionId, Offset),
    /// Has the leader of the catalog or of a shard publish it in the bucket.
    Publish(GroupId),
    /// Whether the node's replica of a group is known not to be behind the bucket, or is trusted.
    MayServe(GroupId),
    /// Has a leader hand over to the preferred one.
    Hurry(Vec<GroupId>),
    /// For the leader of a shard, about a transaction.
    Transact(u16, Ask),
    /// A marker from a shard, for participants that the node leads. Gives those that it failed.
    Mark(u16, Marker, Vec<Participant>),
    /// For the leader of a shard, about its queues.
    Queue(u16, queues_ask::Ask),
    /// Whose producers a shard's queues hold back.
    Hold(u16, Vec<Hold>),
    /// Gives those partitions that differ from what is known, or waits this long for any to.
    Watch(Vec<(PartitionId, Option<Extent>)>, Duration),
    /// For the leader of a partition.
    Chore(PartitionId, Chore),
    /// Where the records are, of those partitions that the node leads.
    Rows(Vec<PartitionId>),
    /// For the leader of a shard.
    Lags(u16, lag::Wanted),
    Vitals,
}

pub async fn call<T: DeserializeOwned>(mesh: &Mesh, node: NodeId, call: &Call) -> io::Result<T> {
    unpack(&mesh.call(node, pack(call).into()).await?).map_err(io::Error::other)
}

pub async fn call_at<T: DeserializeOwned>(
    mesh: &Mesh,
    address: &str,
    call: &Call,
) -> io::Result<T> {
    unpack(&mesh.call_at(address, pack(call).into()).await?).map_err(io::Error::other)
}

impl Node {
    /// Like [`call`], but `node` may be this one.
    pub async fn ask<T: DeserializeOwned>(
        self: &Arc<Self>,
        node: NodeId,
        request: Call,
    ) -> io::Result<T> {
        match node == self.id() {
            true => unpack(&self.answer_boxed(request).await).map_err(io::Error::other),
            false => call(&self.mesh, node, &request).await,
        }
    }

    /// So that each caller's future does not hold a copy of every answer's.
    fn answer_boxed(self: &Arc<Self>, request: Call) -> BoxFuture<'_, Vec<u8>> {
        self.answer_member(request).boxed()
    }

    async fn answer_member(self: &Arc<Self>, request: Call) -> Vec<u8> {
        match request {
            Call::Propose(command) => pack(&self.cluster.propose(command).await),
            Call::Version => pack(&self.catalog().version),
            Call::Reach(version) => {
                timeout(super::COMMAND_TIME_MAX, self.cluster.reach(version)).await.ok();
                pack(&())
            }
            Call::IsOusted(id) => {
                let is_sure = self.cluster.replica().leading().is_some()
                    && self.cluster.replica().confirm().await.is_ok();
                pack(&(is_sure && members(&self.catalog(), [id.node]) != [id]))
            }
            Call::Read(id, from) => {
                let runs =
                    self.replicas.partition(id).and_then(|it| it.map(from, READ_BYTES_MAX).ok());
                pack(&runs.unwrap_or_default())
            }
            Call::Publish(group) => {
                pack(&archive::publish(self, group).await.map_err(|it| it.to_string()))
            }
            Call::MayServe(group) => pack(&crate::rollback::may_serve(self, group)),
            Call::Hurry(groups) => {
                groups
                    .into_iter()
                    .filter_map(|group| self.replica(group))
                    .for_each(|it| it.hurry());
                pack(&())
            }
            Call::Transact(shard, ask) => {
                pack(&transactions::ask_here(self, shard, ask).await.map_err(|error| error.code()))
            }
            Call::Mark(shard, marker, participants) => {
                pack(&transactions::mark(self, shard, marker, participants).await)
            }
            Call::Queue(shard, ask) => {
                pack(&queues::ask_here(self, shard, ask).await.map_err(|error| error.code()))
            }
            Call::Hold(shard, holds) => {
                self.queues.holds.set(shard, holds);
                pack(&())
            }
            Call::Watch(known, wait) => pack(&self.watch_here(known, wait).await),
            Call::Chore(id, chore) => pack(&self.do_chore(id, chore).await),
            Call::Rows(ids) => pack(&self.rows_here(ids)),
            Call::Lags(shard, wanted) => pack(&lag::answer(self, shard, wanted).await),
            Call::Vitals => pack(&vitals::measure(self)),
            Call::Describe | Call::Join(_) => Vec::new(),
        }
    }
}

impl Service for Node {
    /// An empty answer is a refusal.
    fn call(self: Arc<Self>, from: Hello, request: Bytes) -> BoxFuture<'static, Bytes> {
        let answer = async move {
            match unpack(&request) {
                Ok(Call::Describe) => pack(&self.membership),
                Ok(Call::Join(node)) => pack(&forming::admit(&self, &from, node).await),
                Ok(request) if from.cluster == self.mesh.cluster() => {
                    self.answer_boxed(request).await
                }
                _ => Vec::new(),
            }
        };
        answer.map(Bytes::from).boxed()
    }
}
