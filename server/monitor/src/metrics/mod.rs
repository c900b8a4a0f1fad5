//! The page at `/metrics`.

pub mod node;
pub mod page;
pub mod readers;
pub mod scrape;
