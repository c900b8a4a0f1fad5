//! Quotas in bytes per second, by user and client id. Each node enforces them on its own clients.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

/// An idle client may use this much time's worth of its rate at once.
pub const BURST: Duration = Duration::from_secs(1);
/// The longest throttle, so that one huge request does not lock a client out for days.
const THROTTLE_MAX: Duration = Duration::from_secs(600);

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantArray,
)]
pub enum Flow {
    #[strum(serialize = "producer_byte_rate")]
    Produce,
    #[strum(serialize = "consumer_byte_rate")]
    Fetch,
    #[strum(serialize = "bucket_byte_rate")]
    Bucket,
}

impl Flow {
    pub const ALL: &[Flow] = Flow::VARIANTS;
}

/// What a quota says of users, or of client ids.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scope {
    Named(String),
    /// Each user or client id that has no quota of its own, metered separately.
    Default,
    /// All users or client ids, metered together.
    Unnamed,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entity {
    pub user: Scope,
    pub client_id: Scope,
}

/// A rate, and who shares it. `None` stands for all.
#[derive(Debug, PartialEq, Eq)]
pub struct Allowance<'a> {
    pub bytes_per_second: u64,
    pub user: Option<&'a str>,
    pub client_id: Option<&'a str>,
}

pub type Rates = BTreeMap<Flow, u64>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quotas(BTreeMap<Scope, BTreeMap<Scope, Rates>>);

impl Quotas {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// By user and client id.
    pub fn iter(&self) -> impl Iterator<Item = (&Scope, &Scope, &Rates)> {
        let users = self.0.iter();
        users.flat_map(|(user, all)| all.iter().map(move |(client, rates)| (user, client, rates)))
    }

    /// The most specific quota, in Kafka's order: first by user, and then by client id.
    pub fn find<'a>(&self, flow: Flow, user: &'a str, client_id: &'a str) -> Option<Allowance<'a>> {
        let scopes = |name: &'a str| {
            let named = Scope::Named(name.to_owned());
            [(named, Some(name)), (Scope::Default, Some(name)), (Scope::Unnamed, None)].into_iter()
        };
        scopes(user).find_map(|(scope, user)| {
            let clients = self.0.get(&scope)?;
            scopes(client_id).find_map(|(scope, client_id)| {
                let bytes_per_second = *clients.get(&scope)?.get(&flow)?;
                Some(Allowance { bytes_per_second, user, client_id })
            })
        })
    }

    /// The rates that `other` lacks, or has with another value.
    pub(crate) fn missing_from(&self, other: &Quotas) -> Vec<(Entity, Flow, u64)> {
        let mut missing = Vec::new();
        for (user, client_id, rates) in self.iter() {
            let other_rates = other.0.get(user).and_then(|clients| clients.get(client_id));
            for (flow, rate) in rates {
                if other_rates.and_then(|it| it.get(flow)) != Some(rate) {
                    let entity = Entity { user: user.clone(), client_id: client_id.clone() };
                    missing.push((entity, *flow, *rate));
                }
            }
        }
        missing
    }

    pub(crate) fn set(&mut self, entity: &Entity, flow: Flow, rate: Option<u64>) {
        let clients = self.0.entry(entity.user.clone()).or_default();
        let rates = clients.entry(entity.client_id.clone()).or_default();
        match rate {
            Some(rate) => rates.insert(flow, rate),
            None => rates.remove(&flow),
        };
        if rates.is_empty() {
            clients.remove(&entity.client_id);
        }
        if clients.is_empty() {
            self.0.remove(&entity.user);
        }
    }
}

/// A rate limiter that converts bytes to time. All times are measured from one arbitrary start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Meter {
    /// The time at which all bytes charged so far will have been paid for. The client is throttled
    /// for the part that lies more than [`BURST`] ahead.
    paid_at: Duration,
    bytes_per_second: u64,
}

impl Meter {
    /// Charges `size_bytes`, and returns how long the client must wait. A change of rate resets the
    /// meter.
    pub fn charge(&mut self, now: Duration, size_bytes: usize, bytes_per_second: u64) -> Duration {
        if self.bytes_per_second != bytes_per_second {
            self.bytes_per_second = bytes_per_second;
            self.paid_at = now;
        }
        let price = Duration::from_secs_f64(size_bytes as f64 / bytes_per_second.max(1) as f64);
        self.paid_at = (self.paid_at.max(now) + price).min(now + BURST + THROTTLE_MAX);
        self.paid_at.saturating_sub(now + BURST)
    }

    /// Whether the meter is equivalent to a new meter, and so can be dropped.
    pub fn is_idle(&self, now: Duration) -> bool {
        self.paid_at <= now
    }
}
