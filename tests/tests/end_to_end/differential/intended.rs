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
        fields: &[
            ".api_keys[27]",
            ".api_keys[34]",
            ".api_keys[38]",
            ".api_keys[39]",
            ".api_keys[40]",
            ".api_keys[41]",
            ".api_keys[55]",
            ".api_keys[57]",
            ".api_keys[64]",
            ".api_keys[80]",
            ".api_keys[81]",
            ".api_keys[83]",
            ".api_keys[84]",
            ".api_keys[85]",
            ".api_keys[86]",
            ".api_keys[87]",
            ".api_keys[88]",
            ".api_keys[89]",
            ".api_keys[93]",
            ".api_keys[94]",
        ],
        reason: "Esker does not serve these APIs.",
    },
    Difference {
        request: "ApiVersions",
        fields: &[
            ".api_keys[2].max_version",
            ".api_keys[8].max_version",
            ".api_keys[9].max_version",
            ".api_keys[18].max_version",
            ".api_keys[24].max_version",
            ".api_keys[28].max_version",
            ".api_keys[35].max_version",
            ".api_keys[42].max_version",
            ".api_keys[90].max_version",
        ],
        reason: "Esker does not serve the latest versions of these APIs.",
    },
    Difference {
        request: "ApiVersions",
        fields: &[
            r#".finalized_features["eligible.leader.replicas.version"]"#,
            r#".finalized_features["metadata.version"]"#,
            r#".finalized_features["streams.version"]"#,
            r#".supported_features["eligible.leader.replicas.version"]"#,
            r#".supported_features["kraft.version"]"#,
            r#".supported_features["metadata.version"]"#,
            r#".supported_features["streams.version"]"#,
        ],
        reason: "Esker has only the features that clients act on.",
    },
    Difference {
        request: "ApiVersions",
        fields: &[
            r#".finalized_features["share.version"].max_version_level"#,
            r#".finalized_features["share.version"].min_version_level"#,
            r#".supported_features["share.version"].max_version"#,
            r#".supported_features["group.version"].min_version"#,
            r#".supported_features["share.version"].min_version"#,
            r#".supported_features["transaction.version"].min_version"#,
        ],
        reason: "Esker's features are at fixed levels.",
    },
    Difference {
        request: "ApiVersions",
        fields: &[
            r#".supported_features["group.version"]"#,
            r#".supported_features["share.version"]"#,
            r#".supported_features["transaction.version"]"#,
        ],
        reason: "At version 3, Kafka leaves out the features that can be turned off.",
    },
    Difference {
        request: "ConsumerGroupHeartbeat",
        fields: &[".heartbeat_interval_ms"],
        reason: "A member that waits for partitions is told to ask again sooner.",
    },
    Difference {
        request: "CreateTopics",
        fields: &[
            r#".topics[].configs["fragment.bytes"]"#,
            r#".topics[].configs["fragment.ms"]"#,
            r#".topics[].configs["mirror.enable"]"#,
            r#".topics[].configs["undo.ms"]"#,
            r#".topics[].configs["write.caching"]"#,
        ],
        reason: "A new topic's settings include Esker's own.",
    },
    Difference {
        request: "CreateTopics",
        fields: &[
            r#".topics[].configs["local.retention.ms"].value"#,
            r#".topics[].configs["remote.storage.enable"].value"#,
            r#".topics[].configs["segment.bytes"].value"#,
            r#".topics[].configs["min.insync.replicas"].config_source"#,
        ],
        reason: "A new topic has the defaults that DescribeConfigs gives below.",
    },
    Difference {
        request: "DescribeConfigs: the default of local.retention.ms",
        fields: &[".results[].configs[].value"],
        reason: "Uploaded records stay on the disk for a day.",
    },
    Difference {
        request: "DescribeConfigs: the default of min.insync.replicas",
        fields: &[".results[].configs[].config_source"],
        reason: "Kafka gives a new cluster a value for this, and Esker gives it none.",
    },
    Difference {
        request: "DescribeConfigs: the default of remote.storage.enable",
        fields: &[".results[].configs[].value"],
        reason: "Topics are tiered by default.",
    },
    Difference {
        request: "DescribeConfigs: the default of segment.bytes",
        fields: &[".results[].configs[].value"],
        reason: "Segments are smaller by default, so that they leave the disk sooner.",
    },
    Difference {
        request: "InitProducerId: over an open transaction",
        fields: &[".error_code"],
        reason: "Esker waits for the abort, where Kafka has the client ask again.",
    },
    Difference {
        request: "Produce: outside its open transaction",
        fields: &[".responses[].partition_responses[].log_start_offset"],
        reason: "Every batch that is refused for its transaction's state is told no log start.",
    },
    Difference {
        request: "ListOffsets: the largest timestamp, in the tier",
        fields: &[
            ".topics[].partitions[].offset",
            ".topics[].partitions[].timestamp",
            ".topics[].partitions[].leader_epoch",
        ],
        reason: "The largest timestamp is found in either tier. Kafka looks only on its disk.",
    },
    Difference {
        request: "Share",
        fields: &[
            ".responses[].partitions[].current_leader.leader_id",
            ".responses[].partitions[].current_leader.leader_epoch",
        ],
        reason: "No leader is written as -1, where Kafka leaves 0.",
    },
    Difference {
        request: "ShareFetch: nothing left",
        fields: &[".responses[]"],
        reason: "A partition that a fetch names is always in its answer.",
    },
    Difference {
        request: "ShareAcknowledge: records that nobody has",
        fields: &[".responses[].partitions[].error_code"],
        reason: "Any record that the worker does not hold is INVALID_RECORD_STATE.",
    },
    Difference {
        request: "ShareGroupDescribe",
        fields: &[
            ".groups[].group_epoch",
            ".groups[].assignment_epoch",
            ".groups[].members[].member_epoch",
        ],
        reason: "Every member has every partition, so epochs rise less often.",
    },
];
