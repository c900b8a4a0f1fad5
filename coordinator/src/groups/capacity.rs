//! A group's share of its shard's limits.

/// How large one group may become, given the others in its shard.
#[derive(Clone, Copy)]
pub(crate) struct Capacity {
    pub members: usize,
    pub bytes: usize,
}
