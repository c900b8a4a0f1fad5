//! Who owns a prefix. An owner object is an envelope with magic `ESKO` around an [`Owner`].

use esker_segment::ClusterId;
use esker_segment::envelope::Format;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::{Error, Store, keys};

const FORMAT: Format = Format { magic: *b"ESKO", version: 1 };

/// A claim on a prefix. The one with the highest generation holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub cluster: ClusterId,
    pub generation: u32,
    /// Tells apart two restores that race for one generation.
    pub claim_id: u64,
}

impl Owner {
    /// The first owner of an unused prefix. All nodes of the cluster make the same claim.
    pub fn founder(cluster: ClusterId) -> Owner {
        Owner { cluster, generation: 1, claim_id: 0 }
    }

    /// The owner that a restore becomes. It keeps the cluster id, which every key holds.
    pub fn heir(self, random_id: u64) -> Owner {
        Owner { generation: self.generation.saturating_add(1), claim_id: random_id, ..self }
    }
}

impl Store {
    /// Who owns the prefix, or `None` if it is unused. This is also the cheapest way to learn that
    /// the endpoint answers, the key is accepted and the bucket exists.
    pub async fn owner(&self) -> Result<Option<Owner>> {
        let highest = self
            .list(&keys::owners())
            .try_fold(None, async |highest, object| {
                Ok(keys::parse_owner(&object.location).max(highest))
            })
            .await?;
        let Some(generation) = highest else { return Ok(None) };
        let key = keys::owner(generation);
        let bytes = self.get(&key).await?;
        let decoded = FORMAT.decode(&bytes);
        decoded.map(|(owner, _)| Some(owner)).map_err(|error| Error::unreadable(&key, error))
    }

    /// Claims the prefix, or fails with [`Error::Fenced`]. Making the same claim again is harmless.
    pub async fn claim(&self, owner: Owner) -> Result<()> {
        let bytes = FORMAT.encode(&owner);
        let rival = self.create(&keys::owner(owner.generation), bytes.clone().into()).await?;
        if rival.is_some_and(|rival| rival != bytes) {
            return Err(Error::Fenced(format!(
                "{self} belongs to another cluster: use another prefix, or take that cluster's \
                 data over with `esker restore`"
            )));
        }
        self.check_owner(owner).await
    }

    /// Fails with [`Error::Fenced`] if `owner` has an heir.
    pub async fn check_owner(&self, owner: Owner) -> Result<()> {
        if self.find(&keys::owner(owner.heir(0).generation)).await?.is_some() {
            return Err(Error::Fenced(format!(
                "{self} was taken over by a restored cluster: stop this one, and move its clients"
            )));
        }
        Ok(())
    }
}
