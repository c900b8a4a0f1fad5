//! The tier against a model partition and a store that misbehaves, under a paused clock.

mod chains;
mod compaction;
mod crashes;
mod documents;
mod faulty_store;
mod fixture;
mod formats;
mod reads;
mod roots;
mod store;
mod uploads;
mod width;
