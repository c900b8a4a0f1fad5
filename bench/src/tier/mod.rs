//! The tier, on MinIO behind a proxy that makes it as slow as S3.

pub mod crowd;
mod far_store;
pub mod latency;
mod petabyte;
pub mod replay;
pub mod restore;
pub mod seek;
pub mod uploads;

pub use far_store::FarStore;
