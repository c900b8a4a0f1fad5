//! AlterConfigs and IncrementalAlterConfigs.

use std::sync::Arc;

use esker_access::Operation::{Alter, AlterConfigs, Read, Write};
use esker_cluster::{ApiError, TopicRef};
use esker_metadata::catalog::Command;
use esker_metadata::settings::{
    Alteration, GroupOverrides, Operation, PRINCIPAL_MAPPING, PUSH_OWNER, PUSH_URL, QUEUE_SETTINGS,
    QueueSettings,
};
use esker_security::{Authorizer, Subject};
use esker_types::NodeId;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};

use crate::api::describe_configs::{BROKER, GROUP, TOPIC, unknown_kind};
use crate::broker::Broker;
use crate::requests::repeated;
use crate::responses::error_fields;
use crate::session::Caller;

/// The two APIs differ only in their types, and in how they list changes.
macro_rules! altering {
    ($name:ident($request:ty) -> $response:ty, $module:ident, replace: $replace:expr, $alteration:expr) => {
        pub async fn $name(broker: &Arc<Broker>, caller: &Caller, request: $request) -> $response {
            let repeated =
                repeated(request.resources.iter().map(|it| (it.resource_type, &it.resource_name)));
            let mut response = <$response>::default();
            for resource in &request.resources {
                let key = (resource.resource_type, &resource.resource_name);
                let alterations: Result<_, ApiError> = match repeated.contains(&key) {
                    true => Err(ApiError::new(
                        ResponseError::InvalidRequest,
                        "The resource is named twice.",
                    )),
                    false => resource.configs.iter().map($alteration).collect(),
                };
                let dry_run = request.validate_only;
                let changed =
                    change(broker, caller, (key.0, key.1), $replace, alterations, dry_run).await;
                let (code, message) = error_fields(&changed);
                let answer =
                    $module::AlterConfigsResourceResponse::default().with_resource_type(key.0);
                let answer = answer.with_resource_name(key.1.clone()).with_error_code(code);
                response.responses.push(answer.with_error_message(message));
            }
            response
        }
    };
}

altering! {
    replace(AlterConfigsRequest) -> AlterConfigsResponse, alter_configs_response, replace: true,
    |it| Ok(Alteration::set(&it.name, it.value.as_deref()))
}

altering! {
    alter(IncrementalAlterConfigsRequest) -> IncrementalAlterConfigsResponse,
    incremental_alter_configs_response, replace: false,
    |it| {
        let operation = Operation::try_from(it.config_operation)?;
        Ok(Alteration { operation, ..Alteration::set(&it.name, it.value.as_deref()) })
    }
}

fn is_group_setting(name: &str) -> bool {
    QUEUE_SETTINGS.iter().any(|setting| setting.name == name)
        || GroupOverrides::default().describe().iter().any(|(setting, _)| setting.name == name)
}

