//! The topic settings that have an effect: their names, types, defaults, bounds and meanings.

use esker_segment::batch::Compression;

use super::{TimestampType, TopicSettings};

/// A setting's type, numbered as DescribeConfigs numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ConfigType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

/// The values that a setting takes, and where each goes in [`TopicSettings`].
#[derive(Clone, Copy, Debug)]
pub(super) enum Values {
    /// From the first number to the second, inclusive.
    Number(i64, i64, fn(&mut TopicSettings, i64)),
    /// From 1 to 9, or -1.
    GzipLevel(fn(&mut TopicSettings, i32)),
    Boolean(fn(&mut TopicSettings, bool)),
    Word(&'static [&'static str], fn(&mut TopicSettings, &str)),
    /// A list of any of these.
    Words(&'static [&'static str], fn(&mut TopicSettings, &[&str])),
    /// From 0 to 1.
    Fraction(fn(&mut TopicSettings, f64)),
    /// `*`, or a list of `partition:broker` pairs.
    Replicas,
    PrincipalMapping,
}

#[derive(Clone, Copy, Debug)]
pub struct Setting {
    pub name: &'static str,
    pub config_type: ConfigType,
    pub(super) default: &'static str,
    pub(super) values: Values,
    pub doc: &'static str,
}

impl Setting {
    /// The values that the setting accepts, as a sentence.
    pub fn values(&self) -> String {
        match self.values {
            Values::Number(i64::MIN, i64::MAX, _) => "Any whole number.".to_owned(),
            Values::Number(min, i64::MAX, _) => format!("At least {min}."),
            Values::Number(min, max, _) => format!("From {min} to {max}."),
            Values::Boolean(_) => "Either true or false.".to_owned(),
            Values::Word(words, _) => format!("One of {}.", words.join(", ")),
            Values::Words(words, _) => format!("Any of {}.", words.join(", ")),
            Values::Fraction(_) => "From 0 to 1.".to_owned(),
            Values::GzipLevel(_) => "From 1 to 9, or -1.".to_owned(),
            Values::Replicas => "Either * or a list of partition:broker pairs.".to_owned(),
            Values::PrincipalMapping => {
                "A list of DEFAULT or RULE:pattern/replacement/, as in Kafka.".to_owned()
            }
        }
    }
}

pub(super) const REMOTE_STORAGE: &str = "remote.storage.enable";
pub(super) const LOCAL_RETENTION_MS: &str = "local.retention.ms";

const KIB: i64 = 1 << 10;
const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;
pub(super) const INT_MAX: i64 = i32::MAX as i64;
/// The largest array that Java can allocate.
const RECORD_BYTES_MAX: i64 = INT_MAX - 8;

fn limit(value: i64) -> Option<u64> {
    u64::try_from(value).ok()
}

fn local_limit(value: i64, total: Option<u64>) -> Option<u64> {
    if value == -2 { total } else { limit(value) }
}

