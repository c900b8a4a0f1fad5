//! Every way in which Esker means to answer differently from Apache Kafka.

pub struct Difference {
    /// How the request's label starts.
    request: &'static str,
    /// The whole path of each field that differs. `[]` stands for any element of a list.
    pub fields: &'static [&'static str],
    pub reason: &'static str,
}

impl Difference {
    /// The one of its fields that allows this mismatch. Fields below an allowed one are not allowed.
    pub fn allowing(&self, request: &str, path: &str) -> Option<&'static str> {
        let mut fields = self.fields.iter().copied();
        fields.find(|field| request.starts_with(self.request) && is_match(field, path))
    }
}

fn is_match(field: &str, path: &str) -> bool {
    let [field, path] = [field, path].map(|it| Vec::from_iter(it.split(['[', ']'])));
    // Every second part is the key of a list's element.
    let is_any_key = |place: usize| place % 2 == 1 && field[place].is_empty();
    field.len() == path.len() && (0..path.len()).all(|at| field[at] == path[at] || is_any_key(at))
}

#[test]
fn a_field_allows_only_itself() {
    let path = r#".topics["a"].partitions[0].offset"#;
    assert!(is_match(".topics[].partitions[].offset", path));
    assert!(is_match(r#".topics["a"].partitions[].offset"#, path));
    for field in [r#".topics["b"].partitions[].offset"#, ".topics[].partitions[]", ".offset"] {
        assert!(!is_match(field, path), "{field}");
    }
}

pub const INTENDED: &[Difference] = &[
    Difference {
        request: "ApiVersions",
        fields: &["api_keys"],
        reason: "Esker advertises only the APIs and versions that it serves.",
    },
    Difference {
        request: "ApiVersions",
        fields: &["features"],
        reason: "Esker has only the features that clients act on, at fixed levels.",
    },
    Difference {
        request: "ConsumerGroupHeartbeat",
        fields: &["heartbeat_interval_ms"],
        reason: "A member that waits for partitions is told to ask again sooner.",
    },
    Difference {
        request: "CreateTopics",
        fields: &[".configs"],
        reason: "A new topic's settings include Esker's own, and its own defaults for tiering.",
    },
    Difference {
        request: "DescribeConfigs: the default of local.retention.ms",
        fields: &["value"],
        reason: "Uploaded records stay on the disk for a day.",
    },
    Difference {
        request: "DescribeConfigs: the default of min.insync.replicas",
        fields: &["config_source"],
        reason: "Topics have no defaults on the broker, where Kafka always has this one.",
    },
    Difference {
        request: "DescribeConfigs: the default of remote.storage.enable",
        fields: &["value"],
        reason: "Topics are tiered by default.",
    },
    Difference {
        request: "DescribeConfigs: the default of segment.bytes",
        fields: &["value"],
        reason: "Segments are smaller by default, so that they leave the disk sooner.",
    },
    Difference {
        request: "InitProducerId: over an open transaction",
        fields: &["error_code"],
        reason: "It waits for the abort, where Kafka has the client ask again.",
    },
    Difference {
        request: "Produce",
        fields: &["record_errors"],
        reason: "A refused batch gets one message, and no list of the records at fault.",
    },
    Difference {
        request: "Produce: outside its open transaction",
        fields: &["log_start_offset"],
        reason: "Every batch that is refused for its transaction's state is told no log start.",
    },
    Difference {
        request: "Fetch: a new session",
        fields: &["session_id"],
        reason: "Esker declines fetch sessions, as any broker may.",
    },
    Difference {
        request: "ListOffsets: the largest timestamp, in the tier",
        fields: &["partitions"],
        reason: "The largest timestamp is found in either tier. Kafka looks only on its disk.",
    },
    Difference {
        request: "Share",
        fields: &["current_leader"],
        reason: "No leader is written as -1, where Kafka leaves 0.",
    },
    Difference {
        request: "ShareFetch: nothing left",
        fields: &["responses"],
        reason: "A partition that a fetch names is always in its answer.",
    },
    Difference {
        request: "ShareAcknowledge: records that nobody has",
        fields: &["error_code"],
        reason: "Any record that the worker does not hold is INVALID_RECORD_STATE.",
    },
    Difference {
        request: "ShareGroupDescribe",
        fields: &["_epoch"],
        reason: "Every member has every partition, so epochs rise less often.",
    },
];
