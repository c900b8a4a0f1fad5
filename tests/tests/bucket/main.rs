//! The built `esker` binary and its bucket, with a fault proxy between them.

mod compaction;
mod compaction_reads;
mod create_only;
mod damage;
mod disk;
mod from_disk;
mod full_follower;
mod garbage_collection;
mod history;
mod lifecycle;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../end_to_end/log.rs"]
mod log;
mod lost_state;
mod many_topics;
mod outages;
#[path = "../end_to_end/program.rs"]
mod program;
#[path = "../end_to_end/quiet_session.rs"]
mod quiet_session;
mod read_only;
mod replay;
mod restore;
mod rollback;
mod secrets;
mod settings;
mod store;
mod tails;
mod transactions;
mod undo;
mod uploads;
mod whole_transactions;
