//! DescribeAcls, CreateAcls and DeleteAcls. A host may also be a range, such as `10.0.0.0/8`.

use std::collections::{BTreeMap, BTreeSet};

use esker_access::{
    Binding, Change, Entry, Filter, Operation, Pattern, PatternType, Permission, ResourceType,
    Search,
};
use esker_cluster::ApiError;
use esker_types::NodeOption::Sasl;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_request::DeleteAclsFilter;
use kafka_protocol::messages::delete_acls_response::{
    DeleteAclsFilterResult, DeleteAclsMatchingAcl,
};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse,
    DescribeAclsRequest, DescribeAclsResponse,
};

use crate::broker::Broker;
use crate::requests::check_size;
use crate::responses::{error_fields, text};
use crate::session::Caller;

const ANY: i8 = 1;
const MATCH: i8 = 2;

fn check_enabled(broker: &Broker) -> Result<(), ApiError> {
    if broker.security.controls_access {
        return Ok(());
    }
    let message = format!(
        "No listener of this node authenticates, so ACLs would have no effect: add {Sasl}."
    );
    Err(ApiError::new(ResponseError::SecurityDisabled, message))
}

fn known<T>(value: Option<T>, what: &str) -> Result<T, ApiError> {
    value.ok_or_else(|| ApiError::new(ResponseError::InvalidRequest, format!("Unknown {what}.")))
}

fn binding(asked: &AclCreation) -> Result<Binding, ApiError> {
    let binding = Binding {
        principal: asked.principal.to_string(),
        pattern: Pattern {
            resource_type: known(ResourceType::from_repr(asked.resource_type), "resource type")?,
            pattern_type: known(
                PatternType::from_repr(asked.resource_pattern_type),
                "pattern type",
            )?,
            name: asked.resource_name.to_string(),
        },
        entry: Entry {
            host: asked.host.to_string(),
            operation: known(Operation::from_repr(asked.operation), "operation")?,
            permission: known(Permission::from_repr(asked.permission_type), "permission type")?,
        },
    };
    binding.check().map_err(|rule| ApiError::new(ResponseError::InvalidRequest, rule))?;
    Ok(binding)
}

fn filter(asked: &DeleteAclsFilter) -> Result<Filter, ApiError> {
    fn wanted<T>(code: i8, read: fn(i8) -> Option<T>, what: &str) -> Result<Option<T>, ApiError> {
        (code != ANY).then(|| known(read(code), what)).transpose()
    }
    Ok(Filter {
        resource_type: wanted(
            asked.resource_type_filter,
            ResourceType::from_repr,
            "resource type",
        )?,
        name: asked.resource_name_filter.as_deref().map(str::to_owned),
        search: match asked.pattern_type_filter {
            ANY => Search::Any,
            MATCH => Search::Match,
            code => Search::Exactly(known(PatternType::from_repr(code), "pattern type")?),
        },
        principal: asked.principal_filter.as_deref().map(str::to_owned),
        host: asked.host_filter.as_deref().map(str::to_owned),
        operation: wanted(asked.operation, Operation::from_repr, "operation")?,
        permission: wanted(asked.permission_type, Permission::from_repr, "permission type")?,
    })
}

pub async fn describe(
    broker: &Broker,
    _: &Caller,
    request: DescribeAclsRequest,
) -> DescribeAclsResponse {
    let asked = DeleteAclsFilter::default()
        .with_resource_type_filter(request.resource_type_filter)
        .with_resource_name_filter(request.resource_name_filter)
        .with_pattern_type_filter(request.pattern_type_filter)
        .with_principal_filter(request.principal_filter)
        .with_host_filter(request.host_filter)
        .with_operation(request.operation)
        .with_permission_type(request.permission_type);
    let found = check_enabled(broker)
        .and_then(|()| Ok(broker.cluster.catalog().access.acls.find(&filter(&asked)?)));
    let ((code, message), mut by_pattern) = (error_fields(&found), BTreeMap::<_, Vec<_>>::new());
    for Binding { principal, pattern, entry } in found.unwrap_or_default() {
        let described = AclDescription::default()
            .with_principal(text(&principal))
            .with_host(text(&entry.host))
            .with_operation(entry.operation as i8)
            .with_permission_type(entry.permission as i8);
        by_pattern.entry(pattern).or_default().push(described);
    }
    let resources = by_pattern.into_iter().map(|(pattern, acls)| {
        DescribeAclsResource::default()
            .with_resource_type(pattern.resource_type as i8)
            .with_resource_name(text(&pattern.name))
            .with_pattern_type(pattern.pattern_type as i8)
            .with_acls(acls)
    });
    DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_resources(resources.collect())
}

pub async fn create(
    broker: &Broker,
    caller: &Caller,
    request: CreateAclsRequest,
) -> CreateAclsResponse {
    let checked: Vec<_> = request.creations.iter().map(binding).collect();
    let added = async {
        check_enabled(broker).and(check_size(checked.len()))?;
        broker
            .security
            .change_access(
                &caller.principal,
                Change::AddAcls(checked.iter().flatten().cloned().collect()),
            )
            .await
    };
    let added = added.await;
    let results = checked.into_iter().map(|checked| {
        let (code, message) = error_fields(&checked.and(added.clone()));
        AclCreationResult::default().with_error_code(code).with_error_message(message)
    });
    CreateAclsResponse::default().with_results(results.collect())
}

pub async fn delete(
    broker: &Broker,
    caller: &Caller,
    request: DeleteAclsRequest,
) -> DeleteAclsResponse {
    let removed = remove(broker, caller, &request.filters).await;
    let removed = removed.unwrap_or_else(|problem| vec![Err(problem); request.filters.len()]);
    let results = removed.into_iter().map(|removed| {
        let (code, message) = error_fields(&removed);
        let matching =
            removed.into_iter().flatten().map(|Binding { principal, pattern, entry }| {
                DeleteAclsMatchingAcl::default()
                    .with_error_message(None)
                    .with_resource_type(pattern.resource_type as i8)
                    .with_resource_name(text(&pattern.name))
                    .with_pattern_type(pattern.pattern_type as i8)
                    .with_principal(text(&principal))
                    .with_host(text(&entry.host))
                    .with_operation(entry.operation as i8)
                    .with_permission_type(entry.permission as i8)
            });
        let result = DeleteAclsFilterResult::default().with_matching_acls(matching.collect());
        result.with_error_code(code).with_error_message(message)
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

/// Deletes the matching ACLs, and returns the matches of each filter.
async fn remove(
    broker: &Broker,
    caller: &Caller,
    filters: &[DeleteAclsFilter],
) -> Result<Vec<Result<Vec<Binding>, ApiError>>, ApiError> {
    check_enabled(broker).and(check_size(filters.len()))?;
    let (acls, mut count) = (broker.security.latest_access().await?.acls, 0);
    let mut results = Vec::new();
    for asked in filters {
        let found = filter(asked).map(|filter| acls.find(&filter));
        count += found.as_ref().map_or(0, Vec::len);
        check_size(count)?;
        results.push(found);
        tokio::task::yield_now().await;
    }
    let all: BTreeSet<_> = results.iter().flatten().flatten().cloned().collect();
    broker
        .security
        .change_access(&caller.principal, Change::RemoveAcls(all.into_iter().collect()))
        .await?;
    Ok(results)
}
