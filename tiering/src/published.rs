//! How far the bucket's history goes, for comparison with what a disk knows.

use esker_types::PartitionId;

use object_store::path::Path;

use crate::Bucket;
use crate::error::Result;
use crate::keys;

impl Bucket {
    /// The highest version of the partition's root that this owner has published.
    pub async fn root_version(&self, partition: PartitionId) -> Result<Option<u64>> {
        self.own_highest_version(&self.keys(partition).roots()).await
    }

    /// The highest version of the document `name` that this owner has published.
    pub async fn state_version(&self, name: &str) -> Result<Option<u64>> {
        self.own_highest_version(&keys::state(self.owner.cluster, name)).await
    }

    /// Lists the folder once. The listing can miss a version only while another node publishes a
    /// later version.
    async fn own_highest_version(&self, folder: &Path) -> Result<Option<u64>> {
        match self.highest_revision(folder).await? {
            Some(highest) if highest.generation > self.owner.generation => {
                Err(self.store.taken_over())
            }
            Some(highest) if highest.generation == self.owner.generation => {
                Ok(Some(highest.version))
            }
            _ => Ok(None),
        }
    }
}
