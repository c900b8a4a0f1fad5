//! Who owns a prefix. An owner object is an envelope with magic `ESKO` around an [`Owner`].
//!
//! An owner object is the oldest of its generation, so a bucket's expiry rule deletes it first.
//! The keys of the heartbeats and of the cluster-state documents carry the generation too. They
//! count as much as an owner object does, so losing that object never undoes a restore.

use esker_types::ClusterId;
use esker_types::envelope::Format;
use futures::TryStreamExt;
use futures::future::ready;

use crate::error::Result;
use crate::{Error, Owner, Store, keys};

const FORMAT: Format = Format { magic: *b"ESKO", version: 1 };

/// What a store shows of the prefix's present owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ownership {
    pub cluster: ClusterId,
    pub generation: u32,
    /// `None` if neither the owner object nor a heartbeat is left.
    pub claim_id: Option<u64>,
    /// Whether the owner object of this generation is there.
    pub has_claim: bool,
}

/// How one owner relates to what the store shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerStatus {
    Holds,
    /// No later generation has left a trace, but the owner's own object is gone.
    ClaimMissing,
    /// A restore of the same cluster has replaced the owner.
    TakenOver,
    /// Another cluster has claimed the prefix.
    OtherCluster,
    /// The prefix has no owner object, and no object of the owner's cluster.
    Absent,
}

impl Ownership {
    fn status_of(self, owner: Owner) -> OwnerStatus {
        let is_rival = self.generation == owner.generation
            && self.claim_id.is_some_and(|claim_id| claim_id != owner.claim_id);
        if self.cluster != owner.cluster {
            OwnerStatus::OtherCluster
        } else if self.generation > owner.generation || is_rival {
            OwnerStatus::TakenOver
        } else if self.generation == owner.generation && self.has_claim {
            OwnerStatus::Holds
        } else {
            OwnerStatus::ClaimMissing
        }
    }
}

impl Store {
    /// Who owns the prefix, or `None` if it is unused. This is also the cheapest way to learn that
    /// the endpoint answers, the key is accepted and the bucket exists.
    ///
    /// A claim id that is lost is given as 0. Readers and restores don't need it.
    pub async fn owner(&self) -> Result<Option<Owner>> {
        Ok(self.ownership().await?.map(|Ownership { cluster, generation, claim_id, .. }| Owner {
            cluster,
            generation,
            claim_id: claim_id.unwrap_or(0),
        }))
    }

    /// Like [`Store::owner`], but also says whether the owner object and the claim id were found.
    pub async fn ownership(&self) -> Result<Option<Ownership>> {
        if let Some(claim) = self.highest_claim().await? {
            return self.latest_generation(claim.cluster, Some(claim)).await;
        }
        let mut found: Option<Ownership> = None;
        for cluster in self.folders(None).await?.iter().filter_map(keys::parse_cluster) {
            let Some(next) = self.latest_generation(cluster, None).await? else { continue };
            if let Some(first) = found {
                return Err(Error::Misconfigured(format!(
                    "{self} has no owner object, and holds both cluster {} and cluster {cluster}: \
                     move the folder of the one that you don't want to another prefix",
                    first.cluster
                )));
            }
            found = Some(next);
        }
        Ok(found)
    }

    pub async fn owner_status(&self, owner: Owner) -> Result<OwnerStatus> {
        let claim = self.highest_claim().await?;
        let cluster = claim.map_or(owner.cluster, |claim| claim.cluster);
        let found = self.latest_generation(cluster, claim).await?;
        Ok(found.map_or(OwnerStatus::Absent, |found| found.status_of(owner)))
    }

    /// Whether the owner's object is in place, at the cost of two reads. Fails with
    /// [`Error::Fenced`] if the next generation's object is there.
    pub async fn is_claim_intact(&self, owner: Owner) -> Result<bool> {
        self.check_owner(owner).await?;
        let found = self.find(&keys::owner(owner.generation)).await?;
        Ok(found.is_some_and(|bytes| bytes == FORMAT.encode(&owner)))
    }

