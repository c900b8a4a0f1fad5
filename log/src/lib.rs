//! One replica's local log, and the journal that makes it durable.

mod producers;

pub use producers::{PRODUCERS_MAX, Producer, Producers, Sequence};
