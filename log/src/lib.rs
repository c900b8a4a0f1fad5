//! One replica's local log, and the journal that makes it durable.
