//! DeleteTopics. The topic's objects leave the bucket once its undo period has ended.

use std::collections::BTreeSet;

use esker_cluster::{ApiError, TopicRef};
use esker_metadata::catalog::Command;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse};
use uuid::Uuid;

use crate::broker::Broker;
use crate::requests::repeated;
use crate::responses::{error_fields, text};
use crate::session::Caller;

/// The first version whose clients know the error TOPIC_DELETION_DISABLED.
const DELETION_DISABLED_VERSION: i16 = 3;

pub async fn handle(
    broker: &Broker,
    caller: &Caller,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    let by_name = request.topic_names.iter().map(|name| (Some(name), Uuid::nil()));
    let asked =
        by_name.chain(request.topics.iter().map(|topic| (topic.name.as_ref(), topic.topic_id)));
    let (repeated, mut seen) = (repeated(asked.clone()), BTreeSet::new());
    let mut response = DeleteTopicsResponse::default();
    for (name, id) in asked.filter(|key| seen.insert(*key)).collect::<Vec<_>>() {
        let mut answer = DeletableTopicResult::default().with_name(name.cloned()).with_topic_id(id);
        let invalid = |message| Err(ApiError::new(ResponseError::InvalidRequest, message));
        let deleted = match (name, id.is_nil()) {
            _ if repeated.contains(&(name, id)) => invalid("The topic is named more than once."),
            (Some(name), true) => delete(broker, caller, TopicRef::Name(name), &mut answer).await,
            (None, false) => delete(broker, caller, TopicRef::Id(id), &mut answer).await,
            _ => invalid("Give a topic's name or its id."),
        };
        (answer.error_code, answer.error_message) = error_fields(&deleted);
        response.responses.push(answer);
    }
    response
}

async fn delete(
    broker: &Broker,
    caller: &Caller,
    named: TopicRef<'_>,
    answer: &mut DeletableTopicResult,
) -> Result<(), ApiError> {
    let topic = broker.cluster.topic(&broker.cluster.catalog(), named)?.clone();
    (answer.name, answer.topic_id) = (Some(text(&topic.name)), topic.id.0);
    let command = Command::DeleteTopic(topic.id);
    match broker.security.change_catalog(&caller.principal, command, false).await {
        Err(refused)
            if refused.error == ResponseError::TopicDeletionDisabled
                && caller.version < DELETION_DISABLED_VERSION =>
        {
            Err(ResponseError::InvalidRequest.into())
        }
        deleted => deleted.map(drop),
    }
}
