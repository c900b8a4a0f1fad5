//! Where a setting's value comes from: the topic, the cluster, or the built-in default.

use super::{ClusterOverrides, Setting};

/// Kafka's `config_source`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Source {
    Topic = 1,
    /// Set for one node, while the cluster runs.
    Broker = 2,
    Cluster = 3,
    /// A flag of the node.
    Node = 4,
    BuiltIn = 5,
    Group = 8,
}

/// One value of a setting, under the name that its source has for it. Kafka calls it a synonym.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a> {
    pub name: &'static str,
    pub value: &'a str,
    pub source: Source,
}

/// One row of DescribeConfigs.
#[derive(Clone, Debug)]
pub struct Described<'a> {
    pub name: &'static str,
    pub setting: &'static Setting,
    /// The value in force comes first, and the built-in default last.
    pub layers: Vec<Layer<'a>>,
}

impl<'a> Described<'a> {
    pub(super) fn new(
        name: &'static str,
        setting: &'static Setting,
        given: Option<Layer<'a>>,
        defaults: impl Iterator<Item = Layer<'a>>,
    ) -> Described<'a> {
        Described { name, setting, layers: given.into_iter().chain(defaults).collect() }
    }

    pub fn in_force(&self) -> Layer<'a> {
        self.layers[0]
    }
}

/// What applies to a topic that does not give a setting itself.
#[derive(Clone, Copy, Debug)]
pub struct Defaults<'a> {
    pub has_store: bool,
    pub cluster: Option<&'a ClusterOverrides>,
}

impl<'a> Defaults<'a> {
    pub fn built_in(has_store: bool) -> Defaults<'a> {
        Defaults { has_store, cluster: None }
    }

    /// Every cluster setting with its values.
    pub fn describe_cluster(self) -> impl Iterator<Item = Described<'a>> {
        Setting::of_cluster().map(move |(name, setting)| {
            Described::new(name, setting, None, self.layers(name, setting))
        })
    }

    pub(super) fn of(self, setting: &Setting) -> &'a str {
        let cluster = self.cluster.filter(|cluster| !cluster.is_empty());
        let given = cluster.and_then(|cluster| cluster.get(setting.broker_name()?));
        given.unwrap_or(setting.default(self.has_store))
    }

    /// The cluster's value under `name`, if it has one, and then the built-in default.
    pub(super) fn layers(
        self,
        name: &'static str,
        setting: &Setting,
    ) -> impl Iterator<Item = Layer<'a>> + use<'a> {
        let given = self.cluster.and_then(|cluster| cluster.get(name));
        let given = given.map(|value| Layer { name, value, source: Source::Cluster });
        let value = setting.default(self.has_store);
        given.into_iter().chain([Layer { name, value, source: Source::BuiltIn }])
    }
}
