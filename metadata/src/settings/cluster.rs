//! The settings of the whole cluster, under the names that Kafka's brokers have for them.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use esker_access::PrincipalMapping;
use serde::{Deserialize, Serialize};

use super::altering::alter;
use super::inert::{BOOLEAN, number};
use super::table::{INT_MAX, Values};
use super::{Alteration, ConfigType, Defaults, Overrides, Setting};
use crate::CatalogError;
use crate::error::invalid_setting;

pub const AUTO_CREATE_TOPICS: &str = "auto.create.topics.enable";
const DELETE_TOPICS: &str = "delete.topic.enable";
const PARTITIONS: &str = "num.partitions";
pub const REPLICATION_FACTOR: &str = "default.replication.factor";
const TRANSACTION_TIMEOUT_MAX: &str = "transaction.max.timeout.ms";
pub const OFFSETS_RETENTION: &str = "offsets.retention.minutes";
pub const PRINCIPAL_MAPPING: &str = "ssl.principal.mapping.rules";
const TAIL_INTERVAL: &str = "tail.upload.interval.ms";
pub const LEADER_THROTTLE: &str = "leader.replication.throttled.rate";
pub const FOLLOWER_THROTTLE: &str = "follower.replication.throttled.rate";

pub const REPLICAS_MAX: usize = 9;

/// A name that is further from every known one is probably a setting that only Kafka has.
const TYPING_MISTAKES_MAX: usize = 3;

/// The cluster settings that are not the default of a topic setting.
pub static CLUSTER_SETTINGS: &[Setting] = &[
    Setting {
        name: AUTO_CREATE_TOPICS,
        config_type: ConfigType::Boolean,
        default: "true",
        values: BOOLEAN,
        doc: "Whether a client that asks for a missing topic may have it created.",
    },
    Setting {
        name: DELETE_TOPICS,
        config_type: ConfigType::Boolean,
        default: "true",
        values: BOOLEAN,
        doc: "Whether topics can be deleted.",
    },
    Setting {
        name: PARTITIONS,
        config_type: ConfigType::Int,
        default: "1",
        values: number(1, INT_MAX),
        doc: "The partitions of a new topic that does not ask for a number.",
    },
    Setting {
        name: REPLICATION_FACTOR,
        config_type: ConfigType::Int,
        default: "3",
        values: number(1, REPLICAS_MAX as i64),
        doc: "The replicas of a new topic that does not ask for a number. Unless this is set, a \
              smaller cluster gives as many as it has nodes, and adds the rest as it grows.",
    },
    Setting {
        name: TRANSACTION_TIMEOUT_MAX,
        config_type: ConfigType::Int,
        default: "900000",
        values: number(1, INT_MAX),
        doc: "The longest transaction timeout that a producer may ask for.",
    },
    Setting {
        name: OFFSETS_RETENTION,
        config_type: ConfigType::Int,
        default: "10080",
        values: number(1, INT_MAX),
        doc: "How long a group keeps its offsets in a topic that it no longer reads.",
    },
    Setting {
        name: PRINCIPAL_MAPPING,
        config_type: ConfigType::String,
        default: "DEFAULT",
        values: Values::PrincipalMapping,
        doc: "How the subject of a client's certificate becomes a user name.",
    },
    Setting {
        name: TAIL_INTERVAL,
        config_type: ConfigType::Int,
        default: "3000",
        values: number(0, 60_000),
        doc: "How often each node uploads the records that no fragment has yet. 0 turns that off: \
              a restore then loses up to fragment.ms, and can tear a transaction.",
    },
    Setting {
        name: LEADER_THROTTLE,
        config_type: ConfigType::Long,
        default: "9223372036854775807",
        values: number(0, i64::MAX),
        doc: "The most bytes a second that a node sends to new replicas while they catch up. It \
              can also be set for one node.",
    },
    Setting {
        name: FOLLOWER_THROTTLE,
        config_type: ConfigType::Long,
        default: "9223372036854775807",
        values: number(0, i64::MAX),
        doc: "The most bytes a second that a node's new replicas receive while they catch up. It \
              can also be set for one node.",
    },
];

/// Kafka's brokers take these too, from their files alone, and obey the finest that is set. Each is
/// listed with the same setting in milliseconds, and with its unit.
pub const COARSER_UNITS: [(&str, &str, i64); 4] = [
    ("log.retention.minutes", "log.retention.ms", 60_000),
    ("log.retention.hours", "log.retention.ms", 3_600_000),
    ("log.roll.hours", "log.roll.ms", 3_600_000),
    ("log.roll.jitter.hours", "log.roll.jitter.ms", 3_600_000),
];

