//! Frames on a client's connection to a whole node, so the handlers are fuzzed with the parser.

use esker_api_types::operator::{Copy, Operation};
use esker_api_types::queue::{Position, QueueCommand};
use esker_protocol::{decode_response, message};
use esker_segment::batch::Compression;
use kafka_protocol::messages::*;

use crate::encode::{create_topic, frames, produce, text};
use crate::{forge, node};

pub fn run(input: &[u8]) -> bool {
    let frames = forge::parts(input);
    node::with(async |node| node.exchange(node::KAFKA, &frames).await.len() == frames.len())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let operations = [
        Operation::TierFlush { topic: None },
        Operation::TierVerify { topic: Some("t".into()) },
        Operation::TierGc { topic: None, dry_run: true },
        Operation::ClusterStatus,
        Operation::Drain { node: 1 },
    ];
    let mut operations: Vec<_> = operations.iter().map(|it| it.encode(0)[4..].to_vec()).collect();
    let copy = Copy { topic: "t".into(), partition: 0, from: 0, until: 9, log_start: Some(1) };
    let batch = forge::batch(Compression::None, 0);
    operations.push([&Operation::Copy(copy).encode_before(0, batch.len())[4..], &batch].concat());
    [
        of_records(),
        of_groups(),
        of_transactions(),
        of_topics(),
        of_access(),
        of_queues(),
        operations,
    ]
    .concat()
}

fn of_records() -> Vec<Vec<u8>> {
    use {
        delete_records_request::*, fetch_request::*, list_offsets_request::*,
        offset_for_leader_epoch_request::*,
    };
    [
        produce(),
        frames(message!(FetchRequest {
            topics: [FetchTopic {
                topic: (text("t")),
                partitions: [FetchPartition { partition_max_bytes: 99 }]
            }]
        })),
        frames(message!(ListOffsetsRequest {
            topics: [ListOffsetsTopic { name: (text("t")), partitions: [ListOffsetsPartition {}] }]
        })),
        frames(message!(OffsetForLeaderEpochRequest {
            topics: [OffsetForLeaderTopic {
                topic: (text("t")),
                partitions: [OffsetForLeaderPartition {}]
            }]
        })),
        frames(message!(DeleteRecordsRequest {
            topics: [DeleteRecordsTopic {
                name: (text("t")),
                partitions: [DeleteRecordsPartition {}]
            }]
        })),
        frames(message!(DescribeProducersRequest {
            topics: [describe_producers_request::TopicRequest {
                name: (text("t")),
                partition_indexes: (vec![0])
            }]
        })),
        frames(message!(InitProducerIdRequest { transactional_id: (None) })),
    ]
    .concat()
}

fn of_groups() -> Vec<Vec<u8>> {
    use {
        join_group_request::*, leave_group_request::*, offset_commit_request::*,
        offset_delete_request::*, offset_fetch_request::*, sync_group_request::*,
    };
    [
        frames(message!(FindCoordinatorRequest { key: (text("g")) })),
        frames(message!(FindCoordinatorRequest { coordinator_keys: (vec![text("g")]) })),
        frames(message!(JoinGroupRequest {
            group_id: (text("j")),
            session_timeout_ms: 6000,
            rebalance_timeout_ms: 1,
            protocol_type: (text("consumer")),
            protocols: [JoinGroupRequestProtocol { name: (text("p")) }]
        })),
        frames(message!(SyncGroupRequest {
            group_id: (text("j")),
            assignments: [SyncGroupRequestAssignment {}]
        })),
        frames(message!(HeartbeatRequest { group_id: (text("j")) })),
        frames(message!(LeaveGroupRequest { group_id: (text("j")), members: [MemberIdentity {}] })),
        frames(message!(OffsetCommitRequest {
            group_id: (text("g")),
            topics: [OffsetCommitRequestTopic {
                name: (text("t")),
                partitions: [OffsetCommitRequestPartition {}]
            }]
        })),
        frames(message!(OffsetFetchRequest {
            group_id: (text("g")),
            topics: (Some(vec![message!(OffsetFetchRequestTopic {
                name: (text("t")),
                partition_indexes: (vec![0])
            })]))
        })),
        frames(message!(OffsetFetchRequest {
            groups: [OffsetFetchRequestGroup { group_id: (text("g")) }]
        })),
        frames(message!(OffsetDeleteRequest {
            group_id: (text("g")),
            topics: [OffsetDeleteRequestTopic {
                name: (text("t")),
                partitions: [OffsetDeleteRequestPartition {}]
            }]
        })),
        frames(message!(DescribeGroupsRequest { groups: (vec![text("g")]) })),
        frames(message!(ConsumerGroupHeartbeatRequest {
            group_id: (text("j")),
            member_id: (text("m")),
            rebalance_timeout_ms: 1,
            subscribed_topic_names: (Some(vec![text("t")])),
            topic_partitions: (Some(Vec::new()))
        })),
        frames(message!(ConsumerGroupHeartbeatRequest {
            group_id: (text("j")),
            member_id: (text("m")),
            member_epoch: 2,
            subscribed_topic_regex: (Some(text("[s-u]+|x"))),
            server_assignor: (Some(text("range")))
        })),
        frames(message!(ConsumerGroupDescribeRequest { group_ids: (vec![text("j")]) })),
        frames(message!(ListGroupsRequest {})),
        frames(message!(DeleteGroupsRequest { groups_names: (vec![text("g")]) })),
    ]
    .concat()
}

