//! The flag for each option that a library's error message can name.

use esker_types::NodeOption;

pub fn flag_of(option: NodeOption) -> &'static str {
    match option {
        NodeOption::AdminPasswordFile => "--admin-password-file",
        NodeOption::Advertise => "--advertise",
        NodeOption::CanaryConfig => "--canary-config",
        NodeOption::CanaryInterval => "--canary-interval",
        NodeOption::CutOver => "--cut-over",
        NodeOption::DataDirectory => "--data-dir",
        NodeOption::DeadLetters => "--dead",
        NodeOption::DiskLimit => "--disk-limit",
        NodeOption::FromDisk => "--from-disk",
        NodeOption::HttpHosts => "--http-hosts",
        NodeOption::HttpListen => "--http-listen",
        NodeOption::KmsKey => "--kms-key",
        NodeOption::Listen => "--listen",
        NodeOption::Listener => "--listener",
        NodeOption::MaxConnections => "--max-connections",
        NodeOption::MaxFeatureLevel => "--max-feature-level",
        NodeOption::MaxPartitions => "--max-partitions",
        NodeOption::MaxTopics => "--max-topics",
        NodeOption::NodeId => "--node-id",
        NodeOption::OauthJwks => "--oauth-jwks",
        NodeOption::ObjectStore => "--object-store",
        NodeOption::PartitionMetrics => "--partition-metrics",
        NodeOption::PeerAdvertise => "--peer-advertise",
        NodeOption::PeerListen => "--peer-listen",
        NodeOption::PushAllow => "--push-allow",
        NodeOption::ReadOnly => "--read-only",
        NodeOption::RequestMemory => "--request-memory",
        NodeOption::Sasl => "--sasl",
        NodeOption::Seeds => "--seeds",
        NodeOption::ServerSideEncryption => "--server-side-encryption",
        NodeOption::SkipDamaged => "--skip-damaged",
        NodeOption::StorageClass => "--storage-class",
        NodeOption::SuperUsers => "--super-users",
        NodeOption::TakeOver => "--take-over",
    }
}
