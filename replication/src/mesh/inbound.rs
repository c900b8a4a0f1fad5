//! Answering the connections that peers open.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use esker_host::network::{Connection, Frames, Listener};
use esker_segment::{Entry, Payload, Position, Term, batch};
use futures::{StreamExt, TryStreamExt, stream};
use openraft::async_runtime::WatchReceiver;
use openraft::entry::RaftEntry;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest,
};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::message::{self, Hello, RaftRequest, Request, Response};
use super::{Mesh, SILENCE_MAX, line};
use crate::marker::EntryId;
use crate::raft::{self, Ballot};
use crate::{GroupId, Replica};

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const REQUESTS_IN_FLIGHT_MAX: usize = 32 << 10;

impl Mesh {
    pub async fn serve(self: Arc<Self>, listener: Box<dyn Listener>) {
        tokio::join!(biased; self.pulse.stay_awake(), self.accept(listener));
    }

    async fn accept(self: &Arc<Self>, listener: Box<dyn Listener>) {
        loop {
            match listener.accept().await {
                Ok(connection) => {
                    let (mesh, remote) = (self.clone(), connection.remote);
                    tokio::spawn(async move {
                        let Err(error) = mesh.answer(connection).await;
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
        let (hello, is_pulse) =
            match message::decode(timeout(SILENCE_MAX, frames.next()).await??)?.1 {
                Request::Hello(hello) => (hello, false),
                Request::Pulse(hello) if self.is_member(&hello) => (hello, true),
                _ => return Err(io::ErrorKind::InvalidData.into()),
            };
        connection.writer.send(&message::encode(0, &Response::Hello(self.hello()), vec![])).await?;
        self.versions.check(&hello)?;
        self.check_for_rollback(&hello);
        if self.is_member(&hello) {
            self.introduce(hello.id.node, &hello.address);
        }
        if is_pulse {
            let pongs = self.clone().answer_pings(frames.into_reader(), connection.writer);
            return self.pulse.runtime.spawn(pongs).await?;
        }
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
                    Request::Hello(_) | Request::Pulse(_) | Request::Ping => {
                        return Err(io::ErrorKind::InvalidData.into());
                    }
                    Request::Raft(group, to, request) => {
                        match self.replica(group).filter(|_| to == self.me) {
                            Some(replica) => {
                                self.answer_raft(group, &replica, request, payload).await?
                            }
                            None => Response::Absent,
                        }
                    }
                };
                outbox.send(message::encode(number, &response, vec![])).map_err(io::Error::other)
            })
        });
        let reading = answers.buffer_unordered(REQUESTS_IN_FLIGHT_MAX).try_collect::<()>();
        Ok(tokio::try_join!(biased; reading, line::write_all(connection.writer, queued))?.1)
    }

    async fn call_service(&self, from: Hello, request: Bytes) -> Response {
        match self.service.get().and_then(Weak::upgrade) {
            Some(service) => Response::Called(service.call(from, request).await),
            None => Response::Absent,
        }
    }

