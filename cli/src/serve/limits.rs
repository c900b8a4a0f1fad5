//! The flags that bound what clients may take of a node.

use std::num::NonZero;
use std::time::Duration;

use bytesize::ByteSize;
use esker_segment::batch::INFLATED_BYTES_MAX;
use esker_server::Limits;

/// A batch has to fit in a message between nodes.
const REQUEST_MAX: ByteSize = ByteSize::mib(250);
/// Room for the largest request of a client with default settings.
const MEMORY_MIN: ByteSize = ByteSize::mib(2);
const SIZE_MIN: ByteSize = ByteSize::kib(64);

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitFlags {
    /// The maximum size of a request
    #[arg(long, env = "ESKER_MAX_REQUEST_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = size(Limits::default().request_bytes_max))]
    #[arg(value_parser = size_between(SIZE_MIN, REQUEST_MAX))]
    max_request_size: ByteSize,
    /// The maximum number of array elements in a request
    #[arg(long, env = "ESKER_MAX_REQUEST_ELEMENTS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().request_elements_max))]
    max_request_elements: NonZero<usize>,
    /// The maximum size of a batch after decompression
    #[arg(long, env = "ESKER_MAX_INFLATED_BATCH_SIZE", value_name = "SIZE")]
    #[arg(default_value_t = size(Limits::default().inflated_bytes_max))]
    #[arg(value_parser = size_between(SIZE_MIN, size(INFLATED_BYTES_MAX)))]
    max_inflated_batch_size: ByteSize,
    /// Memory for requests in flight; six other budgets each get the same amount
    #[arg(long, env = "ESKER_REQUEST_MEMORY", value_name = "SIZE")]
    #[arg(default_value_t = size(Limits::default().memory_bytes_max))]
    #[arg(value_parser = size_between(MEMORY_MIN, ByteSize::tib(1)))]
    request_memory: ByteSize,
    /// The maximum number of client connections
    #[arg(long, env = "ESKER_MAX_CONNECTIONS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().connections_max))]
    max_connections: NonZero<usize>,
    /// How long a connection may go without a request
    #[arg(long, env = "ESKER_MAX_IDLE_TIME", value_name = "TIME", value_parser = time)]
    #[arg(default_value_t = Limits::default().idle_time_max.into())]
    max_idle_time: humantime::Duration,
    /// The maximum number of topics in the cluster
    #[arg(long, env = "ESKER_MAX_TOPICS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().catalog.topics_max))]
    max_topics: NonZero<usize>,
    /// The maximum number of partitions in the cluster
    #[arg(long, env = "ESKER_MAX_PARTITIONS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().catalog.partitions_max))]
    max_partitions: NonZero<usize>,
    /// The maximum number of consumer groups in the cluster
    #[arg(long, env = "ESKER_MAX_GROUPS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().groups_max))]
    max_groups: NonZero<usize>,
    /// The maximum number of members in a consumer group
    #[arg(long, env = "ESKER_MAX_GROUP_MEMBERS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().group_members_max))]
    max_group_members: NonZero<usize>,
    /// The maximum number of producer ids that a partition remembers
    #[arg(long, env = "ESKER_MAX_PRODUCER_IDS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().producers_max))]
    max_producer_ids: NonZero<usize>,
    /// The maximum number of keys that a compaction pass holds in memory; it sorts more on the disk
    #[arg(long, env = "ESKER_MAX_COMPACTION_KEYS", value_name = "N")]
    #[arg(default_value_t = count(Limits::default().compaction_keys_max))]
    max_compaction_keys: NonZero<usize>,
    /// Memory for the fragments that are being uploaded
    #[arg(long, env = "ESKER_UPLOAD_MEMORY", value_name = "SIZE")]
    #[arg(default_value_t = size(Limits::default().upload_bytes_max))]
    #[arg(value_parser = size_between(SIZE_MIN, ByteSize::tib(1)))]
    upload_memory: ByteSize,
    /// Hold the cluster's feature level at this or below, as a node of an earlier release would
    #[arg(long, env = "ESKER_MAX_FEATURE_LEVEL", value_name = "N")]
    #[arg(default_value_t = Limits::default().feature_level_max.0)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=i64::from(Limits::default().feature_level_max.0)))]
    max_feature_level: u16,
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

fn count(default: usize) -> NonZero<usize> {
    NonZero::new(default).expect("no default is 0")
}

fn size_between(
    least: ByteSize,
    most: ByteSize,
) -> impl Fn(&str) -> Result<ByteSize, String> + Clone {
    move |text| {
        let size = text.trim().parse().ok().filter(|size| (least..=most).contains(size));
        size.ok_or_else(|| format!("write a size from {least} to {most}"))
    }
}

fn time(text: &str) -> Result<humantime::Duration, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| *time >= Duration::from_secs(1));
    time.map(Into::into).ok_or("write a time of a second or more, such as 10m")
}

impl From<LimitFlags> for Limits {
    fn from(flags: LimitFlags) -> Limits {
        let mut limits = Limits {
            request_bytes_max: flags.max_request_size.0 as usize,
            request_elements_max: flags.max_request_elements.get(),
            inflated_bytes_max: flags.max_inflated_batch_size.0 as usize,
            memory_bytes_max: flags.request_memory.0 as usize,
            connections_max: flags.max_connections.get(),
            idle_time_max: flags.max_idle_time.into(),
            groups_max: flags.max_groups.get(),
            group_members_max: flags.max_group_members.get(),
            producers_max: flags.max_producer_ids.get(),
            compaction_keys_max: flags.max_compaction_keys.get(),
            upload_bytes_max: flags.upload_memory.0 as usize,
            ..Limits::default()
        };
        limits.catalog.topics_max = flags.max_topics.get();
        limits.catalog.partitions_max = flags.max_partitions.get();
        limits.feature_level_max.0 = flags.max_feature_level;
        limits
    }
}
