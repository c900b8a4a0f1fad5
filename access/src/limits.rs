//! Limits on what a cluster stores of users, ACLs and quotas.

/// The longest name of a user, a principal, a client id or a resource.
pub const NAME_BYTES_MAX: usize = 1024;

/// The most users, the most ACLs and the most quotas. Changes that the first release stored are
/// checked against this limit when they are replayed.
pub(crate) const COUNT_MAX: usize = 100_000;
