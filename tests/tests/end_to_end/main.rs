//! Tests of the built `esker` binary, run as its users run it.
//!
//! Scenarios that start from `Deployment::chosen()` run on one node. `ESKER_TEST_SHAPE=cluster`
//! runs them on three, and `ESKER_TEST_SHAPE=kafka` checks the scenarios themselves against
//! Apache Kafka. The stock clients always run on three nodes as well.

mod bad_input;
mod clients;
mod clocks;
mod cluster_settings;
mod compacted_topics;
mod connect;
mod connect_worker;
mod connections;
mod consumer_offsets;
mod crash;
mod damage;
mod descriptors;
mod differential;
mod faulty;
mod fetch_sessions;
mod formats;
mod kafka_tools;
mod large_requests;
mod limits;
mod log;
mod mirror;
mod mirror_maker;
mod operation;
mod operator;
mod producer_order;
mod program;
mod queues;
mod read;
mod rebalances;
mod recompression;
mod retention;
mod security;
mod startup;
mod tier;
mod tls;
mod transactions;
