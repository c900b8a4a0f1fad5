//! Webhooks: where they may lead, and the worker that calls them.

pub mod worker;
