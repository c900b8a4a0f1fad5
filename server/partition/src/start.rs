//! Sets the partitions up, and registers the peer calls that they answer.

use std::sync::Arc;

use esker_archive::Archive;
use esker_cluster::Cluster;

use crate::backpressure::SetBackpressure;
use crate::partitions::Partitions;
use crate::resources::{PartitionConfig, Resources};
use crate::tier::ReadBatches;
use crate::{extents, forwarding, fragment_copies};

/// Calls share a connection with the votes, which must not wait behind them.
const READ_BYTES_MAX: usize = 1 << 20;

impl Partitions {
    /// No partition is open yet.
    pub fn start(
        cluster: Arc<Cluster>,
        archive: Option<Arc<Archive>>,
        config: PartitionConfig,
    ) -> Arc<Partitions> {
        let partitions = Arc::new(Partitions::new(Resources::new(cluster, archive, config)));
        let peers = &partitions.cluster().peers;
        peers.register(&partitions, |partitions, ReadBatches(id, from)| async move {
            let partition = partitions.get(id);
            partition.and_then(|it| it.map(from, READ_BYTES_MAX).ok()).unwrap_or_default()
        });
        peers.register(&partitions, |partitions, SetBackpressure(shard, holds)| async move {
            partitions.resources.backpressure.set(shard, holds);
        });
        extents::register_calls(&partitions);
        forwarding::register_calls(&partitions);
        fragment_copies::register_calls(&partitions);
        partitions
    }
}
