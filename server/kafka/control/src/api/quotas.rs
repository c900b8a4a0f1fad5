//! DescribeClientQuotas and AlterClientQuotas. There are byte rates for users and client ids, and
//! none of Kafka's quotas on request time, mutations or connections.

use esker_access::quota::{Entity, Flow, Scope};
use esker_access::{Change, NAME_BYTES_MAX};
use esker_cluster::ApiError;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_client_quotas_request::EntryData;
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_response as altered,
    describe_client_quotas_response as described,
};

use crate::broker::Broker;
use crate::requests::{check_size, repeated};
use crate::responses::{error_fields, text};
use crate::session::Caller;

const KINDS: [&str; 2] = ["user", "client-id"];
/// Tools ask for this kind too when they list everything.
const ADDRESS: &str = "ip";

fn invalid(message: impl ToString) -> ApiError {
    ApiError::new(ResponseError::InvalidRequest, message)
}

fn check_filter(components: &[ComponentData]) -> Result<(), ApiError> {
    if !repeated(components.iter().map(|it| &it.entity_type)).is_empty() {
        return Err(invalid("An entity type is named twice."));
    }
    components.iter().try_for_each(|it| {
        match (it.entity_type.as_str(), it.match_type, &it._match) {
            (kind, ..) if !KINDS.contains(&kind) && kind != ADDRESS => {
                Err(ApiError::new(ResponseError::UnsupportedVersion, "Unknown entity type."))
            }
            (_, 0, Some(_)) | (_, 1 | 2, None) => Ok(()),
            _ => Err(invalid("Only an exact match has a name, and it must have one.")),
        }
    })
}

fn fits(request: &DescribeClientQuotasRequest, kind: &str, scope: &Scope) -> bool {
    match (request.components.iter().find(|it| it.entity_type == *kind), scope) {
        (None, scope) => !request.strict || *scope == Scope::Unnamed,
        (Some(_), Scope::Unnamed) => false,
        (Some(it), Scope::Default) => it.match_type != 0,
        (Some(it), Scope::Named(name)) => it.match_type == 2 || it._match.as_deref() == Some(name),
    }
}

pub async fn describe(
    broker: &Broker,
    _: &Caller,
    request: DescribeClientQuotasRequest,
) -> DescribeClientQuotasResponse {
    let (checked, catalog) = (check_filter(&request.components), broker.cluster.catalog());
    let entries = catalog.access.quotas.iter().filter_map(|(user, client_id, rates)| {
        let parts = KINDS.into_iter().zip([user, client_id]);
        let mut all = parts.clone().chain([(ADDRESS, &Scope::Unnamed)]);
        all.all(|(kind, scope)| fits(&request, kind, scope)).then_some(())?;
        let entity = parts.filter(|(_, scope)| **scope != Scope::Unnamed).map(|(kind, scope)| {
            let name = if let Scope::Named(name) = scope { Some(text(name)) } else { None };
            described::EntityData::default().with_entity_type(text(kind)).with_entity_name(name)
        });
        let values = rates.iter().map(|(flow, rate)| {
            described::ValueData::default()
                .with_key(text(&flow.to_string()))
                .with_value(*rate as f64)
        });
        let entry = described::EntryData::default().with_entity(entity.collect());
        Some(entry.with_values(values.collect()))
    });
    let (code, message) = error_fields(&checked);
    DescribeClientQuotasResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_entries(checked.ok().map(|()| entries.collect()))
}

fn rates(asked: &EntryData) -> Result<Vec<(Entity, Flow, Option<u64>)>, ApiError> {
    let [user, client_id] = KINDS.map(|kind| {
        let part = asked.entity.iter().find(|it| it.entity_type == *kind);
        match part.map(|it| it.entity_name.as_deref()) {
            None => Ok(Scope::Unnamed),
            Some(None) => Ok(Scope::Default),
            Some(Some(name)) if (1..=NAME_BYTES_MAX).contains(&name.len()) => {
                Ok(Scope::Named(name.to_owned()))
            }
            Some(Some(_)) => Err(invalid(format!("A name has 1 to {NAME_BYTES_MAX} bytes."))),
        }
    });
    let entity = Entity { user: user?, client_id: client_id? };
    let named = [&entity.user, &entity.client_id].into_iter().filter(|it| **it != Scope::Unnamed);
    if asked.entity.is_empty() || named.count() != asked.entity.len() {
        return Err(invalid("A quota is for a user, a client-id, or one of each."));
    }
    if !repeated(asked.ops.iter().map(|it| &it.key)).is_empty() {
        return Err(invalid("A quota is named twice."));
    }
    let rates = asked.ops.iter().map(|it| {
        let flow = it.key.parse().map_err(|_| {
            let known = Vec::from_iter(Flow::ALL.iter().map(Flow::to_string)).join(", ");
            invalid(format!("Esker has no quota {:.100}. There are {known}.", it.key.as_str()))
        })?;
        match it.remove || (it.value >= 1.0 && it.value.fract() == 0.0) {
            true => Ok((entity.clone(), flow, (!it.remove).then_some(it.value as u64))),
            false => Err(invalid(format!("{flow} must be a whole number above 0."))),
        }
    });
    rates.collect()
}

pub async fn alter(
    broker: &Broker,
    caller: &Caller,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let checked: Vec<_> = request.entries.iter().map(rates).collect();
    let all: Vec<_> = checked.iter().flatten().flatten().cloned().collect();
    let changed = match check_size(all.len()) {
        Ok(()) if !request.validate_only => {
            broker.security.change_access(&caller.principal, Change::Quotas(all)).await
        }
        checked => checked,
    };
    let outcomes = checked.into_iter().map(|checked| checked.and(changed.clone()));
    response(&request, outcomes)
}

pub fn response(
    request: &AlterClientQuotasRequest,
    outcomes: impl Iterator<Item = Result<(), ApiError>>,
) -> AlterClientQuotasResponse {
    let entries = request.entries.iter().zip(outcomes).map(|(asked, outcome)| {
        let entity = asked.entity.iter().map(|it| {
            let part = altered::EntityData::default().with_entity_type(it.entity_type.clone());
            part.with_entity_name(it.entity_name.clone())
        });
        let (code, message) = error_fields(&outcome);
        let entry = altered::EntryData::default().with_entity(entity.collect());
        entry.with_error_code(code).with_error_message(message)
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}
