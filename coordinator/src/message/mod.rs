//! The requests that a coordinator serves, and their responses.

pub(crate) mod queue;
pub(crate) mod request;
pub(crate) mod transaction;
