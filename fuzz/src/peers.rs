//! Messages from a member of the cluster to a whole node. Each part of an input is a head, and may
//! have a payload after it.

use std::collections::BTreeMap;

use bytes::Bytes;
use esker_metadata::catalog::{Catalog, Command, Layout};
use esker_replication::{Hello, ReplicaId};
use esker_segment::batch::Compression;
use esker_types::envelope::{pack, unpack};
use esker_types::{NodeId, PartitionId, RaftGroup, TopicId};
use kafka_protocol::messages::MetadataRequest;
use serde_json::{Value, json};

use crate::forge;
use crate::node::{self, Node};

const PEER: ReplicaId = ReplicaId { node: NodeId(2), incarnation: 0 };
/// Stands in a seed for a value that JSON can't hold. It packs to one byte.
const HOLE: u8 = 0x7e;
/// It packs to all eight bytes, and so is one mutation away from any number.
const FAR: u64 = 1 << 40;

pub fn run(input: &[u8]) -> bool {
    let messages = forge::parts(input);
    converse(&messages).len() == 1 + messages.len()
}

/// The answers, from the node's hello on.
fn converse(messages: &[Vec<u8>]) -> Vec<Bytes> {
    node::with(async |node| {
        let hello = message(&greeting(Hello { id: PEER, ..greet(node).await }), &[]);
        let frames = [&hello].into_iter().chain(messages).map(|it| frame(it));
        node.exchange(node::PEERS, &frames.collect::<Vec<_>>()).await
    })
}

/// It starts with the payload's length, so that the head is free to grow.
fn message(head: &[u8], payload: &[u8]) -> Vec<u8> {
    [&[payload.len() as u8], head, payload].concat()
}

fn frame(message: &[u8]) -> Vec<u8> {
    let Some((&payload_bytes, rest)) = message.split_first() else { return Vec::new() };
    let head_bytes = (rest.len() as u32).wrapping_sub(payload_bytes.into());
    [&[0; 4], &head_bytes.to_be_bytes(), rest].concat()
}

fn greeting(hello: Hello) -> Vec<u8> {
    pack(&BTreeMap::from([("Hello", hello)]))
}

/// Asks for the node's identity as an unknown peer. A node that has stopped does not answer.
async fn greet(node: &Node) -> Hello {
    let stranger = Hello {
        version: 1,
        version_min: 1,
        id: PEER,
        cluster: None,
        address: "".into(),
        counters: vec![],
        thread: 0,
    };
    let frame = frame(&message(&greeting(stranger.clone()), &[]));
    let answer = node.exchange(node::PEERS, &[frame]).await.pop();
    let hello =
        answer.and_then(|it| unpack::<BTreeMap<String, Hello>>(&it[8..]).ok()?.remove("Hello"));
    hello.unwrap_or(stranger)
}

/// Packs `value` with `filling` in the place of its first [`HOLE`].
fn fill(value: Value, filling: &[u8]) -> Vec<u8> {
    let mut bytes = pack(&value);
    if let Some(hole) = bytes.iter().position(|byte| *byte == HOLE) {
        bytes.splice(hole..=hole, filling.iter().copied());
    }
    bytes
}

pub fn seeds() -> Vec<Vec<u8>> {
    // Every node is seeded alike, and so has the same ids.
    let (me, topic) = node::with(async |node| {
        let request = MetadataRequest::default().with_topics(None);
        let request = esker_protocol::encode_request(&request, 12, 0, "").expect("it is sound");
        let answer = node.exchange(node::KAFKA, &[request[4..].to_vec()]).await.remove(0);
        let answer = esker_protocol::decode_response::<MetadataRequest>(answer, 12);
        (greet(node).await.id, TopicId(answer.expect("it is sound").1.topics[0].topic_id))
    });
    let partition = PartitionId { topic, index: 0 };
    let groups = [RaftGroup::Partition(partition), RaftGroup::Shard(0), RaftGroup::Catalog];
    let of_raft = groups.into_iter().flat_map(|group| of_raft(group, me));
    let seeds = calls(partition).into_iter().chain(of_raft).collect();
    node::retire();
    seeds
}

fn calls(partition: PartitionId) -> Vec<Vec<u8>> {
    let binary = |bytes: Vec<u8>| pack(&Bytes::from(bytes));
    let layout = Layout::Spread { partitions: 1, replication_factor: 1 };
    let commands = [
        Command::CreateTopic { id: TopicId::default(), name: "u".into(), layout, settings: vec![] },
        Command::Drain { node: NodeId(1), draining: false },
        Command::AllocateProducerIds { count: 1 },
    ];
    let named = |name: &str, body: Vec<u8>| [&[name.len() as u8], name.as_bytes(), &body].concat();
    let proposals = commands.map(|it| named("propose", binary(pack(&it))));
    let registration = json!({"incarnation": 0, "host": "h", "port": 1, "peer_address": "h:2",
        "rack": null, "draining": false});
    let calls = [
        named("describe-membership", pack(&())),
        named("catalog-version", pack(&())),
        named("is-removed", pack(&PEER)),
        named("publish-catalog", pack(&())),
        named("hand-over", pack(&["Catalog"])),
        named("read-batches", pack(&(partition, 0))),
        named("join", pack(&registration)),
    ];
    let call = |call| message(&fill(json!({"Call": HOLE}), &binary(call)), &[]);
    proposals.into_iter().chain(calls).map(call).collect()
}

fn of_raft(group: RaftGroup, me: ReplicaId) -> Vec<Vec<u8>> {
    let raft = |request: Value, payload: &[u8]| {
        message(&fill(json!({"Raft": [HOLE, me, request]}), &pack(&group)), payload)
    };
    let pre_vote =
        raft(json!({"Vote": {"vote": [4, PEER, false], "last": [4, FAR], "pre": true}}), &[]);
    let voted: Value =
        unpack(&converse(std::slice::from_ref(&pre_vote))[1][8..]).expect("it is sound");
    let (its_vote, last) = (&voted["Voted"]["vote"], &voted["Voted"]["last"]);
    let members = json!({"voters": [[me, PEER]], "learners": []});
    let (marker, batch) =
        ([&[1], &pack(&members)[..]].concat(), forge::batch(Compression::None, 0));
    let machine = if group == RaftGroup::Catalog { pack(&Catalog::default()) } else { vec![0x80] };
    let (vote, base) = (json!([5, PEER, true]), json!({"index": FAR, "term": 5, "offset": FAR}));
    let image = json!({"memberships": [[[5, FAR - 9], members]], "through": [5, FAR - 1], "machine": machine});
    let entries = json!([[5, false, marker.len()], [5, true, batch.len()]]);
    vec![
        raft(json!("Knock"), &[]),
        raft(json!("Recall"), &[]),
        raft(json!({"Copy": {"from": 0, "until": {"index": 1, "term": 1, "offset": 0}}}), &[]),
        pre_vote,
        raft(json!({"Vote": {"vote": [4, PEER, false], "last": [4, FAR], "pre": false}}), &[]),
        raft(json!({"Transfer": {"vote": its_vote, "to": PEER, "last": null}}), &[]),
        raft(
            json!({"Append": {"vote": vote, "after": last, "commit": last, "entries": entries}}),
            &[marker, batch].concat(),
        ),
        raft(json!({"Snapshot": {"vote": vote, "base": base, "image": image}}), &[]),
    ]
}
