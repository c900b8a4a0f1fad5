//! DescribeLogDirs. A node has one directory, and sizes count only what is on its disk.

use std::collections::BTreeSet;

use esker_types::PartitionId;
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{DescribeLogDirsRequest, DescribeLogDirsResponse};

use crate::broker::Broker;
use crate::responses::text;
use crate::session::Caller;

pub async fn handle(
    broker: &Broker,
    _: &Caller,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let wanted: Option<BTreeSet<_>> = request.topics.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|it| it.partitions.iter().map(|index| (it.topic.as_str(), *index)))
            .collect()
    });
    let catalog = broker.cluster.catalog();
    let topics = catalog.topics.iter().filter_map(|topic| {
        let indexes = 0..topic.partitions.len() as i32;
        let indexes = indexes
            .filter(|index| wanted.as_ref().is_none_or(|it| it.contains(&(&topic.name, *index))));
        let held = indexes
            .filter_map(|index| broker.partitions.get(PartitionId { topic: topic.id, index }));
        let sizes: Vec<_> = held
            .map(|it| {
                DescribeLogDirsPartition::default()
                    .with_partition_index(it.id.index)
                    .with_partition_size(it.local_bytes() as i64)
            })
            .collect();
        (!sizes.is_empty()).then(|| {
            DescribeLogDirsTopic::default().with_name(text(&topic.name)).with_partitions(sizes)
        })
    });
    let directory = &broker.cluster.config.data_directory;
    let mut result = DescribeLogDirsResult::default()
        .with_log_dir(text(&directory.to_string_lossy()))
        .with_topics(topics.collect());
    if let Ok(space) = broker.cluster.host.disk.space(directory) {
        (result.total_bytes, result.usable_bytes) =
            (space.total_bytes as i64, space.free_bytes as i64);
    }
    DescribeLogDirsResponse::default().with_results(vec![result])
}
