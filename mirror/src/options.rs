//! What a run of the mirror is asked to do.

pub struct Options {
    /// If this is empty, all topics whose names do not start with `__`.
    pub topics: Vec<String>,
    /// Without a cut-over, a run ends only with an error.
    pub cuts_over: bool,
    /// How many of a partition's last offsets are compared. Compacted topics are compared whole.
    pub verify_last: Option<u32>,
    pub skipped: Vec<Part>,
}

/// A part of a cluster's configuration, which a cut-over to Esker copies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Part {
    Acls,
    Quotas,
    GroupSettings,
    ClusterSettings,
}

impl Options {
    pub(crate) fn chooses(&self, topic: &str) -> bool {
        match self.topics.as_slice() {
            [] => !topic.starts_with("__"),
            chosen => chosen.iter().any(|name| name == topic),
        }
    }
}
