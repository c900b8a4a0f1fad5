//! The options that an error message may tell an operator to change.
//!
//! A library knows which option is at fault, but not how its users spell that option. The program
//! that reads the options gives their spellings once, with [`NodeOption::set_spelling`].

use std::fmt;
use std::sync::OnceLock;

static SPELLING: OnceLock<fn(NodeOption) -> &'static str> = OnceLock::new();

/// An option of a node, or of a command that acts on one. It displays as the program spells it, or else by this name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter)]
pub enum NodeOption {
    AdminPasswordFile,
    Advertise,
    CanaryConfig,
    CanaryInterval,
    CutOver,
    DataDirectory,
    DeadLetters,
    DiskLimit,
    FromDisk,
    HttpHosts,
    HttpListen,
    KmsKey,
    Listen,
    Listener,
    MaxConnections,
    MaxFeatureLevel,
    MaxPartitions,
    MaxTopics,
    NodeId,
    OauthJwks,
    ObjectStore,
    PartitionMetrics,
    PeerAdvertise,
    PeerListen,
    PushAllow,
    ReadOnly,
    RequestMemory,
    Sasl,
    Seeds,
    ServerSideEncryption,
    SkipDamaged,
    StorageClass,
    SuperUsers,
    TakeOver,
}

impl NodeOption {
    /// Only the first call has an effect.
    pub fn set_spelling(spelling: fn(NodeOption) -> &'static str) {
        SPELLING.get_or_init(|| spelling);
    }
}

impl fmt::Display for NodeOption {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spelling) => formatter.write_str(spelling(*self)),
            None => write!(formatter, "{self:?}"),
        }
    }
}
