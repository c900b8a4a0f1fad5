//! Checks that several APIs make of their requests.

use std::collections::BTreeSet;

use esker_cluster::ApiError;
use kafka_protocol::ResponseError;

/// As in Kafka.
const ITEMS_MAX: usize = 10_000;

pub fn check_size(items: usize) -> Result<(), ApiError> {
    let rule = || format!("One request changes at most {ITEMS_MAX} users, ACLs or quotas.");
    (items <= ITEMS_MAX)
        .then_some(())
        .ok_or_else(|| ApiError::new(ResponseError::PolicyViolation, rule()))
}

/// Kafka refuses what a request names more than once.
pub fn repeated<T: Ord>(keys: impl IntoIterator<Item = T> + Clone) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    let is_repeat = keys.clone().into_iter().map(|key| !seen.insert(key));
    keys.into_iter()
        .zip(is_repeat)
        .filter_map(|(key, is_repeat)| is_repeat.then_some(key))
        .collect()
}
