//! Esker's own request, behind `esker tier`, `esker cluster`, `esker queue`, `esker mirror` and their like.

mod admin;
mod dispatch;
mod error;
mod mirror;
mod nodes;
mod permissions;
mod tier;

pub use admin::Admin;
