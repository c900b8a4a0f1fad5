//! The topics that consumers can read: those in the catalog, and `__consumer_offsets`.
//!
//! The catalog does not hold `__consumer_offsets`. The topic exists from feature level 2 on, unless
//! the catalog has an ordinary topic of that name, which the first release could create. The
//! ordinary topic keeps the name until it is deleted.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use esker_metadata::catalog::{Catalog, FeatureLevel, Placement, SHARDS, Topic};
use esker_types::TopicId;
use uuid::Uuid;

use esker_coordinator_state::offsets_log::TOMBSTONE_RETENTION_MS;

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The same in every cluster. Groups store their offsets for the topic under this id.
pub const OFFSETS_TOPIC_ID: TopicId =
    TopicId(Uuid::from_u128(0x6b1f_0c5e_93d2_4a47_8e35_c0ff_5e75_0001));

/// Nodes of a lower level can't apply the changes that number the topic's records.
pub(crate) const OFFSETS_TOPIC_LEVEL: FeatureLevel = FeatureLevel(2);

/// The placements are empty, because each partition is wherever the shard with its index is.
static DEFINITION: LazyLock<Arc<Topic>> = LazyLock::new(|| {
    let settings = [
        ("cleanup.policy", "compact".to_owned()),
        ("delete.retention.ms", TOMBSTONE_RETENTION_MS.to_string()),
        ("remote.storage.enable", "false".to_owned()),
    ];
    let unplaced = Placement {
        replicas: Vec::new(),
        target: None,
        abandoned: Vec::new(),
        founders: Vec::new(),
        third_voter: None,
        target_third_voter: None,
        restart: None,
    };
    Arc::new(Topic {
        id: OFFSETS_TOPIC_ID,
        name: OFFSETS_TOPIC.to_owned(),
        overrides: BTreeMap::from(settings.map(|(name, value)| (name.to_owned(), value))).into(),
        tiered_ever: false,
        default_replication: true,
        restored_width: None,
        partitions: vec![unplaced; SHARDS.into()],
    })
});

pub trait ReadableTopics {
    /// `__consumer_offsets`, if the shards serve it.
    fn offsets_topic(&self) -> Option<&Arc<Topic>>;

    fn readable_by_name(&self, name: &str) -> Option<&Arc<Topic>>;

    fn readable_by_id(&self, id: TopicId) -> Option<&Arc<Topic>>;

    /// The topics that Kafka's listings and patterns find.
    fn listed_topics(&self) -> impl Iterator<Item = &Arc<Topic>>;
}

impl ReadableTopics for Catalog {
    fn offsets_topic(&self) -> Option<&Arc<Topic>> {
        let is_served = self.feature_level >= OFFSETS_TOPIC_LEVEL
            && self.topics.by_name(OFFSETS_TOPIC).is_none();
        is_served.then(|| &*DEFINITION)
    }

    fn readable_by_name(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.by_name(name).or_else(|| self.offsets_topic().filter(|it| it.name == name))
    }

    fn readable_by_id(&self, id: TopicId) -> Option<&Arc<Topic>> {
        if id == OFFSETS_TOPIC_ID { self.offsets_topic() } else { self.topics.by_id(id) }
    }

    fn listed_topics(&self) -> impl Iterator<Item = &Arc<Topic>> {
        self.topics.listed().chain(self.offsets_topic())
    }
}