impl Setting {
    /// Every cluster setting: its name, and the setting whose values it takes.
    pub fn of_cluster() -> impl Iterator<Item = (&'static str, &'static Setting)> {
        let own = CLUSTER_SETTINGS.iter().map(|setting| (setting.name, setting));
        own.chain(Setting::all().filter_map(|setting| Some((setting.broker_name()?, setting))))
    }

    pub fn of_cluster_named(name: &str) -> Result<&'static Setting, CatalogError> {
        if let Some((_, setting)) = Setting::of_cluster().find(|(known, _)| *known == name) {
            return Ok(setting);
        }
        if let Some((_, finer, _)) = COARSER_UNITS.iter().find(|(coarse, ..)| *coarse == name) {
            return Err(invalid_setting(format!("{name} can't be set: use {finer}.")));
        }
        let name = format!("{name:.100}");
        let of_topic = Setting::all().find(|it| it.name == name).and_then(Setting::broker_name);
        let distance = |known: &&str| strsim::damerau_levenshtein(known, &name);
        let nearest = Setting::of_cluster().map(|(known, _)| known).min_by_key(distance);
        let meant = of_topic.or(nearest.filter(|known| distance(known) <= TYPING_MISTAKES_MAX));
        let question = meant.map(|meant| format!(" Did you mean {meant}?")).unwrap_or_default();
        Err(invalid_setting(format!("Esker has no cluster setting {name}.{question}")))
    }

    fn of_node_named(name: &str) -> Result<&'static Setting, CatalogError> {
        let advice = match Setting::of_cluster_named(name) {
            Ok(setting) if [LEADER_THROTTLE, FOLLOWER_THROTTLE].contains(&name) => {
                return Ok(setting);
            }
            Ok(_) => "set it for the whole cluster, as the default of all brokers",
            Err(_) => "a node is configured by its flags",
        };
        Err(invalid_setting(format!("{name:.100} can't be set for one broker: {advice}.")))
    }
}

/// The settings that were given for the cluster or for one node, checked and in their plainest spelling.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ClusterOverrides(Arc<BTreeMap<String, String>>);

impl ClusterOverrides {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// Returns these overrides after all of `alterations`, or the first error.
    pub fn altered(
        &self,
        alterations: &[Alteration],
        has_store: bool,
    ) -> Result<ClusterOverrides, CatalogError> {
        let built_in = Defaults::built_in(has_store);
        let altered = alter(&self.0, alterations, Setting::of_cluster_named, built_in)?;
        let altered = ClusterOverrides(Arc::new(altered));
        Overrides::default().check(Defaults { has_store, cluster: Some(&altered) })?;
        Ok(altered)
    }

    /// Like [`ClusterOverrides::altered`], for the overrides of one node.
    pub fn altered_for_node(
        &self,
        alterations: &[Alteration],
    ) -> Result<ClusterOverrides, CatalogError> {
        let altered =
            alter(&self.0, alterations, Setting::of_node_named, Defaults::built_in(false))?;
        Ok(ClusterOverrides(Arc::new(altered)))
    }

    pub fn auto_creates_topics(&self) -> bool {
        self.value(AUTO_CREATE_TOPICS)
    }

    pub fn deletes_topics(&self) -> bool {
        self.value(DELETE_TOPICS)
    }

    pub fn default_partitions(&self) -> i32 {
        self.value(PARTITIONS)
    }

    /// `None` lets the factor follow the size of the cluster.
    pub fn default_replication_factor(&self) -> Option<i16> {
        self.get(REPLICATION_FACTOR)?.parse().ok()
    }

    pub fn transaction_timeout_ms_max(&self) -> u64 {
        self.value(TRANSACTION_TIMEOUT_MAX)
    }

    pub fn offsets_retention_ms(&self) -> u64 {
        self.value::<u64>(OFFSETS_RETENTION).saturating_mul(60_000)
    }

    /// `None` if tails are not uploaded.
    pub fn tail_interval(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.value(TAIL_INTERVAL))).filter(|it| !it.is_zero())
    }

    /// `None` for rules that only a later release understands. The default must not stand in for
    /// those, because it could give a certificate another user's name.
    pub fn principal_mapping(&self) -> Option<PrincipalMapping> {
        self.get(PRINCIPAL_MAPPING).unwrap_or(default_of(PRINCIPAL_MAPPING)).parse().ok()
    }

    /// A value that only a later release understands leaves the default in force.
    fn value<T: FromStr>(&self, name: &str) -> T {
        let given = self.get(name).and_then(|value| value.parse().ok());
        given.or_else(|| default_of(name).parse().ok()).expect("a default has its setting's type")
    }
}

fn default_of(name: &str) -> &'static str {
    CLUSTER_SETTINGS.iter().find(|setting| setting.name == name).map_or("", |it| it.default)
}
