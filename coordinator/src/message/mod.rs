//! The requests that a coordinator serves, and their responses.

pub(crate) mod queue;
pub(crate) mod request;
mod size;
pub(crate) mod transaction;
