//! Serves Esker's own admin request, which `esker tier`, `esker cluster`, `esker queue`, `esker
//! mirror` and similar commands send.

mod admin;
mod dispatch;
mod error;
mod mirror;
mod nodes;
mod permissions;
mod tier;

pub use admin::Admin;
