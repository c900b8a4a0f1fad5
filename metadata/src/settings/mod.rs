//! Topic settings: checking them, altering them, describing them and resolving them to types.

mod alteration;
mod group;
mod inert;
mod overrides;
mod parse;
mod queue;
mod table;
mod topic;

pub use alteration::{Alteration, Operation};
pub use group::{GroupOverrides, GroupSetting, GroupSettings};
pub use inert::INERT_SETTINGS;
pub use overrides::{Described, Overrides};
pub use queue::{
    DELAY_MS, LEASE_MS, PUSH_OWNER, PUSH_SECRET, PUSH_URL, QUEUE_SETTINGS, QueueSettings, Start,
};
pub use table::{ConfigType, SETTINGS, Setting};
pub use topic::{TimestampType, TopicSettings};
