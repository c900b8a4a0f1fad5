//! What replicas do for one whose disk has failed it.
//!
//! Entries that are merely unreadable are copied from a peer, and Raft never knows: two logs that
//! have the same position agree on all before it.
//!
//! A replica that has lost entries or its vote has broken promises, and must not vote as if it had
//! made none. But each of them was made to another member, who remembers. So while it is offline it
//! asks them all for their term and their log's end. It comes back as having voted in the highest
//! term, with the highest end as its [`Debt`]. Until its log has reached that, it does not campaign,
//! and votes only for logs that have. It is then at least as strict as its old self would have been.
//!
//! A replica on a disk that was rolled back does the same, but while it runs, so that several such
//! replicas can answer each other. It takes no entries and gives no vote until it has their answers.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use esker_log::{Checkpoint, Debt, Journal, Remains};
use esker_segment::envelope::unpack;
use esker_segment::{Entry, Extent, Offset, Payload, Position, Term, batch};
use futures::future::join_all;
use openraft::raft::VoteRequest;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::core::synced;
use super::{Replica, first_checkpoint};
use crate::marker::{EntryId, Image, Members};
use crate::mesh::{RaftRequest, Response};
use crate::{GroupId, Mesh, ReplicaId, raft};

/// A peer that takes longer is asked again at the next try.
const PATIENCE: Duration = Duration::from_secs(2);
/// A copy ends with the entry that passes this size.
const COPY_BYTES: usize = 1 << 20;

/// A member's answer to [`RaftRequest::Recall`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Memory {
    term: Term,
    end: Position,
    members: Members,
    /// What it has forgotten itself.
    debt: Option<Debt>,
}

async fn ask(mesh: &Mesh, group: GroupId, to: ReplicaId, request: RaftRequest) -> Option<Response> {
    timeout(PATIENCE, mesh.ask_replica(group, to, request)).await.ok()?.ok()
}

/// What the live peers' replicas of `group` know.
async fn recall_peers(mesh: &Mesh, group: GroupId) -> BTreeMap<ReplicaId, Memory> {
    let asking = mesh.live_peers().into_iter().map(|peer| async move {
        match ask(mesh, group, peer, RaftRequest::Recall).await? {
            Response::Recalled(memory) => Some((peer, memory)),
            _ => None,
        }
    });
    join_all(asking).await.into_iter().flatten().collect()
}

