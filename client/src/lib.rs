//! A small Kafka client for Esker's commands, tests and benchmarks.
