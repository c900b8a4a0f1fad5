//! Keeps the bucket within seconds of the cluster, and every transaction in it whole.
//!
//! | Module | Job |
//! |---|---|
//! | `writer` | uploads what is new in all that this node leads, as one tail object |
//! | `collector`, `coverage` | deletes a tail object once fragments and documents have all of it |
//! | `commits` | finds out when every restore will find a committed transaction whole |
//! | `tails` | what they share, and how they start |

mod collector;
mod commits;
mod coverage;
mod tails;
mod writer;

pub use tails::Tails;
