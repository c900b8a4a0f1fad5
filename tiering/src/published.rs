//! How far the bucket's history goes, for comparison with what a disk knows.

use std::future::ready;

use esker_segment::PartitionId;
use futures::TryStreamExt;
use object_store::path::Path;

use crate::error::Result;
use crate::keys::{self, Revision};
use crate::{Bucket, Error};

impl Bucket {
    /// The highest version of the partition's root that this owner has published.
    pub async fn root_version(&self, partition: PartitionId) -> Result<Option<u64>> {
        self.own_highest_version(&self.keys(partition).roots()).await
    }

    /// The highest version of the document `name` that this owner has published.
    pub async fn state_version(&self, name: &str) -> Result<Option<u64>> {
        self.own_highest_version(&keys::state(self.owner.cluster, name)).await
    }

    /// This is one listing. It can miss a version only while another node publishes a later one.
    async fn own_highest_version(&self, folder: &Path) -> Result<Option<u64>> {
        let listed = self.store.list(folder).try_fold(None, |highest, object| {
            ready(Ok(Revision::parse(folder, &object.location).max(highest)))
        });
        match listed.await? {
            Some(highest) if highest.generation > self.owner.generation => {
                Err(Error::Fenced(format!(
                    "{} was taken over by a restored cluster: stop this one, and move its clients",
                    self.store
                )))
            }
            Some(highest) if highest.generation == self.owner.generation => {
                Ok(Some(highest.version))
            }
            _ => Ok(None),
        }
    }
}
