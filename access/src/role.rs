//! Shorthands for the ACLs that one kind of user needs. Only the ACLs are stored.

use strum::{Display, EnumString, VariantNames};

use crate::Operation::{All, Alter, AlterConfigs, Create, Describe, DescribeConfigs, Read, Write};
use crate::ResourceType::{Cluster, Group, Topic, TransactionalId};
use crate::{
    Binding, CLUSTER, Entry, Operation, Pattern, PatternType, Permission, ResourceType, WILDCARD,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Role {
    Publisher,
    Subscriber,
    Viewer,
    Editor,
    Admin,
}

impl Role {
    fn operations(self, kind: ResourceType) -> &'static [Operation] {
        match (self, kind) {
            (Role::Admin, _) => &[All],
            (Role::Publisher, Topic | TransactionalId) => &[Write],
            (Role::Subscriber, Topic | Group) => &[Read],
            (Role::Viewer, Topic | Group | Cluster) => &[Describe, DescribeConfigs],
            (Role::Viewer, TransactionalId) => &[Describe],
            (Role::Editor, Topic) => &[Read, Write, Create, Alter, AlterConfigs],
            (Role::Editor, Group) => &[Read, AlterConfigs],
            (Role::Editor, TransactionalId) => &[Write],
            _ => &[],
        }
    }

    /// The ACLs that grant the role on the topics, groups and transactional ids of one name or
    /// prefix. For the wildcard, they grant it on the cluster too.
    pub fn bindings(self, principal: &str, pattern_type: PatternType, name: &str) -> Vec<Binding> {
        let is_all = (pattern_type, name) == (PatternType::Literal, WILDCARD);
        let named = [Topic, Group, TransactionalId].map(|kind| (kind, name));
        let resources = named.into_iter().chain(is_all.then_some((Cluster, CLUSTER)));
        let bindings = resources.flat_map(|(resource_type, name)| {
            self.operations(resource_type).iter().map(move |&operation| Binding {
                principal: principal.to_owned(),
                pattern: Pattern { resource_type, pattern_type, name: name.to_owned() },
                entry: Entry { host: WILDCARD.into(), operation, permission: Permission::Allow },
            })
        });
        bindings.collect()
    }
}
