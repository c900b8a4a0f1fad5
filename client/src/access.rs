//! Kafka's admin calls on users, ACLs and quotas.

use std::collections::BTreeMap;

use esker_access::quota::{Entity, Flow, Scope};
use esker_access::scram::{Hash, ITERATIONS};
use esker_access::{
    Binding, Entry, Filter, Operation, Pattern, PatternType, Permission, ResourceType, Search,
    Secret, random_word,
};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterUserScramCredentialsRequest, CreateAclsRequest,
    DeleteAclsRequest, DescribeAclsRequest, DescribeClientQuotasRequest,
    DescribeUserScramCredentialsRequest,
};

use crate::error::only;
use crate::{Client, Error, Result, check, text};

const ANY: i8 = 1;
const MATCH: i8 = 2;
const USER: &str = "user";
const CLIENT_ID: &str = "client-id";

impl Client {
    /// Each user, with the hashes for which it has a credential.
    pub async fn users(&self) -> Result<BTreeMap<String, Vec<Hash>>> {
        let request = DescribeUserScramCredentialsRequest::default().with_users(None);
        self.ask_any(&request, |answer| {
            check(answer.error_code, answer.error_message.as_ref())?;
            let users = answer.results.iter().map(|user| {
                let hashes =
                    user.credential_infos.iter().filter_map(|it| Hash::from_repr(it.mechanism));
                (user.user.to_string(), hashes.collect())
            });
            Ok(users.collect())
        })
        .await
    }

    /// Makes the user if need be. The password itself is not sent.
    pub async fn set_password(&self, user: &str, password: &Secret) -> Result<()> {
        for hash in Hash::ALL {
            let (salt, iterations) = (random_word(), *ITERATIONS.start());
            let credential = ScramCredentialUpsertion::default()
                .with_name(text(user))
                .with_mechanism(hash as i8)
                .with_iterations(iterations as i32)
                .with_salted_password(hash.salt(password, salt.as_bytes(), iterations).into())
                .with_salt(salt.into());
            let request = AlterUserScramCredentialsRequest::default();
            self.alter_user(request.with_upsertions(vec![credential])).await?;
        }
        Ok(())
    }

    /// Deleting a user's last credential deletes the user.
    pub async fn delete_credential(&self, user: &str, hash: Hash) -> Result<()> {
        let deletion = ScramCredentialDeletion::default().with_name(text(user));
        let deletions = vec![deletion.with_mechanism(hash as i8)];
        self.alter_user(AlterUserScramCredentialsRequest::default().with_deletions(deletions)).await
    }

    async fn alter_user(&self, request: AlterUserScramCredentialsRequest) -> Result<()> {
        self.change(ResponseError::ResourceNotFound, || async {
            let answer = only(self.any_broker().await?.call(&request).await?.results)?;
            check(answer.error_code, answer.error_message.as_ref())
        })
        .await
    }

    pub async fn acls(&self, filter: &Filter) -> Result<Vec<Binding>> {
        let filter = wire_filter(filter);
        let request = DescribeAclsRequest::default()
            .with_resource_type_filter(filter.resource_type_filter)
            .with_resource_name_filter(filter.resource_name_filter)
            .with_pattern_type_filter(filter.pattern_type_filter)
            .with_principal_filter(filter.principal_filter)
            .with_host_filter(filter.host_filter)
            .with_operation(filter.operation)
            .with_permission_type(filter.permission_type);
        self.ask_any(&request, |answer| {
            check(answer.error_code, answer.error_message.as_ref())?;
            let all =
                answer.resources.iter().flat_map(|it| it.acls.iter().map(move |acl| (it, acl)));
            let bindings = all.map(|(resource, acl)| {
                let pattern = Pattern {
                    resource_type: ResourceType::from_repr(resource.resource_type)?,
                    pattern_type: PatternType::from_repr(resource.pattern_type)?,
                    name: resource.resource_name.to_string(),
                };
                let entry = Entry {
                    host: acl.host.to_string(),
                    operation: Operation::from_repr(acl.operation)?,
                    permission: Permission::from_repr(acl.permission_type)?,
                };
                Some(Binding { principal: acl.principal.to_string(), pattern, entry })
            });
            let bindings: Option<_> = bindings.collect();
            bindings.ok_or_else(|| Error::malformed("an ACL has an unknown type or operation"))
        })
        .await
    }