/// Settings resolve in this order, so a later one can follow or overrule an earlier one:
/// `cleanup.policy` overrules `retention.*`, `local.retention.*` follows what is left of it, and
/// `remote.log.copy.disable` overrules `remote.storage.enable`.
pub static SETTINGS: &[Setting] = &[
    Setting {
        name: "retention.ms",
        config_type: ConfigType::Long,
        default: "604800000",
        values: Values::Number(-1, i64::MAX, |to, ms| to.retention_ms = limit(ms)),
        doc: "How long records are kept, in either tier. -1 is for ever.",
    },
    Setting {
        name: "retention.bytes",
        config_type: ConfigType::Long,
        default: "-1",
        values: Values::Number(i64::MIN, i64::MAX, |to, bytes| to.retention_bytes = limit(bytes)),
        doc: "How much each partition keeps, over both tiers. -1 is no limit.",
    },
    Setting {
        name: "cleanup.policy",
        config_type: ConfigType::List,
        default: "delete",
        values: Values::Words(&["compact", "delete"], |to, words| {
            to.compacts = words.contains(&"compact");
            to.deletes = words.contains(&"delete");
            if !to.deletes {
                to.retention_ms = None;
                to.retention_bytes = None;
            }
        }),
        doc: "Whether records leave by retention, for a later record of their key, or both.",
    },
    Setting {
        name: "undo.ms",
        config_type: ConfigType::Long,
        default: "86400000",
        values: Values::Number(0, i64::MAX, |to, ms| to.undo_ms = ms as u64),
        doc: "How long a tiered topic's deleted and expired records can be recovered. 0 frees them at \
              once.",
    },
    Setting {
        name: LOCAL_RETENTION_MS,
        config_type: ConfigType::Long,
        default: "86400000",
        values: Values::Number(-2, i64::MAX, |to, ms| {
            to.local_retention_ms = local_limit(ms, to.retention_ms);
        }),
        doc: "How long uploaded records stay on disk. -1 is no limit, and the default for a compacted \
              topic; -2 follows retention.ms.",
    },
    Setting {
        name: "local.retention.bytes",
        config_type: ConfigType::Long,
        default: "-2",
        values: Values::Number(-2, i64::MAX, |to, bytes| {
            to.local_retention_bytes = local_limit(bytes, to.retention_bytes);
        }),
        doc: "How much of a tiered partition stays on disk. -1 is no limit; -2 follows \
              retention.bytes.",
    },
    Setting {
        name: REMOTE_STORAGE,
        config_type: ConfigType::Boolean,
        default: "true",
        values: Values::Boolean(|to, on| to.remote_storage = on),
        doc: "Whether records are uploaded to the object store. Turning it off only stops uploads.",
    },
    Setting {
        name: "remote.log.copy.disable",
        config_type: ConfigType::Boolean,
        default: "false",
        values: Values::Boolean(|to, is_disabled| to.remote_storage &= !is_disabled),
        doc: "Stops uploads. The records in the object store stay readable.",
    },
    Setting {
        name: "segment.bytes",
        config_type: ConfigType::Int,
        default: "134217728",
        values: Values::Number(MIB, INT_MAX, |to, bytes| to.segment_bytes = bytes as u64),
        doc: "The size at which a segment file rolls.",
    },
    Setting {
        name: "segment.ms",
        config_type: ConfigType::Long,
        default: "604800000",
        values: Values::Number(1, i64::MAX, |to, ms| to.segment_ms = ms as u64),
        doc: "The age at which a segment file rolls.",
    },
    Setting {
        name: "fragment.bytes",
        config_type: ConfigType::Int,
        default: "67108864",
        values: Values::Number(64 * KIB, GIB, |to, bytes| to.fragment_bytes = bytes as u64),
        doc: "The size at which records are cut into an object and uploaded.",
    },
    Setting {
        name: "fragment.ms",
        config_type: ConfigType::Long,
        default: "300000",
        values: Values::Number(100, i64::MAX, |to, ms| to.fragment_ms = ms as u64),
        doc: "The longest that a record waits for its upload to begin.",
    },
    Setting {
        name: "write.caching",
        config_type: ConfigType::Boolean,
        default: "false",
        values: Values::Boolean(|to, on| to.write_caching = on),
        doc: "Acknowledge from a majority's page cache, without waiting for their disks to sync.",
    },
    Setting {
        name: "flush.messages",
        config_type: ConfigType::Long,
        default: "9223372036854775807",
        values: Values::Number(1, i64::MAX, |to, count| to.flush_records = count as u64),
        doc: "With write.caching, a replica syncs before it acknowledges once this many records \
              are unsynced.",
    },
    Setting {
        name: "flush.ms",
        config_type: ConfigType::Long,
        default: "9223372036854775807",
        values: Values::Number(0, i64::MAX, |to, ms| to.flush_ms = ms as u64),
        doc: "With write.caching, the longest that a record waits for its sync to begin.",
    },
    Setting {
        name: "max.message.bytes",
        config_type: ConfigType::Int,
        default: "1048588",
        values: Values::Number(0, INT_MAX, |to, bytes| to.max_message_bytes = bytes as usize),
        doc: "The largest record batch that a producer may send, after compression.",
    },
    Setting {
        name: "max.decompressed.message.bytes",
        config_type: ConfigType::Int,
        default: "2147483639",
        values: Values::Number(1, RECORD_BYTES_MAX, |to, bytes| {
            to.max_decompressed_record_bytes = bytes as usize;
        }),
        doc: "The largest record that a compressed batch may hold, after decompression.",
    },
    Setting {
        name: "message.timestamp.type",
        config_type: ConfigType::String,
        default: "CreateTime",
        values: Values::Word(&["CreateTime", "LogAppendTime"], |to, word| {
            to.timestamp_type = match word {
                "CreateTime" => TimestampType::CreateTime,
                _ => TimestampType::LogAppendTime,
            };
        }),
        doc: "Whether a record carries the producer's time or the leader's.",
    },
    Setting {
        name: "message.timestamp.before.max.ms",
        config_type: ConfigType::Long,
        default: "9223372036854775807",
        values: Values::Number(0, i64::MAX, |to, ms| to.timestamp_before_max_ms = ms),
        doc: "How far a producer's timestamp may lie behind the leader's clock.",
    },
    Setting {
        name: "message.timestamp.after.max.ms",
        config_type: ConfigType::Long,
        default: "3600000",
        values: Values::Number(0, i64::MAX, |to, ms| to.timestamp_after_max_ms = ms),
        doc: "How far a producer's timestamp may lie ahead of the leader's clock.",
    },
    Setting {
        name: "min.insync.replicas",
        config_type: ConfigType::Int,
        default: "1",
        values: Values::Number(1, INT_MAX, |to, count| to.min_insync_replicas = count as usize),
        doc: "The fewest in-sync replicas that acks=all accepts. A majority is always needed.",
    },
    Setting {
        name: "min.cleanable.dirty.ratio",
        config_type: ConfigType::Double,
        default: "0.5",
        values: Values::Fraction(|to, ratio| to.dirty_ppm_min = (ratio * 1e6) as u32),
        doc: "The part of a partition's bytes that must be new for compaction to begin.",
    },
    Setting {
        name: "min.compaction.lag.ms",
        config_type: ConfigType::Long,
        default: "0",
        values: Values::Number(0, i64::MAX, |to, ms| to.compaction_lag_ms_min = ms),
        doc: "How long a record is safe from compaction.",
    },
    Setting {
        name: "max.compaction.lag.ms",
        config_type: ConfigType::Long,
        default: "9223372036854775807",
        values: Values::Number(1, i64::MAX, |to, ms| to.compaction_lag_ms_max = ms),
        doc: "The age at which new records are compacted, however few they are.",
    },
    Setting {
        name: "delete.retention.ms",
        config_type: ConfigType::Long,
        default: "86400000",
        values: Values::Number(0, i64::MAX, |to, ms| to.tombstone_ms = ms),
        doc: "How long a tombstone is kept, once the records that it deletes have gone.",
    },
    Setting {
        name: "mirror.enable",
        config_type: ConfigType::Boolean,
        default: "false",
        values: Values::Boolean(|to, on| to.is_mirrored = on),
        doc: "Whether only `esker mirror` may write to the topic. Its cut-over turns this off.",
    },
    Setting {
        name: "compression.type",
        config_type: ConfigType::String,
        default: "producer",
        values: Values::Word(
            &["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"],
            |to, word| {
                to.compression = match word {
                    "uncompressed" => Some(Compression::None),
                    "gzip" => Some(Compression::Gzip),
                    "snappy" => Some(Compression::Snappy),
                    "lz4" => Some(Compression::Lz4),
                    "zstd" => Some(Compression::Zstd),
                    _ => None,
                };
            },
        ),
        doc: "The codec that batches are stored in. A batch that arrives in another is \
              recompressed.",
    },
    Setting {
        name: "compression.gzip.level",
        config_type: ConfigType::Int,
        default: "-1",
        values: Values::GzipLevel(|to, level| to.gzip_level = level),
        doc: "The level at which batches are recompressed to gzip. -1 means 6.",
    },
    Setting {
        name: "compression.zstd.level",
        config_type: ConfigType::Int,
        default: "3",
        values: Values::Number(-131_072, 22, |to, level| to.zstd_level = level as i32),
        doc: "The level at which batches are recompressed to zstd.",
    },
];

/// Settings that Kafka 4 has removed and refuses, and what to do without them.
pub(super) static REMOVED: &[(&[&str], &str)] = &[
    (
        &["message.downconversion.enable", "message.format.version"],
        "batches are always in format 2; use a client for Kafka 0.11 or later",
    ),
    (
        &["message.timestamp.difference.max.ms"],
        "use message.timestamp.before.max.ms and message.timestamp.after.max.ms",
    ),
];
