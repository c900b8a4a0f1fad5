//! The errors that the caller can resolve with other arguments, and so may want to give advice on.

#[derive(Debug, thiserror::Error)]
pub enum Conflict {
    #[error("The target is not Esker: {address} does not serve Esker's operations")]
    NotEsker { address: String },
    #[error("both addresses lead to the same cluster")]
    SameCluster,
    #[error("it has records here, and is not a mirror")]
    NotAMirror,
    #[error("it is cut over, and the source has more since")]
    SourceHasMore,
    #[error("it has more partitions in the target than in the source")]
    MorePartitions,
    #[error("partition {partition} in Kafka has taken writes that Esker does not have")]
    OtherWrites { partition: i32 },
    /// Copying the ACLs would allow more than the source does.
    #[error("the ACLs can't be copied safely, because {0}")]
    Acls(String),
}
