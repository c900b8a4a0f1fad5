//! Kafka's APIs, with a file for each or for a few that belong together.

pub mod acls;
pub mod api_versions;
pub mod configs;
pub mod create_topics;
pub mod delete_records;
pub mod delete_topics;
pub mod describe_cluster;
pub mod describe_log_dirs;
pub mod describe_producers;
pub mod describe_transactions;
pub mod elect_leaders;
pub mod fetch;
pub mod find_coordinator;
pub mod groups;
pub mod init_producer_id;
pub mod list_config_resources;
pub mod list_offsets;
pub mod metadata;
pub mod produce;
pub mod quotas;
pub mod reassignments;
pub mod sasl;
pub mod share;
pub mod share_offsets;
pub mod transactions;
pub mod users;