async fn change(
    broker: &Arc<Broker>,
    caller: &Caller,
    (kind, name): (i8, &str),
    replace: bool,
    alterations: Result<Vec<Alteration>, ApiError>,
    dry_run: bool,
) -> Result<(), ApiError> {
    let mut alterations = alterations?;
    if let Some(null) =
        alterations.iter().find(|it| it.value.is_none() && it.operation != Operation::Delete)
    {
        return Err(ApiError::new(
            ResponseError::InvalidRequest,
            format!("{} needs a value, not null.", null.name),
        ));
    }
    match kind {
        TOPIC => {
            let topic = broker.cluster.topic(&broker.cluster.catalog(), TopicRef::Name(name))?.id;
            broker
                .security
                .change_catalog(
                    &caller.principal,
                    Command::AlterSettings { topic, replace, alterations },
                    dry_run,
                )
                .await
                .map(drop)
        }
        GROUP => {
            // Kafka accepts the deletion of any name.
            alterations
                .retain(|it| it.operation != Operation::Delete || is_group_setting(&it.name));
            let (replace, alterations) = match caller.principal.is_restricted {
                true => {
                    (true, authorize_group_change(broker, caller, name, replace, &alterations)?)
                }
                false => {
                    let names = |name| alterations.iter().any(|it| it.name == name);
                    // Whoever sets a webhook takes it over from its former owner.
                    if !replace && names(PUSH_URL) && !names(PUSH_OWNER) {
                        alterations.push(Alteration::delete(PUSH_OWNER));
                    }
                    (replace, alterations)
                }
            };
            let command = Command::AlterGroupSettings { group: name.into(), replace, alterations };
            broker.security.change_catalog(&caller.principal, command, dry_run).await?;
            broker.cluster.spread_catalog().await;
            Ok(())
        }
        BROKER if name.is_empty() => {
            authorize_cluster_change(broker, caller, replace, &alterations)?;
            let command = Command::AlterClusterSettings { replace, alterations };
            broker.security.change_catalog(&caller.principal, command, dry_run).await?;
            broker.cluster.spread_catalog().await;
            Ok(())
        }
        BROKER => {
            let node = name.parse().map(NodeId).map_err(|_| {
                ApiError::new(ResponseError::InvalidRequest, "A broker is named by its node id.")
            })?;
            let command = Command::AlterNodeSettings { node, replace, alterations };
            broker.security.change_catalog(&caller.principal, command, dry_run).await?;
            broker.cluster.spread_catalog().await;
            Ok(())
        }
        _ => Err(unknown_kind()),
    }
}

/// A mapping can give a certificate any user's rights, so changing it needs the same right as
/// changing the ACLs does.
fn authorize_cluster_change(
    broker: &Broker,
    caller: &Caller,
    replace: bool,
    alterations: &[Alteration],
) -> Result<(), ApiError> {
    let has_mapping = broker.cluster.catalog().cluster_overrides.get(PRINCIPAL_MAPPING).is_some();
    let changes_mapping =
        (replace && has_mapping) || alterations.iter().any(|it| it.name == PRINCIPAL_MAPPING);
    if !changes_mapping || !caller.principal.is_restricted {
        return Ok(());
    }
    let subject = Subject::Named("the mapping of certificates");
    let authorizer = Authorizer::new(broker.security.clone(), caller.principal.clone(), subject);
    authorizer.cluster(Alter).map_err(|error| {
        let rule = format!("Changing {PRINCIPAL_MAPPING} needs the right to alter the cluster.");
        ApiError::new(error, rule)
    })
}

/// Checks that the caller has the rights that the queue would need after `alterations`. Returns all
/// of the group's settings, so that what is stored is what was checked, whatever else changes
/// meanwhile.
fn authorize_group_change(
    broker: &Broker,
    caller: &Caller,
    group: &str,
    replace: bool,
    alterations: &[Alteration],
) -> Result<Vec<Alteration>, ApiError> {
    let authorizer = Authorizer::new(
        broker.security.clone(),
        caller.principal.clone(),
        Subject::Named("a queue's settings"),
    );
    let rule = "A queue needs the rights to read its topics, to write its dead letters, and for a \
                backlog limit to alter its topics' settings.";
    let old = broker.cluster.catalog().overrides_of_group(group);
    let before = old.of_queue();
    let mut new = if replace { Default::default() } else { old }.altered(alterations)?;
    let after = new.of_queue();
    check_queue(&authorizer, &after).map_err(|it| ApiError::new(it, rule))?;
    if (&after.push_url, &after.push_owner) != (&before.push_url, &before.push_owner) {
        new.queue.remove(PUSH_OWNER);
        let owner = after.push_url.map(|_| caller.principal.signature());
        new.queue.extend(owner.map(|it| (PUSH_OWNER.to_owned(), it)));
    }
    Ok(new.whole())
}

/// Whoever changes a queue needs the rights to everything that the queue reads and writes.
fn check_queue(authorizer: &Authorizer, settings: &QueueSettings) -> Result<(), ResponseError> {
    for topic in &settings.topics {
        authorizer.topic(Read, topic)?;
        settings.backlog_max.map_or(Ok(()), |_| authorizer.topic(AlterConfigs, topic))?;
    }
    settings.dead_letter_topic.iter().try_for_each(|topic| authorizer.topic(Write, topic))
}