/// A new node gives its first producer id 0.
/// Each seed is a sequence of requests, because an acknowledgement needs an earlier lease.
fn of_queues() -> Vec<Vec<u8>> {
    use share_fetch_request::*;
    let question = frames(message!(MetadataRequest { topics: (None) })).remove(12);
    let answer = node::with(async |node| node.exchange(node::KAFKA, &[question]).await).remove(0);
    let id =
        decode_response::<MetadataRequest>(answer, 12).expect("it is sound").1.topics[0].topic_id;
    node::retire();
    let order = |order| {
        Operation::Queue { queue: "q".into(), order, idempotency_key: Some("k".into()) }.encode(0)
            [4..]
            .to_vec()
    };
    let seek = order(QueueCommand::Seek { to: Position::Offset(0), topics: vec!["t".into()] });
    let fetch = |epoch, batches| {
        let topics = vec![message!(FetchTopic {
            topic_id: (id),
            partitions: [FetchPartition { acknowledgement_batches: (batches) }]
        })];
        let request = message!(ShareFetchRequest {
            group_id: (Some(text("q"))),
            member_id: (Some(text("m"))),
            max_records: 2
        });
        frames(request.with_share_session_epoch(epoch).with_topics(topics)).remove(0)
    };
    let verdicts =
        vec![message!(AcknowledgementBatch { last_offset: 1, acknowledge_types: (vec![1, 2]) })];
    let join = message!(ShareGroupHeartbeatRequest {
        group_id: (text("q")),
        member_id: (text("m")),
        subscribed_topic_names: (Some(vec![text("t")]))
    });
    let settings = [
        ("queue.topics", "t"),
        ("queue.backoff.ms", "1,2"),
        ("errors.deadletterqueue.topic.name", "d"),
    ]
    .map(|(key, value)| {
        message!(incremental_alter_configs_request::AlterableConfig {
            name: (text(key)),
            value: (Some(text(value)))
        })
    });
    let configure = frames(message!(IncrementalAlterConfigsRequest {
        resources: [incremental_alter_configs_request::AlterConfigsResource {
            resource_type: 32,
            resource_name: (text("q")),
            configs: (settings.into())
        }]
    }));
    let pull =
        order(QueueCommand::Pull { limit: Some(2), wait_ms: 0, lease_ms: Some(100), worker: None });
    let nack = QueueCommand::Nack {
        leases: vec!["t:0:0:1".into()],
        error: None,
        delay_ms: Some(1),
        reject: false,
    };
    let lag = Operation::Lag { name: "q".into() }.encode(0)[4..].to_vec();
    let stories = [
        vec![fetch(0, Vec::new()), fetch(1, verdicts)],
        frames(join),
        vec![
            configure[0].clone(),
            pull,
            order(nack),
            order(QueueCommand::Peek { limit: None, dead: false }),
        ],
        vec![
            order(QueueCommand::Drop { topic: "t".into(), partition: 0, offset: 1 }),
            order(QueueCommand::Describe {}),
            lag,
        ],
    ];
    stories.map(|story| forge::join([seek.clone()].into_iter().chain(story))).into()
}

