//! Every way in which Esker means to answer differently from Apache Kafka.

pub struct Difference {
    /// How the request's label starts.
    request: &'static str,
    /// A part of the path of the field that differs.
    field: &'static str,
    pub reason: &'static str,
}

impl Difference {
    pub fn covers(&self, request: &str, path: &str) -> bool {
        request.starts_with(self.request) && path.contains(self.field)
    }
}

pub const INTENDED: &[Difference] = &[
    Difference {
        request: "ApiVersions",
        field: "api_keys",
        reason: "Esker advertises only the APIs and versions that it serves.",
    },
    Difference {
        request: "ApiVersions",
        field: "features",
        reason: "Esker has only the features that clients act on, at fixed levels.",
    },
    Difference {
        request: "ConsumerGroupHeartbeat",
        field: "heartbeat_interval_ms",
        reason: "A member that waits for partitions is told to ask again sooner.",
    },
    Difference {
        request: "CreateTopics",
        field: ".configs",
        reason: "A new topic's settings include Esker's own, and its own defaults for tiering.",
    },
    Difference {
        request: "DescribeConfigs: the default of local.retention.ms",
        field: "value",
        reason: "Uploaded records stay on the disk for a day.",
    },
    Difference {
        request: "DescribeConfigs: the default of min.insync.replicas",
        field: "config_source",
        reason: "Topics have no defaults on the broker, where Kafka always has this one.",
    },
    Difference {
        request: "DescribeConfigs: the default of remote.storage.enable",
        field: "value",
        reason: "Topics are tiered by default.",
    },
    Difference {
        request: "DescribeConfigs: the default of segment.bytes",
        field: "value",
        reason: "Segments are smaller by default, so that they leave the disk sooner.",
    },
    Difference {
        request: "InitProducerId: over an open transaction",
        field: "error_code",
        reason: "It waits for the abort, where Kafka has the client ask again.",
    },
    Difference {
        request: "Produce",
        field: "record_errors",
        reason: "A refused batch gets one message, and no list of the records at fault.",
    },
    Difference {
        request: "Produce: outside its open transaction",
        field: "log_start_offset",
        reason: "Every batch that is refused for its transaction's state is told no log start.",
    },
    Difference {
        request: "Fetch: a new session",
        field: "session_id",
        reason: "Esker declines fetch sessions, as any broker may.",
    },
    Difference {
        request: "ListOffsets: the largest timestamp, in the tier",
        field: "partitions",
        reason: "The largest timestamp is found in either tier. Kafka looks only on its disk.",
    },
    Difference {
        request: "Share",
        field: "current_leader",
        reason: "No leader is written as -1, where Kafka leaves 0.",
    },
    Difference {
        request: "ShareFetch: nothing left",
        field: "responses",
        reason: "A partition that a fetch names is always in its answer.",
    },
    Difference {
        request: "ShareAcknowledge: records that nobody has",
        field: "error_code",
        reason: "Any record that the worker does not hold is INVALID_RECORD_STATE.",
    },
    Difference {
        request: "ShareGroupDescribe",
        field: "_epoch",
        reason: "Every member has every partition, so epochs rise less often.",
    },
];
