//! Kafka framing, bounds, versions and fetch encoding.
