//! The names under which the cluster sets the defaults of topic settings.

use super::Setting;

/// Each topic setting, with its name in a Kafka broker's configuration. A setting that Kafka has no
/// such name for takes the prefix `log.`. The settings that are left out describe one topic alone.
static BROKER_NAMES: &[(&str, &str)] = &[
    ("cleanup.policy", "log.cleanup.policy"),
    ("compression.gzip.level", "compression.gzip.level"),
    ("compression.lz4.level", "compression.lz4.level"),
    ("compression.type", "compression.type"),
    ("compression.zstd.level", "compression.zstd.level"),
    ("delete.retention.ms", "log.cleaner.delete.retention.ms"),
    ("errors.deadletterqueue.group.enable", "log.errors.deadletterqueue.group.enable"),
    ("file.delete.delay.ms", "log.segment.delete.delay.ms"),
    ("flush.messages", "log.flush.interval.messages"),
    ("flush.ms", "log.flush.interval.ms"),
    ("fragment.bytes", "log.fragment.bytes"),
    ("fragment.ms", "log.fragment.ms"),
    ("index.interval.bytes", "log.index.interval.bytes"),
    ("local.retention.bytes", "log.local.retention.bytes"),
    ("local.retention.ms", "log.local.retention.ms"),
    ("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms"),
    ("max.decompressed.message.bytes", "max.decompressed.message.bytes"),
    ("max.message.bytes", "message.max.bytes"),
    ("message.timestamp.after.max.ms", "log.message.timestamp.after.max.ms"),
    ("message.timestamp.before.max.ms", "log.message.timestamp.before.max.ms"),
    ("message.timestamp.type", "log.message.timestamp.type"),
    ("min.cleanable.dirty.ratio", "log.cleaner.min.cleanable.ratio"),
    ("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms"),
    ("min.insync.replicas", "min.insync.replicas"),
    ("preallocate", "log.preallocate"),
    ("remote.copy.lag.bytes", "log.remote.copy.lag.bytes"),
    ("remote.copy.lag.ms", "log.remote.copy.lag.ms"),
    ("remote.log.copy.disable", "log.remote.log.copy.disable"),
    ("remote.log.delete.on.disable", "log.remote.log.delete.on.disable"),
    ("remote.storage.enable", "log.remote.storage.enable"),
    ("retention.bytes", "log.retention.bytes"),
    ("retention.ms", "log.retention.ms"),
    ("segment.bytes", "log.segment.bytes"),
    ("segment.index.bytes", "log.index.size.max.bytes"),
    ("segment.jitter.ms", "log.roll.jitter.ms"),
    ("segment.ms", "log.roll.ms"),
    ("unclean.leader.election.enable", "unclean.leader.election.enable"),
    ("undo.ms", "log.undo.ms"),
    ("write.caching", "log.write.caching"),
];

impl Setting {
    /// The cluster setting that gives this topic setting its default, if there is one.
    pub fn broker_name(&self) -> Option<&'static str> {
        BROKER_NAMES
            .iter()
            .find(|(name, _)| *name == self.name)
            .map(|(_, broker_name)| *broker_name)
    }
}