fn of_transactions() -> Vec<Vec<u8>> {
    use {add_partitions_to_txn_request::*, txn_offset_commit_request::*};
    [
        frames(message!(InitProducerIdRequest {
            transactional_id: (Some(text("x"))),
            transaction_timeout_ms: 9
        })),
        frames(message!(AddPartitionsToTxnRequest {
            v3_and_below_transactional_id: (text("x")),
            v3_and_below_topics: [AddPartitionsToTxnTopic {
                name: (text("t")),
                partitions: (vec![0])
            }]
        })),
        frames(message!(AddOffsetsToTxnRequest {
            transactional_id: (text("x")),
            group_id: (text("g"))
        })),
        frames(message!(TxnOffsetCommitRequest {
            transactional_id: (text("x")),
            group_id: (text("g")),
            topics: [TxnOffsetCommitRequestTopic {
                name: (text("t")),
                partitions: [TxnOffsetCommitRequestPartition {}]
            }]
        })),
        frames(message!(EndTxnRequest { transactional_id: (text("x")) })),
        frames(message!(DescribeTransactionsRequest { transactional_ids: (vec![text("x")]) })),
        frames(message!(ListTransactionsRequest { transactional_id_pattern: (Some(text("x*"))) })),
    ]
    .concat()
}

fn of_topics() -> Vec<Vec<u8>> {
    use {
        alter_partition_reassignments_request::*, create_partitions_request::*,
        describe_configs_request::*, incremental_alter_configs_request::*,
    };
    [
        create_topic(),
        frames(message!(ApiVersionsRequest {})),
        frames(message!(MetadataRequest { topics: (None) })),
        frames(message!(DescribeClusterRequest {})),
        frames(message!(ListConfigResourcesRequest {})),
        frames(message!(DescribeTopicPartitionsRequest {})),
        frames(message!(DescribeLogDirsRequest { topics: (None) })),
        frames(message!(ElectLeadersRequest { topic_partitions: (None) })),
        frames(message!(ListPartitionReassignmentsRequest {})),
        frames(message!(AlterPartitionReassignmentsRequest {
            topics: [ReassignableTopic {
                name: (text("t")),
                partitions: [ReassignablePartition { replicas: (Some(vec![1.into()])) }]
            }]
        })),
        frames(message!(CreatePartitionsRequest {
            topics: [CreatePartitionsTopic { name: (text("t")), count: 2, assignments: (None) }]
        })),
        frames(message!(DescribeConfigsRequest {
            resources: [DescribeConfigsResource {
                resource_type: 2,
                resource_name: (text("t")),
                configuration_keys: (None)
            }]
        })),
        frames(message!(AlterConfigsRequest {
            resources: [alter_configs_request::AlterConfigsResource {
                resource_type: 2,
                resource_name: (text("t"))
            }]
        })),
        frames(message!(IncrementalAlterConfigsRequest {
            resources: [AlterConfigsResource {
                resource_type: 2,
                resource_name: (text("t")),
                configs: [AlterableConfig { name: (text("segment.ms")), value: (Some(text("1"))) }]
            }]
        })),
        frames(message!(DeleteTopicsRequest { topic_names: (vec![text("u")]) })),
    ]
    .concat()
}

fn of_access() -> Vec<Vec<u8>> {
    use {alter_client_quotas_request::*, alter_user_scram_credentials_request::*};
    [
        frames(message!(CreateAclsRequest {
            creations: [create_acls_request::AclCreation {
                resource_type: 2,
                resource_name: (text("t")),
                resource_pattern_type: 4,
                principal: (text("User:*")),
                host: (text("10.0.0.0/8")),
                operation: 3,
                permission_type: 3
            }]
        })),
        frames(message!(DescribeAclsRequest { resource_type_filter: 1 })),
        frames(message!(DeleteAclsRequest { filters: [delete_acls_request::DeleteAclsFilter {}] })),
        frames(message!(DescribeUserScramCredentialsRequest {})),
        frames(message!(AlterUserScramCredentialsRequest {
            deletions: [ScramCredentialDeletion { name: (text("v")), mechanism: 1 }],
            upsertions: [ScramCredentialUpsertion {
                name: (text("w")),
                mechanism: 1,
                iterations: 4096,
                salted_password: (vec![0; 32].into())
            }]
        })),
        frames(message!(DescribeClientQuotasRequest {})),
        frames(message!(AlterClientQuotasRequest {
            entries: [EntryData {
                entity: [EntityData { entity_type: (text("client-id")), entity_name: (None) }],
                ops: [OpData { key: (text("producer_byte_rate")), value: 1e6 }]
            }]
        })),
    ]
    .concat()
}