    pub async fn add_acls(&self, bindings: &[Binding]) -> Result<()> {
        let creations = bindings.iter().map(|Binding { principal, pattern, entry }| {
            AclCreation::default()
                .with_resource_type(pattern.resource_type as i8)
                .with_resource_name(text(&pattern.name))
                .with_resource_pattern_type(pattern.pattern_type as i8)
                .with_principal(text(principal))
                .with_host(text(&entry.host))
                .with_operation(entry.operation as i8)
                .with_permission_type(entry.permission as i8)
        });
        let request = CreateAclsRequest::default().with_creations(creations.collect());
        self.ask_any(&request, |answer| {
            answer.results.iter().try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
        })
        .await
    }

    pub async fn remove_acls(&self, bindings: &[Binding]) -> Result<()> {
        let filters = bindings.iter().map(|binding| wire_filter(&binding.clone().into()));
        let request = DeleteAclsRequest::default().with_filters(filters.collect());
        self.ask_any(&request, |answer| {
            let mut results = answer.filter_results.iter();
            results.try_for_each(|it| check(it.error_code, it.error_message.as_ref()))
        })
        .await
    }

    /// Each entity's rates, by their names.
    pub async fn quotas(&self) -> Result<BTreeMap<Entity, BTreeMap<String, u64>>> {
        self.ask_any(&DescribeClientQuotasRequest::default(), |answer| {
            check(answer.error_code, answer.error_message.as_ref())?;
            let quotas = answer.entries.into_iter().flatten().map(|entry| {
                let [user, client_id] = [USER, CLIENT_ID].map(|kind| {
                    match entry.entity.iter().find(|it| it.entity_type == *kind) {
                        Some(it) => it
                            .entity_name
                            .as_ref()
                            .map_or(Scope::Default, |name| Scope::Named(name.to_string())),
                        None => Scope::Unnamed,
                    }
                });
                let rates = entry.values.iter().map(|it| (it.key.to_string(), it.value as u64));
                (Entity { user, client_id }, rates.collect())
            });
            Ok(quotas.collect())
        })
        .await
    }

    /// A rate of `None` lifts that quota.
    pub async fn set_quotas(&self, entity: &Entity, rates: &[(Flow, Option<u64>)]) -> Result<()> {
        let parts = [(USER, &entity.user), (CLIENT_ID, &entity.client_id)].map(|(kind, scope)| {
            let part = EntityData::default().with_entity_type(text(kind));
            match scope {
                Scope::Named(name) => Some(part.with_entity_name(Some(text(name)))),
                Scope::Default => Some(part.with_entity_name(None)),
                Scope::Unnamed => None,
            }
        });
        let changes = rates.iter().map(|(flow, rate)| {
            let change = OpData::default().with_key(text(&flow.to_string()));
            change.with_value(rate.unwrap_or(0) as f64).with_remove(rate.is_none())
        });
        let entry = EntryData::default().with_entity(parts.into_iter().flatten().collect());
        let entries = vec![entry.with_ops(changes.collect())];
        self.ask_any(&AlterClientQuotasRequest::default().with_entries(entries), |answer| {
            only(answer.entries).and_then(|it| check(it.error_code, it.error_message.as_ref()))
        })
        .await
    }
}

fn wire_filter(filter: &Filter) -> DeleteAclsFilter {
    DeleteAclsFilter::default()
        .with_resource_type_filter(filter.resource_type.map_or(ANY, |it| it as i8))
        .with_resource_name_filter(filter.name.as_deref().map(text))
        .with_pattern_type_filter(match filter.search {
            Search::Any => ANY,
            Search::Match => MATCH,
            Search::Exactly(it) => it as i8,
        })
        .with_principal_filter(filter.principal.as_deref().map(text))
        .with_host_filter(filter.host.as_deref().map(text))
        .with_operation(filter.operation.map_or(ANY, |it| it as i8))
        .with_permission_type(filter.permission.map_or(ANY, |it| it as i8))
}
