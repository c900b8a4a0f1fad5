//! One ACL, and the filters that find ACLs. The numbers are those of Kafka's protocol.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, FromRepr, VariantNames};

use crate::NAME_BYTES_MAX;

/// As a literal name or a host, it matches all.
pub const WILDCARD: &str = "*";
/// The one resource of the type `Cluster`.
pub const CLUSTER: &str = "kafka-cluster";

pub fn principal_of(user: &str) -> String {
    format!("User:{user}")
}

macro_rules! coded {
    ($($name:ident { $($variant:ident = $code:literal),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[derive(Display, EnumString, FromRepr, VariantNames)]
        #[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
        #[repr(i8)]
        pub enum $name {
            $($variant = $code),*
        }
    )*};
}

coded! {
    ResourceType {
        Topic = 2, Group = 3, Cluster = 4, TransactionalId = 5, DelegationToken = 6, User = 7,
    }
    PatternType { Literal = 3, Prefixed = 4 }
    Permission { Deny = 2, Allow = 3 }
    Operation {
        All = 2, Read = 3, Write = 4, Create = 5, Delete = 6, Alter = 7, Describe = 8,
        ClusterAction = 9, DescribeConfigs = 10, AlterConfigs = 11, IdempotentWrite = 12,
        CreateTokens = 13, DescribeTokens = 14, TwoPhaseCommit = 15,
    }
}

impl Operation {
    /// Whether permission for this operation implies permission for `other`. A denial implies
    /// nothing.
    pub(crate) fn implies(self, other: Operation) -> bool {
        use Operation::*;
        matches!((self, other), (Read | Write | Delete | Alter, Describe))
            || (self, other) == (AlterConfigs, DescribeConfigs)
    }
}

impl ResourceType {
    /// The operations that are reported when a client asks for its authorized operations.
    pub fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Topic => {
                &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs]
            }
            Self::Group => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::Cluster => &[
                Create,
                Alter,
                Describe,
                ClusterAction,
                DescribeConfigs,
                AlterConfigs,
                IdempotentWrite,
            ],
            Self::TransactionalId => &[Write, Describe],
            Self::DelegationToken | Self::User => &[],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pattern {
    pub resource_type: ResourceType,
    pub pattern_type: PatternType,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Entry {
    /// An address, a range such as `10.0.0.0/8`, or the wildcard.
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Binding {
    /// Such as `User:alice`. `User:*` is everybody.
    pub principal: String,
    pub pattern: Pattern,
    pub entry: Entry,
}

impl Binding {
    pub fn check(&self) -> Result<(), String> {
        let Pattern { resource_type, name, .. } = &self.pattern;
        let texts = [name, &self.principal, &self.entry.host];
        if name.is_empty() {
            Err("The resource's name is empty.".into())
        } else if *resource_type == ResourceType::Cluster && name != CLUSTER {
            Err(format!("The only name of the cluster resource is {CLUSTER}."))
        } else if !self.principal.contains(':') {
            Err("A principal has a type and a name, as in User:alice.".into())
        } else if texts.iter().any(|text| text.len() > NAME_BYTES_MAX) {
            Err(format!("A name, a principal or a host has at most {NAME_BYTES_MAX} bytes."))
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Binding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Entry { host, operation, permission } = &self.entry;
        let Pattern { resource_type, pattern_type, name } = &self.pattern;
        let principal = &self.principal;
        write!(formatter, "{permission} {principal} from {host} to {operation} ")?;
        write!(formatter, "{pattern_type} {resource_type} {name}")
    }
}

/// How a filter's name is compared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Search {
    /// Patterns of either type that have this name.
    #[default]
    Any,
    /// All patterns that apply to the resource of this name.
    Match,
    Exactly(PatternType),
}

/// `None` matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    pub resource_type: Option<ResourceType>,
    pub name: Option<String>,
    pub search: Search,
    pub principal: Option<String>,
    pub host: Option<String>,
    pub operation: Option<Operation>,
    pub permission: Option<Permission>,
}

impl Filter {
    pub(crate) fn matches_pattern(
        &self,
        kind: ResourceType,
        pattern_type: PatternType,
        name: &str,
    ) -> bool {
        let has_name =
            self.name.as_deref().is_none_or(|wanted| match (self.search, pattern_type) {
                (Search::Match, PatternType::Literal) => name == wanted || name == WILDCARD,
                (Search::Match, PatternType::Prefixed) => wanted.starts_with(name),
                _ => name == wanted,
            });
        has_name
            && self.resource_type.is_none_or(|wanted| wanted == kind)
            && !matches!(self.search, Search::Exactly(wanted) if wanted != pattern_type)
    }

    pub(crate) fn matches_entry(&self, entry: &Entry) -> bool {
        self.host.as_ref().is_none_or(|wanted| *wanted == entry.host)
            && self.operation.is_none_or(|wanted| wanted == entry.operation)
            && self.permission.is_none_or(|wanted| wanted == entry.permission)
    }
}

/// The filter that finds this binding and no other.
impl From<Binding> for Filter {
    fn from(Binding { principal, pattern, entry }: Binding) -> Filter {
        Filter {
            resource_type: Some(pattern.resource_type),
            name: Some(pattern.name),
            search: Search::Exactly(pattern.pattern_type),
            principal: Some(principal),
            host: Some(entry.host),
            operation: Some(entry.operation),
            permission: Some(entry.permission),
        }
    }
}
