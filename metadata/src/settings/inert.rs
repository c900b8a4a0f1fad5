//! Kafka's topic settings that have no effect in Esker. They are checked as Kafka checks them,
//! stored and described, so that a topic definition written for Kafka works unchanged.

use super::table::{ConfigType, INT_MAX, Setting, Values};

/// Kafka describes this setting only where it is set, and it has no default.
pub(super) const INTERNAL_SEGMENT_BYTES: &str = "internal.segment.bytes";

pub(super) const BOOLEAN: Values = Values::Boolean(|_, _| {});
const THROTTLE_DOC: &str =
    "The throttled rates apply to every new replica while it catches up, and to no other.";
const COPY_LAG_DOC: &str = "Uploads follow fragment.bytes and fragment.ms.";

pub(super) const fn number(min: i64, max: i64) -> Values {
    Values::Number(min, max, |_, _| {})
}

/// Each `doc` says what Esker does instead.
pub static INERT_SETTINGS: &[Setting] = &[
    Setting {
        name: "compression.lz4.level",
        config_type: ConfigType::Int,
        default: "9",
        values: number(1, 17),
        doc: "Esker always uses LZ4's fast compressor, as Kafka does at the default level.",
    },
    Setting {
        name: "errors.deadletterqueue.group.enable",
        config_type: ConfigType::Boolean,
        default: "false",
        values: BOOLEAN,
        doc: "Any topic can take a queue's dead letters. ACLs decide who may send them there.",
    },
    Setting {
        name: "file.delete.delay.ms",
        config_type: ConfigType::Long,
        default: "60000",
        values: number(0, i64::MAX),
        doc: "A segment file is deleted as soon as it is due.",
    },
    Setting {
        name: "follower.replication.throttled.replicas",
        config_type: ConfigType::List,
        default: "",
        values: Values::Replicas,
        doc: THROTTLE_DOC,
    },
    Setting {
        name: "index.interval.bytes",
        config_type: ConfigType::Int,
        default: "4096",
        values: number(0, INT_MAX),
        doc: "Indexes have a fixed interval.",
    },
    Setting {
        name: INTERNAL_SEGMENT_BYTES,
        config_type: ConfigType::Int,
        default: "",
        values: number(i32::MIN as i64, INT_MAX),
        doc: "Kafka has this for its own tests. Segments roll at segment.bytes.",
    },
    Setting {
        name: "leader.replication.throttled.replicas",
        config_type: ConfigType::List,
        default: "",
        values: Values::Replicas,
        doc: THROTTLE_DOC,
    },
    Setting {
        name: "preallocate",
        config_type: ConfigType::Boolean,
        default: "false",
        values: BOOLEAN,
        doc: "A segment file grows with its traffic.",
    },
    Setting {
        name: "remote.copy.lag.bytes",
        config_type: ConfigType::Long,
        default: "-1",
        values: number(-1, i64::MAX),
        doc: COPY_LAG_DOC,
    },
    Setting {
        name: "remote.copy.lag.ms",
        config_type: ConfigType::Long,
        default: "0",
        values: number(-1, i64::MAX),
        doc: COPY_LAG_DOC,
    },
    Setting {
        name: "remote.log.delete.on.disable",
        config_type: ConfigType::Boolean,
        default: "false",
        values: BOOLEAN,
        doc: "Turning tiering off deletes nothing. Uploaded records leave by retention.",
    },
    Setting {
        name: "segment.index.bytes",
        config_type: ConfigType::Int,
        default: "10485760",
        values: number(4, INT_MAX),
        doc: "An index grows with its segment, and never makes the segment roll.",
    },
    Setting {
        name: "segment.jitter.ms",
        config_type: ConfigType::Long,
        default: "0",
        values: number(0, i64::MAX),
        doc: "Segments roll by segment.ms and segment.bytes alone.",
    },
    Setting {
        name: "unclean.leader.election.enable",
        config_type: ConfigType::Boolean,
        default: "false",
        values: BOOLEAN,
        doc: "Only a replica with every committed record can lead.",
    },
];
