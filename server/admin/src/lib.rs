//! Serves Esker's own admin request, which `esker tier`, `esker cluster`, `esker queue`, `esker
//! mirror` and similar commands send.

mod admin;
mod dispatch;
mod error;
mod led;
mod mirror;
mod nodes;
mod permissions;
mod restart;
mod tier;
mod undo;

pub use admin::Admin;
