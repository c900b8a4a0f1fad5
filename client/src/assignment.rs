//! What the members of a consumer group tell each other, and how its leader shares out partitions.

use std::collections::BTreeMap;

use bytes::Bytes;
use esker_protocol::consumer;

use crate::{Error, Result};

pub(crate) use consumer::{PROTOCOL_TYPE, encode_subscription};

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
            let (run, later) = rest.split_at(rest.len().div_ceil(remaining));
            rest = later;
            assignment.insert(topic.clone(), run.to_vec());
        }
    }
    assignments
}

pub(crate) fn encode_assignment(assignment: &Assignment) -> Bytes {
    let partitions = assignment.iter().map(|(topic, indexes)| (topic.as_str(), indexes.clone()));
    consumer::encode_assignment(&partitions.collect())
}

pub(crate) fn decode_subscription(bytes: Bytes) -> Result<Vec<String>> {
    let topics = consumer::topics(&mut &bytes[..]).ok_or_else(not_a_consumer)?;
    Ok(topics.into_iter().map(str::to_owned).collect())
}

pub(crate) fn decode_assignment(bytes: Bytes) -> Result<Assignment> {
    let partitions = consumer::assignment(&bytes).ok_or_else(not_a_consumer)?.partitions;
    Ok(partitions.into_iter().map(|(topic, indexes)| (topic.to_owned(), indexes)).collect())
}

fn not_a_consumer() -> Error {
    Error::malformed("a member of the group does not speak the consumer protocol")
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
