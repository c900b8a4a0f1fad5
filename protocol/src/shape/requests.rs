//! The fields of each served request, in the order of Kafka's message definitions.

use kafka_protocol::messages::ApiKey;

use super::grammar::Shape::{
    self, Array, Fixed, Optional, Prefixed, Rows, Since, Struct, Tagged, Until,
};

const BOOL: Shape = Fixed(1);
const I8: Shape = Fixed(1);
const I16: Shape = Fixed(2);
const I32: Shape = Fixed(4);
const I64: Shape = Fixed(8);
const F64: Shape = Fixed(8);
const UUID: Shape = Fixed(16);
const TEXT: Shape = Prefixed(2);
const BYTES: Shape = Prefixed(4);
const I32S: Shape = Array(&I32);
const TEXTS: Shape = Array(&TEXT);
/// Topic names, each with its partitions' indexes.
const PARTITIONS: Shape = Rows(&[TEXT, I32S]);
/// Topic ids, each with its partitions and their acknowledgements.
const SHARES: Shape = Rows(&[UUID, Rows(&[I32, Rows(&[I64, I64, Array(&I8)])])]);
/// An ACL, or a filter for them.
const ACL: &[Shape] = &[I8, TEXT, I8, TEXT, TEXT, I8, I8];

#[rustfmt::skip]
pub fn fields(key: ApiKey) -> Option<&'static [Shape]> {
    Some(match key {
        ApiKey::Produce => &[
            TEXT, I16, I32, Rows(&[Until(12, &TEXT), Since(13, &UUID), Rows(&[I32, BYTES])]),
        ],
        ApiKey::Fetch => &[
            Until(14, &I32), I32, I32, I32, I8, Since(7, &I32), Since(7, &I32),
            Rows(&[Until(12, &TEXT), Since(13, &UUID), Rows(&[
                I32, Since(9, &I32), I64, Since(12, &I32), Since(5, &I64), I32,
                Tagged(0, &Since(17, &UUID)), Tagged(1, &Since(18, &I64)),
            ])]),
            Since(7, &Rows(&[Until(12, &TEXT), Since(13, &UUID), I32S])),
            Since(11, &TEXT),
            Tagged(0, &TEXT), Tagged(1, &Since(15, &Struct(&[I32, I64]))),
        ],
        ApiKey::ListOffsets => &[
            I32, Since(2, &I8), Rows(&[TEXT, Rows(&[I32, Since(4, &I32), I64])]), Since(10, &I32),
        ],
        ApiKey::Metadata => &[
            Rows(&[Since(10, &UUID), TEXT]),
            Since(4, &BOOL), Since(8, &Until(10, &BOOL)), Since(8, &BOOL),
        ],
        ApiKey::OffsetCommit => &[
            TEXT, I32, TEXT, Since(7, &TEXT), Until(4, &I64),
            Rows(&[TEXT, Rows(&[I32, I64, Since(6, &I32), TEXT])]),
        ],
        ApiKey::OffsetFetch => &[
            Until(7, &TEXT), Until(7, &PARTITIONS),
            Since(8, &Rows(&[TEXT, Since(9, &TEXT), Since(9, &I32), PARTITIONS])),
            Since(7, &BOOL),
        ],
        ApiKey::FindCoordinator => &[Until(3, &TEXT), Since(1, &I8), Since(4, &TEXTS)],
        ApiKey::JoinGroup => &[
            TEXT, I32, Since(1, &I32), TEXT, Since(5, &TEXT), TEXT, Rows(&[TEXT, BYTES]),
            Since(8, &TEXT),
        ],
        ApiKey::Heartbeat => &[TEXT, I32, TEXT, Since(3, &TEXT)],
        ApiKey::LeaveGroup => &[
            TEXT, Until(2, &TEXT), Since(3, &Rows(&[TEXT, TEXT, Since(5, &TEXT)])),
        ],
        ApiKey::SyncGroup => &[
            TEXT, I32, TEXT, Since(3, &TEXT), Since(5, &TEXT), Since(5, &TEXT),
            Rows(&[TEXT, BYTES]),
        ],
        ApiKey::DescribeGroups => &[TEXTS, Since(3, &BOOL)],
        ApiKey::ListGroups => &[Since(4, &TEXTS), Since(5, &TEXTS)],
        ApiKey::ApiVersions => &[Since(3, &TEXT), Since(3, &TEXT)],
        ApiKey::CreateTopics => &[
            Rows(&[TEXT, I32, I16, Rows(&[I32, I32S]), Rows(&[TEXT, TEXT])]), I32, BOOL,
        ],
        ApiKey::DeleteTopics => &[Since(6, &Rows(&[TEXT, UUID])), Until(5, &TEXTS), I32],
        ApiKey::DeleteRecords => &[Rows(&[TEXT, Rows(&[I32, I64])]), I32],
        ApiKey::InitProducerId => &[TEXT, I32, Since(3, &I64), Since(3, &I16)],
        ApiKey::OffsetForLeaderEpoch => &[Since(3, &I32), Rows(&[TEXT, Rows(&[I32, I32, I32])])],
        ApiKey::AddPartitionsToTxn => &[TEXT, I64, I16, PARTITIONS],
        ApiKey::AddOffsetsToTxn => &[TEXT, I64, I16, TEXT],
        ApiKey::EndTxn => &[TEXT, I64, I16, BOOL],
        ApiKey::TxnOffsetCommit => &[
            TEXT, TEXT, I64, I16, Since(3, &I32), Since(3, &TEXT), Since(3, &TEXT),
            Rows(&[TEXT, Rows(&[I32, I64, Since(2, &I32), TEXT])]),
        ],
        ApiKey::DescribeConfigs => &[Rows(&[I8, TEXT, TEXTS]), BOOL, Since(3, &BOOL)],
        ApiKey::AlterConfigs => &[Rows(&[I8, TEXT, Rows(&[TEXT, TEXT])]), BOOL],
        ApiKey::DescribeLogDirs => &[PARTITIONS],
        ApiKey::CreatePartitions => &[Rows(&[TEXT, I32, Rows(&[I32S])]), I32, BOOL],
        ApiKey::DeleteGroups => &[TEXTS],
        ApiKey::ElectLeaders => &[Since(1, &I8), PARTITIONS, I32],
        ApiKey::IncrementalAlterConfigs => &[Rows(&[I8, TEXT, Rows(&[TEXT, I8, TEXT])]), BOOL],
        ApiKey::AlterPartitionReassignments => &[
            I32, Since(1, &BOOL), Rows(&[TEXT, Rows(&[I32, I32S])]),
        ],
        ApiKey::ListPartitionReassignments => &[I32, PARTITIONS],
        ApiKey::OffsetDelete => &[TEXT, Rows(&[TEXT, Rows(&[I32])])],
        ApiKey::DescribeCluster => &[BOOL, Since(1, &I8), Since(2, &BOOL)],
        ApiKey::DescribeProducers => &[PARTITIONS],
        ApiKey::DescribeTransactions => &[TEXTS],
        ApiKey::ListTransactions => &[TEXTS, Array(&I64), Since(1, &I64), Since(2, &TEXT)],
        ApiKey::ConsumerGroupHeartbeat => &[
            TEXT, TEXT, I32, TEXT, TEXT, I32, TEXTS, Since(1, &TEXT), TEXT, Rows(&[UUID, I32S]),
        ],
        ApiKey::ConsumerGroupDescribe => &[TEXTS, BOOL],
        ApiKey::ListConfigResources => &[Since(1, &Array(&I8))],
        ApiKey::DescribeTopicPartitions => &[Rows(&[TEXT]), I32, Optional(&Struct(&[TEXT, I32]))],
        ApiKey::SaslHandshake => &[TEXT],
        ApiKey::SaslAuthenticate => &[BYTES],
        ApiKey::DescribeAcls => ACL,
        ApiKey::CreateAcls | ApiKey::DeleteAcls => &[Rows(ACL)],
        ApiKey::DescribeClientQuotas => &[Rows(&[TEXT, I8, TEXT]), BOOL],
        ApiKey::AlterClientQuotas => &[Rows(&[Rows(&[TEXT, TEXT]), Rows(&[TEXT, F64, BOOL])]), BOOL],
        ApiKey::DescribeUserScramCredentials => &[Rows(&[TEXT])],
        ApiKey::AlterUserScramCredentials => &[
            Rows(&[TEXT, I8]), Rows(&[TEXT, I8, I32, BYTES, BYTES]),
        ],
        ApiKey::ShareGroupHeartbeat => &[TEXT, TEXT, I32, TEXT, TEXTS],
        ApiKey::ShareGroupDescribe => &[TEXTS, BOOL],
        ApiKey::ShareFetch => &[
            TEXT, TEXT, I32, I32, I32, I32, I32, I32, SHARES, Rows(&[UUID, I32S]),
        ],
        ApiKey::ShareAcknowledge => &[TEXT, TEXT, I32, SHARES],
        ApiKey::DescribeShareGroupOffsets => &[Rows(&[TEXT, PARTITIONS])],
        ApiKey::AlterShareGroupOffsets => &[TEXT, Rows(&[TEXT, Rows(&[I32, I64])])],
        ApiKey::DeleteShareGroupOffsets => &[TEXT, Rows(&[TEXT])],
        _ => return None,
    })
}