    /// Whether the cluster has any object of any topic.
    pub async fn has_topics(&self, cluster: ClusterId) -> Result<bool> {
        Ok(self.list(&keys::topics(cluster)).try_next().await?.is_some())
    }

    async fn highest_claim(&self) -> Result<Option<Owner>> {
        let highest = self
            .list(&keys::owners())
            .try_fold(None, async |highest, object| {
                Ok(keys::parse_owner(&object.location).max(highest))
            })
            .await?;
        let Some(key) = highest.map(keys::owner) else { return Ok(None) };
        let Some(bytes) = self.find(&key).await? else { return Ok(None) };
        let decoded = FORMAT.decode(&bytes);
        decoded.map(|(owner, _)| Some(owner)).map_err(|error| Error::unreadable(&key, error))
    }

    /// The highest generation that `claim`, a heartbeat or a document of the cluster shows.
    async fn latest_generation(
        &self,
        cluster: ClusterId,
        claim: Option<Owner>,
    ) -> Result<Option<Ownership>> {
        let heartbeat = self.list(&keys::heartbeats(cluster)).try_fold(None, |highest, object| {
            let found = keys::parse_heartbeat(cluster, &object.location);
            ready(Ok(found.map(|(it, _)| (it.generation, false, Some(it.claim_id))).max(highest)))
        });
        let document = self.list(&keys::states(cluster)).try_fold(None, |highest, object| {
            let found = keys::parse_state(cluster, &object.location);
            ready(Ok(found.map(|it| (it.generation, false, None::<u64>)).max(highest)))
        });
        let (heartbeat, document) = futures::future::try_join(heartbeat, document).await?;
        // Within one generation, the owner object outranks a heartbeat, and a heartbeat outranks a
        // document.
        let claim = claim.map(|it| (it.generation, true, Some(it.claim_id)));
        let mut latest = claim.max(heartbeat).max(document);
        if latest.is_none() && self.has_topics(cluster).await? {
            latest = Some((1, false, None));
        }
        Ok(latest.map(|(generation, has_claim, claim_id)| Ownership {
            cluster,
            generation,
            claim_id,
            has_claim,
        }))
    }

    /// Claims the prefix, or fails with [`Error::Fenced`]. Making the same claim again is harmless.
    pub async fn claim(&self, owner: Owner) -> Result<()> {
        self.write_claim(owner).await?;
        self.check_owner(owner).await
    }

    /// Writes a lost owner object again, and reports the loss. Ask [`Store::owner_status`] first.
    pub async fn reclaim(&self, owner: Owner) -> Result<()> {
        if self.write_claim(owner).await? {
            self.counters().rewrote(&keys::owner(owner.generation));
        }
        self.check_owner(owner).await
    }

    /// The error for a prefix that another cluster uses.
    pub fn belongs_to_another(&self) -> Error {
        Error::Fenced(format!(
            "{self} belongs to another cluster: use another prefix, or take that cluster's data \
             over with `esker restore`"
        ))
    }

    /// The error for an owner that a restore has replaced.
    pub(crate) fn taken_over(&self) -> Error {
        Error::Fenced(format!(
            "{self} was taken over by a restored cluster: stop this one, and move its clients"
        ))
    }

    /// Whether this request created the object.
    async fn write_claim(&self, owner: Owner) -> Result<bool> {
        let bytes = FORMAT.encode(&owner);
        match self.create(&keys::owner(owner.generation), bytes.clone().into()).await? {
            Some(rival) if rival != bytes => Err(self.belongs_to_another()),
            earlier => Ok(earlier.is_none()),
        }
    }

    /// Fails with [`Error::Fenced`] if a restored cluster has claimed the generation after
    /// `owner`'s.
    pub async fn check_owner(&self, owner: Owner) -> Result<()> {
        if self.find(&keys::owner(owner.restored(0).generation)).await?.is_some() {
            return Err(self.taken_over());
        }
        Ok(())
    }
}
