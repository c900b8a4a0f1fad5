mod chaos;
mod offsets;
mod rebalances;
mod shard;
