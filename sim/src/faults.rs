//! The kinds of fault and of operator action that a run can include.

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Fault {
    PacketLoss,
    Reset,
    /// One node from all other nodes
    Isolation,
    /// The hosts in two camps
    Partition,
    /// Some links, each in one direction
    OneWay,
    Kill,
    /// By SIGTERM
    Restart,
    Pause,
    /// By minutes, on any node
    ClockJump,
    /// By years, always on the same node
    WrongClock,
    PowerCut,
    /// At one of the node's next writes
    PowerCutMidWrite,
    /// Of every node at once
    Blackout,
    StalledDisk,
    /// The syncs of one kind of file hang, on one node or on all
    StalledFiles,
    /// The same, and the power goes before they finish
    StalledFilesThenPowerCut,
    /// Every node's segment syncs hang, one node pauses for an election, and then all lose power
    ElectionDuringStall,
    FailedSync,
    FullDisk,
    LostDisk,
    FlippedBit,
    /// A read of it fails with an I/O error
    BadSector,
    /// While its node is down
    CutFile,
    LostFile,
    StoreErrors,
    StoreOutage,
    /// The owner, a copy of the cluster's state or a root vanishes from the bucket
    LostObject,
    Join,
    Drain,
    Reassign,
    Truncate,
    ScratchTopic,
    Flush,
    Sweep,
}

impl Fault {
    pub const CUTS_POWER: [Fault; 6] = [
        Fault::PowerCut,
        Fault::PowerCutMidWrite,
        Fault::Blackout,
        Fault::FailedSync,
        Fault::StalledFilesThenPowerCut,
        Fault::ElectionDuringStall,
    ];
    /// These faults destroy synced data, so they affect only one node in a run.
    pub const DESTROYS: [Fault; 5] =
        [Fault::LostDisk, Fault::FlippedBit, Fault::BadSector, Fault::CutFile, Fault::LostFile];
    /// These change which nodes hold a partition.
    pub const MOVES_REPLICAS: [Fault; 3] = [Fault::Join, Fault::Drain, Fault::Reassign];

    /// Whether the fault can be injected while the cluster is still forming.
    pub fn can_inject_early(self) -> bool {
        (self as u8) < Fault::LostDisk as u8
            || matches!(self, Fault::StoreErrors | Fault::StoreOutage)
    }
}
