mod chaos;
mod consumers;
mod member;
mod offsets;
mod rebalances;
mod shard;
mod transactions;
