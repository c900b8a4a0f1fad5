//! One Esker node: partitions, listeners, Kafka APIs, HTTP and metrics.
