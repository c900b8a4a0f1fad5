//! What a transaction's coordinator and its participants say to each other, across nodes.

pub mod hanging;
pub mod markers;
pub mod requests;
