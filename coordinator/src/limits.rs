//! The timeouts and size limits of one shard.

/// The longest group id, instance id or protocol name.
pub const NAME_BYTES_MAX: usize = esker_metadata::catalog::GROUP_ID_BYTES_MAX;

/// The times are Kafka's defaults.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub session_timeout_ms_min: u64,
    pub session_timeout_ms_max: u64,
    /// How long an empty group waits for more members before its first generation.
    pub initial_rebalance_delay_ms: u64,
    pub expiry_check_interval_ms: u64,
    pub offset_metadata_bytes_max: usize,
    pub group_members_max: usize,
    /// Limits the join metadata of a group's members, and separately their assignments.
    pub group_bytes_max: usize,
    pub shard_groups_max: usize,
    pub shard_members_max: usize,
    /// Limits the subscriptions and assignments of all the shard's members.
    pub shard_bytes_max: usize,
    pub shard_offsets_max: usize,
    pub shard_transactions_max: usize,
    /// Limits the partitions and groups of all unfinished transactions.
    pub shard_participants_max: usize,
    /// Limits the sum of a queue's partitions, runs, leased records and subscriptions.
    pub queue_size_max: usize,
    pub shard_queue_size_max: usize,
    /// The answers that a shard remembers for each kind of sender: at least this many, and at most
    /// twice as many.
    pub shard_queue_answers_max: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            session_timeout_ms_min: 6_000,
            session_timeout_ms_max: 1_800_000,
            initial_rebalance_delay_ms: 3_000,
            expiry_check_interval_ms: 600_000,
            offset_metadata_bytes_max: 4096,
            group_members_max: 10_000,
            group_bytes_max: 16 << 20,
            shard_groups_max: 25_000,
            shard_members_max: 100_000,
            shard_bytes_max: 128 << 20,
            shard_offsets_max: 1_000_000,
            shard_transactions_max: 100_000,
            shard_participants_max: 250_000,
            queue_size_max: 250_000,
            shard_queue_size_max: 1_000_000,
            shard_queue_answers_max: 50_000,
        }
    }
}