impl Replica {
    /// Writes a peer's copy of the first entries of `damaged` over them. Says whether one had any.
    pub async fn mend(&self, damaged: &Extent) -> io::Result<bool> {
        let members = self.standing.lock().members.all();
        for peer in members.into_iter().filter(|id| *id != self.mesh.me()) {
            let request = RaftRequest::Copy { from: damaged.start().index, until: damaged.end() };
            if let Some(Response::Copied(copy)) = ask(&self.mesh, self.group, peer, request).await
                && let Some(entries) = copy.into_iter().map(checked).collect::<Option<Vec<_>>>()
            {
                return damaged.mend(&entries).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Whether it leads, and can commit nothing until it has sent entry `index`.
    pub fn is_held_up_by(&self, index: u64) -> bool {
        let leads = self.mesh.leader(self.group).is_some_and(|it| it.node == self.mesh.me().node);
        leads && index >= self.core.state.lock().applied.index
    }

    /// Whether the replica has yet to apply all that it may have applied before it was damaged.
    pub fn is_recovering(&self) -> bool {
        let state = self.core.state.lock();
        state.log.debt_at(state.applied).is_some()
    }

    /// Whether it may help a candidate whose log ends with `last`, or with `None` be one itself.
    pub(crate) fn may_support(&self, last: Option<EntryId>) -> bool {
        let end = last.map(|EntryId(term, index)| Debt { term, index: index.saturating_add(1) });
        let target = self.mesh.catch_up_target(self.group);
        let log = self.log();
        let target = target.filter(|target| Debt::from(log.end()) < *target);
        !self.mesh.must_recall(self.group) && end >= log.debt().max(target)
    }

    /// Whether the node's disk was rolled back, and this replica has yet to catch up.
    pub fn is_behind_peers(&self) -> bool {
        self.mesh.is_rolled_back() && self.leading().is_none() && !self.may_support(None)
    }

    /// Asks the other members for the term and the log's end that cover all that this replica may
    /// have promised before its disk was rolled back. It changes nothing unless all have answered.
    pub(super) async fn recall_after_rollback(self: Arc<Self>) {
        let (me, mut memories) = (self.mesh.me(), recall_peers(&self.mesh, self.group).await);
        let Some(Response::Recalled(own)) = self.recall().await else { return };
        let (own_term, own_end) = (own.term, own.end);
        let is_latest = memories.values().all(|it| Debt::from(it.end) <= own_end.into());
        let is_only_voter = is_latest && own.members.voters.contains(&[me].into());
        memories.insert(me, own);
        let (term, target) = match settle(me, &memories) {
            Ok(settled) => settled,
            Err(_) if is_only_voter => (own_term, own_end.into()),
            Err(_) => return,
        };
        if term > own_term {
            // It may have voted in that term, so it must not vote there again.
            let request = VoteRequest {
                vote: raft::Vote::new(term.0, u64::MAX.into()),
                last_log_id: raft::log_id_before(own_end),
                leadership_transfer: true,
            };
            if !self.raft.vote(request).await.is_ok_and(|it| it.vote.leader_id.term >= term.0) {
                return;
            }
        }
        self.mesh.set_catch_up_target(self.group, target);
        self.remind_leader();
        self.call_attention();
    }

    pub(crate) fn copy(&self, from: u64, until: Position) -> Option<Response> {
        let log = self.log();
        log.position_at(until.index).ok().filter(|own| *own == until && from < until.index)?;
        let entries = log.entries(from..until.index, COPY_BYTES).ok()?.into_iter().map(|entry| {
            (entry.term, matches!(entry.payload, Payload::Batch(_)), entry.payload.bytes().clone())
        });
        Some(Response::Copied(entries.collect()))
    }

    pub(crate) async fn recall(&self) -> Option<Response> {
        let members =
            || self.raft.with_raft_state(|it| it.membership_state.effective().membership().into());
        let before: Members = members().await.ok()?;
        let (term, end, debt) = {
            let log = self.log();
            (log.vote().unwrap_or_default().term, log.end(), log.debt())
        };
        // A debt to an entry that a crash then takes could keep the group from electing anyone.
        self.sync().await.ok()?;
        let members = members().await.ok().filter(|after| *after == before)?;
        Some(Response::Recalled(Memory { term, end, members, debt }))
    }

    /// A leader of a quiet group takes a follower to have what it once had, until it looks.
    pub(super) fn remind_leader(&self) {
        let (mesh, group) = (self.mesh.clone(), self.group);
        if let Some(leader) = mesh.leader(group).and_then(|leader| mesh.live(leader.node)) {
            tokio::spawn(async move { ask(&mesh, group, leader, RaftRequest::Knock).await });
        }
    }
}

fn checked((term, is_batch, bytes): (Term, bool, Bytes)) -> Option<Entry> {
    let payload = match is_batch {
        true => batch::verify(&bytes).ok().map(|_| Payload::Batch(bytes))?,
        false => Payload::Marker(bytes),
    };
    Some(Entry { term, payload })
}

/// A replica whose log is too damaged to open. It must not be running.
pub struct Wreck {
    mesh: Arc<Mesh>,
    group: GroupId,
    remains: Remains,
}

impl Wreck {
    pub fn open(mesh: &Arc<Mesh>, journal: &Arc<Journal>, group: GroupId) -> io::Result<Wreck> {
        let remains = Remains::open(journal.clone(), &group.directory())?;
        Ok(Wreck { mesh: mesh.clone(), group, remains })
    }

    /// The offset that the log is known to have reached, unless it may have gone further.
    pub fn end(&self) -> Option<Offset> {
        self.remains.end().filter(|_| !self.remains.may_end_later()).map(|end| end.offset)
    }

    /// For a group that has no other member. See [`Remains::rely_on_witness`].
    pub fn rely_on_witness(&self) -> io::Result<bool> {
        self.remains.rely_on_witness()
    }

    pub fn term(&self) -> Term {
        self.remains.term()
    }

    /// The machine's state, if the group has no other member and nothing came after its checkpoint.
    pub fn last_state(&self) -> Option<(Offset, Bytes)> {
        let Checkpoint { applied, state, .. } = self.remains.checkpoint();
        let Image { memberships, machine, .. } = unpack(state).ok()?;
        let is_alone = memberships.last()?.1.all() == [self.mesh.me()].into();
        let is_last = self.remains.end() == Some(*applied) && !self.remains.may_end_later();
        (is_alone && is_last).then_some((applied.offset, machine))
    }

    /// Has the log open with what is sound of it, and with a debt that a leader will pay.
    pub async fn rejoin(self) -> io::Result<()> {
        let memories = recall_peers(&self.mesh, self.group).await;
        let (term, debt) = settle(self.mesh.me(), &memories).map_err(io::Error::other)?;
        // As after a snapshot, the machine is ahead of the log until the entries have come again.
        let old = self.remains.checkpoint().clone();
        let term = term.max(self.term());
        self.rewrite(term, Checkpoint { applied: old.base, ..old }, Some(debt)).await
    }

    /// Has the log start again with no entries, for a group that has no other member. `term` must
    /// be above any that it has had.
    pub async fn refound(self, term: Term, offset: Offset, machine: Bytes) -> io::Result<()> {
        let index = self.remains.end().unwrap_or_default().index + 1;
        let members = Members { voters: vec![[self.mesh.me()].into()], ..Members::default() };
        let checkpoint = first_checkpoint(members, Position { index, term, offset }, machine);
        self.rewrite(term, checkpoint, None).await
    }

    async fn rewrite(
        mut self,
        term: Term,
        checkpoint: Checkpoint,
        debt: Option<Debt>,
    ) -> io::Result<()> {
        self.remains.rewrite(term, checkpoint, debt)?;
        synced(|done| self.remains.sync(done)).await?;
        self.remains.clear()
    }
}

/// The term and the debt that cover all of `me`'s promises, or why they can't be known yet.
fn settle(me: ReplicaId, memories: &BTreeMap<ReplicaId, Memory>) -> Result<(Term, Debt), String> {
    let latest = memories.values().max_by_key(|memory| Debt::from(memory.end));
    let latest = latest.filter(|latest| !latest.members.voters.is_empty());
    let latest = latest.ok_or("no other replica answers")?;
    if latest.members.voters.contains(&[me].into()) {
        return Err("it was the only voter".to_owned());
    }
    // A learner may have become a candidate by an entry that nobody else has.
    // This node's lost disk may still be listed. Nothing was promised to that, and it can't answer.
    let mut members = latest.members.all().into_iter().filter(|id| id.node != me.node);
    // A debtor's word counts where the latest log holds all that it has forgotten.
    let has_spoken = |id: &_| memories.get(id).is_some_and(|it| it.debt <= Some(latest.end.into()));
    if let Some(silent) = members.find(|id| !has_spoken(id)) {
        return Err(format!("it waits for the replica on node {}", silent.node));
    }
    let term = memories.values().map(|memory| memory.term).max().unwrap_or_default();
    Ok((term, latest.end.into()))
}

#[cfg(test)]
mod tests {
    use esker_segment::NodeId;

    use super::*;

    fn id(node: &i32) -> ReplicaId {
        ReplicaId { node: NodeId(*node), incarnation: 0 }
    }

    /// A peer's node, term, last term, end index and voters.
    type Answer<'a> = (i32, u64, u64, u64, &'a [i32]);

    fn memories(answers: &[Answer<'_>]) -> BTreeMap<ReplicaId, Memory> {
        let memories = answers.iter().map(|&(node, term, last_term, index, voters)| {
            let end = Position { index, term: Term(last_term), offset: Offset(0) };
            let voters = vec![voters.iter().map(id).collect()];
            let members = Members { voters, ..Members::default() };
            (id(&node), Memory { term: Term(term), end, members, debt: None })
        });
        memories.collect()
    }

    fn settled(answers: &[Answer<'_>]) -> Result<(u64, u64, u64), String> {
        settle(id(&1), &memories(answers)).map(|(term, debt)| (term.0, debt.term.0, debt.index))
    }

    #[test]
    fn a_debtor_counts_only_if_the_latest_log_pays_its_debt() {
        let mut memories = memories(&[(2, 4, 4, 50, &[1, 2, 3]), (3, 6, 0, 0, &[])]);
        let mut owing = |index| {
            memories.get_mut(&id(&3)).unwrap().debt = Some(Debt { term: Term(4), index });
            settle(id(&1), &memories)
        };
        assert_eq!(owing(50), Ok((Term(6), Debt { term: Term(4), index: 50 })));
        assert_eq!(owing(51), Err("it waits for the replica on node 3".into()));
    }

    #[test]
    fn a_replica_does_not_wait_for_its_own_nodes_lost_disk() {
        let heir = ReplicaId { incarnation: 1, ..id(&1) };
        let memories = memories(&[(2, 4, 4, 50, &[1, 2, 3]), (3, 4, 4, 50, &[1, 2, 3])]);
        assert_eq!(settle(heir, &memories), Ok((Term(4), Debt { term: Term(4), index: 50 })));
    }

    #[test]
    fn a_debt_takes_the_word_of_every_member_that_the_latest_log_names() {
        let (two, three) = ((2, 9, 4, 50, &[1, 2, 3][..]), (3, 5, 5, 40, &[1, 2, 3][..]));
        assert_eq!(settled(&[two, three]), Ok((9, 5, 40)));
        assert_eq!(settled(&[two]), Err("it waits for the replica on node 3".into()));
        let moved = (3, 5, 5, 41, &[1, 3, 4][..]);
        assert_eq!(settled(&[two, moved]), Err("it waits for the replica on node 4".into()));
        assert_eq!(settled(&[(2, 3, 3, 7, &[1, 2])]), Ok((3, 3, 7)));
        assert_eq!(settled(&[(2, 3, 3, 7, &[1])]), Err("it was the only voter".into()));
        assert_eq!(settled(&[]), Err("no other replica answers".into()));
    }
}
