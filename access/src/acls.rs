//! All ACLs, indexed so that a decision reads only those that apply to it.
//!
//! An operation is allowed if some ACL allows it and none denies it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Bound::{Included, Unbounded};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::PatternType::{Literal, Prefixed};
use crate::{
    Binding, Entry, Filter, Operation, Pattern, PatternType, Permission, ResourceType, WILDCARD,
};

const EVERYBODY: &str = "User:*";

type Names = BTreeMap<String, BTreeSet<Entry>>;
type Patterns = BTreeMap<(ResourceType, PatternType), Names>;

/// A principal, and the address that it connects from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Actor {
    pub principal: String,
    pub address: IpAddr,
}

/// Stored as a list of bindings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Binding>", into = "Vec<Binding>")]
pub struct Acls {
    by_principal: BTreeMap<String, Arc<Patterns>>,
    count: usize,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn allows(
        &self,
        actor: &Actor,
        operation: Operation,
        kind: ResourceType,
        name: &str,
    ) -> bool {
        let mut is_allowed = false;
        for patterns in self.patterns_of(actor) {
            let literal = patterns.get(&(kind, Literal)).into_iter();
            let literal = literal.flat_map(|it| [it.get(name), it.get(WILDCARD)]).flatten();
            let prefixed = patterns.get(&(kind, Prefixed)).into_iter();
            let entries = literal.chain(prefixed.flat_map(|it| prefixes(it, name))).flatten();
            for entry in entries.filter(|entry| entry.is_for(actor.address)) {
                let is_named = [Operation::All, operation].contains(&entry.operation);
                match entry.permission {
                    Permission::Deny if is_named => return false,
                    Permission::Deny => {}
                    Permission::Allow => {
                        is_allowed |= is_named || entry.operation.implies(operation)
                    }
                }
            }
        }
        is_allowed
    }

    /// Whether there could be a resource of this type on which the operation is allowed.
    pub fn allows_some(&self, actor: &Actor, operation: Operation, kind: ResourceType) -> bool {
        let names = |pattern_type| {
            self.patterns_of(actor).filter_map(move |it| it.get(&(kind, pattern_type))).flatten()
        };
        let allows = |name: &str| self.allows(actor, operation, kind, name);
        // A prefix is tested with a name that only a denial of that prefix, or of a shorter prefix
        // or the wildcard, can match.
        names(Literal).any(|(name, _)| allows(name))
            || names(Prefixed).any(|(prefix, _)| allows(&format!("{prefix}\0")))
    }

    pub fn find(&self, filter: &Filter) -> Vec<Binding> {
        let principals = match filter.principal.as_deref() {
            Some(principal) => (Included(principal), Included(principal)),
            None => (Unbounded, Unbounded),
        };
        let mut found = Vec::new();
        for (principal, patterns) in self.by_principal.range::<str, _>(principals) {
            for (&(resource_type, pattern_type), names) in patterns.iter() {
                let is_match = |name| filter.matches_pattern(resource_type, pattern_type, name);
                for (name, entries) in names.iter().filter(|(name, _)| is_match(name)) {
                    let entries = entries.iter().filter(|entry| filter.matches_entry(entry));
                    found.extend(entries.map(|entry| Binding {
                        principal: principal.clone(),
                        pattern: Pattern { resource_type, pattern_type, name: name.clone() },
                        entry: entry.clone(),
                    }));
                }
            }
        }
        found
    }

    /// The bindings that `other` lacks.
    pub(crate) fn missing_from(&self, other: &Acls) -> Vec<Binding> {
        let mut missing = Vec::new();
        for (principal, patterns) in &self.by_principal {
            let other_patterns = other.by_principal.get(principal);
            if other_patterns == Some(patterns) {
                continue;
            }
            for (&(resource_type, pattern_type), names) in patterns.iter() {
                let other_names =
                    other_patterns.and_then(|it| it.get(&(resource_type, pattern_type)));
                for (name, entries) in names {
                    let known = other_names.and_then(|it| it.get(name));
                    let new = entries.iter().filter(|it| !known.is_some_and(|k| k.contains(*it)));
                    missing.extend(new.map(|entry| Binding {
                        principal: principal.clone(),
                        pattern: Pattern { resource_type, pattern_type, name: name.clone() },
                        entry: entry.clone(),
                    }));
                }
            }
        }
        missing
    }

    pub(crate) fn insert(&mut self, Binding { principal, pattern, entry }: Binding) {
        let patterns = Arc::make_mut(self.by_principal.entry(principal).or_default());
        let names = patterns.entry((pattern.resource_type, pattern.pattern_type)).or_default();
        self.count += usize::from(names.entry(pattern.name).or_default().insert(entry));
    }

    /// Removes a binding, and every level of the index that it leaves empty.
    pub(crate) fn remove(&mut self, Binding { principal, pattern, entry }: &Binding) {
        let kind = (pattern.resource_type, pattern.pattern_type);
        let Some(patterns) = self.by_principal.get_mut(principal) else { return };
        let patterns = Arc::make_mut(patterns);
        let Some(names) = patterns.get_mut(&kind) else { return };
        let Some(entries) = names.get_mut(&pattern.name) else { return };
        self.count -= usize::from(entries.remove(entry));
        if entries.is_empty() {
            names.remove(&pattern.name);
        }
        if names.is_empty() {
            patterns.remove(&kind);
        }
        if patterns.is_empty() {
            self.by_principal.remove(principal);
        }
    }

    fn patterns_of(&self, actor: &Actor) -> impl Iterator<Item = &Arc<Patterns>> {
        [&actor.principal, EVERYBODY].into_iter().filter_map(|it| self.by_principal.get(it))
    }
}

/// The entries of every key that `name` starts with. Each step goes to the nearest key at or before
/// what is left of the name, and keeps only what the two have in common.
fn prefixes<'a>(names: &'a Names, mut name: &'a str) -> impl Iterator<Item = &'a BTreeSet<Entry>> {
    std::iter::from_fn(move || {
        loop {
            let (key, entries) = names.range::<str, _>((Unbounded, Included(name))).next_back()?;
            let shared = key.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
            let is_prefix = shared == key.len();
            name = &name[..name.floor_char_boundary(shared.checked_sub(is_prefix.into())?)];
            if is_prefix {
                return Some(entries);
            }
        }
    })
}

impl Entry {
    fn is_for(&self, address: IpAddr) -> bool {
        self.host == WILDCARD
            || self.host.parse() == Ok(address)
            || self.host.parse::<IpNet>().is_ok_and(|range| range.contains(&address))
    }
}

impl From<Vec<Binding>> for Acls {
    fn from(bindings: Vec<Binding>) -> Acls {
        let mut acls = Acls::default();
        bindings.into_iter().for_each(|binding| acls.insert(binding));
        acls
    }
}

impl From<Acls> for Vec<Binding> {
    fn from(acls: Acls) -> Vec<Binding> {
        acls.find(&Filter::default())
    }
}
