//! What the members of a consumer group tell each other, and how its leader shares out partitions.
//!
//! Only version 0 is written or read: later versions add fields at the end. It is read here, and
//! not by `kafka-protocol`, because other members wrote it, and that crate trusts array lengths.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::{Error, Result};

pub(crate) const PROTOCOL_TYPE: &str = "consumer";
pub(crate) const PROTOCOL_NAME: &str = "range";

/// Partitions by topic.
pub type Assignment = BTreeMap<String, Vec<i32>>;

/// Gives each topic's subscribers a run of its partitions each, the longer runs first.
pub(crate) fn assign_ranges(
    subscriptions: &BTreeMap<String, Vec<String>>,
    partitions: &Assignment,
) -> BTreeMap<String, Assignment> {
    let mut assignments: BTreeMap<_, _> =
        subscriptions.keys().map(|member| (member.clone(), Assignment::new())).collect();
    for (topic, partitions) in partitions {
        let subscribers: Vec<_> = (assignments.iter_mut())
            .filter(|(member, _)| subscriptions[*member].contains(topic))
            .collect();
        let mut rest = &partitions[..];
        for (remaining, (_, assignment)) in (1..=subscribers.len()).rev().zip(subscribers) {
            let run;
            (run, rest) = rest.split_at(rest.len().div_ceil(remaining));
            assignment.insert(topic.clone(), run.to_vec());
        }
    }
    assignments
}

pub(crate) fn encode_subscription(topic: &str) -> Bytes {
    encode(1, |bytes| put_string(bytes, topic))
}

pub(crate) fn encode_assignment(assignment: &Assignment) -> Bytes {
    encode(assignment.len(), |bytes| {
        for (topic, partitions) in assignment {
            put_string(bytes, topic);
            bytes.put_u32(partitions.len() as u32);
            partitions.iter().for_each(|&partition| bytes.put_i32(partition));
        }
    })
}

pub(crate) fn decode_subscription(bytes: Bytes) -> Result<Vec<String>> {
    decode(bytes, get_string)
}

pub(crate) fn decode_assignment(bytes: Bytes) -> Result<Assignment> {
    let topic = |bytes: &mut Bytes| {
        Some((get_string(bytes)?, get_array(bytes, |bytes| bytes.try_get_i32().ok())?))
    };
    Ok(decode(bytes, topic)?.into_iter().collect())
}

/// Both messages are a version, an array of topics, and user data, which is null here.
fn encode(topics: usize, put_topics: impl FnOnce(&mut BytesMut)) -> Bytes {
    let mut bytes = BytesMut::new();
    bytes.put_i16(0);
    bytes.put_u32(topics as u32);
    put_topics(&mut bytes);
    bytes.put_i32(-1);
    bytes.freeze()
}

fn decode<T>(mut bytes: Bytes, topic: impl Fn(&mut Bytes) -> Option<T>) -> Result<Vec<T>> {
    // A member that has been given nothing may have no bytes at all.
    if bytes.try_get_i16().is_err() {
        return Ok(Vec::new());
    }
    get_array(&mut bytes, topic).ok_or_else(|| {
        Error::malformed("a member of the group does not speak the consumer protocol")
    })
}

fn put_string(bytes: &mut BytesMut, text: &str) {
    bytes.put_u16(text.len() as u16);
    bytes.put_slice(text.as_bytes());
}

fn get_string(bytes: &mut Bytes) -> Option<String> {
    let length = usize::from(bytes.try_get_u16().ok()?);
    String::from_utf8((length <= bytes.len()).then(|| bytes.split_to(length))?.into()).ok()
}

fn get_array<T>(bytes: &mut Bytes, item: impl Fn(&mut Bytes) -> Option<T>) -> Option<Vec<T>> {
    (0..bytes.try_get_i32().ok()?).map(|_| item(bytes)).collect()
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription};
    use kafka_protocol::protocol::{Decodable, Encodable};

    use super::*;
    use crate::text;

    #[test]
    fn ranges_go_only_to_subscribers() {
        let subscriptions = [("a", vec!["x", "y"]), ("b", vec!["x"]), ("c", vec!["x"])]
            .map(|(member, topics)| (member.into(), topics.into_iter().map(Into::into).collect()));
        let partitions = [("x".into(), (0..7).collect()), ("y".into(), vec![0, 1])];
        let assigned = assign_ranges(&subscriptions.into(), &partitions.into());
        assert_eq!(assigned["a"], [("x".into(), vec![0, 1, 2]), ("y".into(), vec![0, 1])].into());
        assert_eq!(assigned["b"], [("x".into(), vec![3, 4])].into());
        assert_eq!(assigned["c"], [("x".into(), vec![5, 6])].into());
    }

    #[test]
    fn agrees_with_kafkas_schemas() {
        let assignment = Assignment::from([("x".into(), vec![1, 2])]);
        let bytes = encode_assignment(&assignment);
        let theirs = ConsumerProtocolAssignment::decode(&mut bytes.slice(2..), 0).unwrap();
        assert_eq!(theirs.assigned_partitions[0].partitions, [1, 2]);
        assert_eq!(decode_assignment(bytes), Ok(assignment));

        let mut newer = BytesMut::from(&[0, 3][..]);
        let theirs =
            ConsumerProtocolSubscription::default().with_topics(vec![text("x"), text("y")]);
        theirs.encode(&mut newer, 3).unwrap();
        assert_eq!(decode_subscription(newer.freeze()).unwrap(), ["x", "y"]);
    }

    #[test]
    fn a_false_length_is_an_error() {
        assert!(decode_assignment(Bytes::from_static(b"\0\0\x7f\xff\xff\xff\0")).is_err());
    }
}