    async fn answer_raft(
        &self,
        group: GroupId,
        replica: &Replica,
        request: RaftRequest,
        payload: Bytes,
    ) -> io::Result<Response> {
        let raft = &replica.raft;
        let response = match request {
            RaftRequest::Knock => raft.trigger().heartbeat().await.ok().map(|()| Response::Present),
            RaftRequest::Copy { from, until } => replica.copy(from, until),
            RaftRequest::Recall => replica.recall().await,
            // Its sender may lead in a term that this replica has forgotten leaving.
            RaftRequest::Append { .. } | RaftRequest::Snapshot { .. }
                if self.must_recall(group) =>
            {
                None
            }
            RaftRequest::Vote { last, .. } if !replica.may_support(last) => None,
            RaftRequest::Transfer { .. } if !replica.may_support(None) => None,
            RaftRequest::Append { vote, after, commit, entries } => {
                let entries = unpack_entries(vote.0, after, entries, payload)?;
                // openraft takes these on trust, and panics later.
                let named = after.into_iter().chain(entries.iter().map(|it| it.log_id().into()));
                if commit.is_some_and(|commit| named.clone().any(|id| id.displaces(commit))) {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                replica.stop_if_contradicted(vote.0, named.chain(commit)).await;
                let append = AppendEntriesRequest {
                    vote: vote.into(),
                    prev_log_id: after.map(Into::into),
                    leader_commit: commit.map(Into::into),
                    entries,
                };
                raft.append_entries(append).await.ok().map(|response| match response {
                    AppendEntriesResponse::Success => {
                        replica.is_informed.store(true, std::sync::atomic::Ordering::Relaxed);
                        Response::Appended
                    }
                    AppendEntriesResponse::HigherVote(vote) => Response::Ballot(vote.into()),
                    _ => Response::Conflict,
                })
            }
            RaftRequest::Vote { vote, last, pre: true } => {
                Some(self.pre_vote(group, replica, vote, last).await)
            }
            RaftRequest::Vote { vote, last, pre: false } => {
                // The candidate has passed a pre-vote or was named by the leader: no lease applies.
                let request = VoteRequest {
                    vote: vote.into(),
                    last_log_id: last.map(Into::into),
                    leadership_transfer: true,
                };
                raft.vote(request).await.ok().map(|response| Response::Voted {
                    vote: response.vote.into(),
                    last: response.last_log_id.map(Into::into),
                    granted: response.vote_granted,
                })
            }
            RaftRequest::Snapshot { vote, base, image } => {
                // No leader sends such a one, and openraft would panic at it.
                if base.term > vote.0 {
                    return Err(io::ErrorKind::InvalidData.into());
                }
                replica.stop_if_contradicted(vote.0, EntryId::before(base)).await;
                let installed =
                    raft.install_full_snapshot(vote.into(), raft::snapshot(base, image)).await;
                installed.ok().map(|response| Response::Ballot(response.vote.into()))
            }
            RaftRequest::Transfer { vote, to, last } => {
                let transfer = TransferLeaderRequest::new(vote.into(), to, last.map(Into::into));
                raft.handle_transfer_leader(transfer).await.ok().map(|_| Response::Transferred)
            }
        };
        Ok(response.unwrap_or(Response::Absent))
    }

    /// Grants what a real vote would, unless a live node already leads the group.
    async fn pre_vote(
        &self,
        group: GroupId,
        replica: &Replica,
        ballot: Ballot,
        their_last: Option<EntryId>,
    ) -> Response {
        let vote = Ballot::from(replica.raft.metrics().borrow_watched().vote);
        let last = EntryId::before(replica.log().end());
        let leader = self
            .leader(group)
            .filter(|leader| leader.term >= vote.0 && leader.node != ballot.1.node);
        // If this replica leads, the candidate has missed it, or is in a later term and deposes it.
        replica.raft.trigger().heartbeat().await.ok();
        Response::Voted {
            vote,
            last,
            granted: leader.is_none() && ballot.0 > vote.0 && their_last >= last,
        }
    }
}

/// Cuts an append's payload into entries, and checks all that Raft and the log take on trust.
fn unpack_entries(
    leader_term: Term,
    after: Option<EntryId>,
    layout: Vec<(Term, bool, u32)>,
    mut payload: Bytes,
) -> io::Result<Vec<raft::Entry>> {
    let (mut last_term, mut index) =
        after.map_or((Term(0), 0), |EntryId(term, index)| (term, index.saturating_add(1)));
    let unpack = |(term, is_batch, size_bytes): (Term, bool, u32)| {
        let in_order =
            (last_term..=leader_term).contains(&term) && (!is_batch || term == last_term);
        if !in_order || size_bytes as usize > payload.len() || index >= Position::INDEX_MAX {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let bytes = payload.split_to(size_bytes as usize);
        if is_batch && batch::verify(&bytes).map_err(io::Error::other)?.size_bytes != bytes.len() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        (last_term, index) = (term, index + 1);
        let payload = if is_batch { Payload::Batch(bytes) } else { Payload::Marker(bytes) };
        raft::entry(index - 1, Entry { term, payload })
    };
    layout.into_iter().map(unpack).collect()
}
