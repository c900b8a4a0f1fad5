//! The cluster's metadata: the catalog of nodes and topics, replica placement, and settings.
//!
//! Nothing here touches a socket, a disk or a clock. Times, ids and random bits come in as
//! arguments, so the same inputs give the same state on every replica. No input causes a panic.

pub mod catalog;
mod error;
pub mod settings;
pub mod shared_map;
pub mod topic_name;

pub use error::{CatalogError, CatalogErrorKind};
