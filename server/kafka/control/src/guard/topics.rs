//! The APIs that list, make, change and delete topics. A refusal never tells whether a topic exists.

use std::cell::Cell;

use esker_access::Operation::{Alter, AlterConfigs, Create, Delete, Describe, DescribeConfigs};
use esker_access::ResourceType::{Cluster, Topic};
use esker_access::{CLUSTER, Operation};
use esker_cluster::TopicRef;
use esker_coordinator::ReadableTopics;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::describe_topic_partitions_request::TopicRequest;
use kafka_protocol::messages::describe_topic_partitions_response::DescribeTopicPartitionsResponseTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::*;

use crate::api::describe_configs::{GROUP, TOPIC};
use crate::api::metadata::may_auto_create;
use crate::guard::{Authorization, Check, CheckResult, Guarded, amend, append, cluster, withhold};
use crate::responses::text;

impl Guarded for MetadataRequest {
    fn guard(&mut self, check: &Check) -> Authorization<MetadataResponse> {
        let creates = Cell::new(false);
        let may_create = self.allow_auto_topic_creation;
        let check_name = |name: &str| {
            check.topic(Describe, name)?;
            if may_create && may_auto_create(check.cluster, name) {
                check.any_topic(Create, name)?;
                creates.set(true);
            }
            Ok(())
        };
        let mut asked = self.topics.take();
        let refused = withhold(
            asked.as_mut().unwrap_or(&mut Vec::new()),
            |it| {
                // The handler creates a topic by its name, but describes the topic that has the id.
                it.name
                    .iter()
                    .filter(|name| !name.is_empty() || it.topic_id.is_nil())
                    .try_for_each(|name| check_name(name))?;
                let by_id = || {
                    check.by_name_or_id(TopicRef::Id(it.topic_id), |it| check.topic(Describe, it))
                };
                if it.topic_id.is_nil() { Ok(()) } else { by_id() }
            },
            |it, code| {
                let name = it.name.clone().or_else(|| (check.version < 12).then(|| text("")));
                let answer = MetadataResponseTopic::default().with_topic_id(it.topic_id);
                answer.with_name(name).with_error_code(code)
            },
        );
        // In version 0, an empty list of topics asks for all topics.
        let wants_none = !refused.is_empty() && asked.as_ref().is_some_and(Vec::is_empty);
        (self.topics, self.allow_auto_topic_creation) = (asked, creates.get());
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut MetadataResponse| {
            answer.topics.retain_mut(|topic| {
                let name = topic.name.as_deref().map_or("", |name| name.as_str());
                authorizer.narrow(&mut topic.topic_authorized_operations, Topic, name);
                !wants_none && (topic.error_code != 0 || authorizer.shows(Topic, name))
            });
            answer.topics.extend(refused);
            cluster::narrow(&authorizer, &mut answer.cluster_authorized_operations);
        })
    }
}

impl Guarded for DescribeTopicPartitionsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Describe, &it.name),
            |it, code| {
                let answer = DescribeTopicPartitionsResponseTopic::default();
                answer.with_name(Some(it.name.clone())).with_error_code(code)
            },
        );
        // The visible topics are listed here, so that pages are full and a cursor reveals no hidden
        // name.
        if self.topics.is_empty() && refused.is_empty() {
            let catalog = check.cluster.catalog();
            let seen = catalog.listed_topics().filter(|topic| check.shows(Topic, &topic.name));
            self.topics =
                seen.map(|it| TopicRequest::default().with_name(text(&it.name))).collect();
        }
        if self.topics.is_empty() {
            return Err(Self::Response::default().with_topics(refused));
        }
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut Self::Response| {
            for topic in &mut answer.topics {
                let name = topic.name.as_deref().map_or("", |name| name.as_str());
                authorizer.narrow(&mut topic.topic_authorized_operations, Topic, name);
            }
            answer.topics.extend(refused);
        })
    }
}

impl Guarded for CreateTopicsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<CreateTopicsResponse> {
        let refused = withhold(
            &mut self.topics,
            |it| check.any_topic(Create, &it.name),
            |it, code| {
                CreatableTopicResult::default().with_name(it.name.clone()).with_error_code(code)
            },
        );
        let authorizer = check.authorizer.clone();
        amend(move |answer: &mut CreateTopicsResponse| {
            for topic in answer.topics.iter_mut().filter(|topic| topic.error_code == 0) {
                if !authorizer.allows(DescribeConfigs, Topic, &topic.name) {
                    topic.topic_config_error_code = ResponseError::TopicAuthorizationFailed.code();
                    (topic.num_partitions, topic.replication_factor) = (-1, -1);
                    topic.configs = Some(Vec::new());
                }
            }
            answer.topics.extend(refused);
        })
    }
}

impl Guarded for CreatePartitionsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<CreatePartitionsResponse> {
        let refused = withhold(
            &mut self.topics,
            |it| check.topic(Alter, &it.name),
            |it, code| {
                let answer = CreatePartitionsTopicResult::default().with_name(it.name.clone());
                answer.with_error_code(code)
            },
        );
        append(refused, |answer| &mut answer.results)
    }
}

impl Guarded for DeleteTopicsRequest {
    fn guard(&mut self, check: &Check) -> Authorization<DeleteTopicsResponse> {
        let may_delete = |name: &str| match check
            .cluster
            .topic(&check.cluster.catalog(), TopicRef::Name(name))
        {
            Err(unknown) if check.shows(Topic, name) || check.allows(Delete, Cluster, CLUSTER) => {
                Err(unknown)
            }
            _ => check.any_topic(Delete, name),
        };
        let row = |name: Option<&TopicName>, code| {
            DeletableTopicResult::default().with_name(name.cloned()).with_error_code(code)
        };
        let mut refused = withhold(
            &mut self.topic_names,
            |name| may_delete(name),
            |name, code| row(Some(name), code),
        );
        refused.extend(withhold(
            &mut self.topics,
            |it| match &it.name {
                Some(name) => may_delete(name),
                None if it.topic_id.is_nil() => Ok(()),
                None => check.by_name_or_id(TopicRef::Id(it.topic_id), may_delete),
            },
            |it, code| row(it.name.as_ref(), code).with_topic_id(it.topic_id),
        ));
        append(refused, |answer| &mut answer.responses)
    }
}

fn settings(check: &Check, operation: Operation, kind: i8, name: &str) -> CheckResult {
    match kind {
        TOPIC => check.topic(operation, name),
        GROUP => check.group(operation, name),
        _ => check.cluster(operation),
    }
}

macro_rules! of_settings {
    ($($request:ty: $operation:ident, $rows:ident of $row:ty;)*) => {$(
        impl Guarded for $request {
            fn guard(&mut self, check: &Check) -> Authorization<Self::Response> {
                let refused = withhold(
                    &mut self.resources,
                    |it| settings(check, $operation, it.resource_type, &it.resource_name),
                    |it, code| {
                        let answer = <$row>::default().with_resource_type(it.resource_type);
                        answer.with_resource_name(it.resource_name.clone()).with_error_code(code)
                    },
                );
                append(refused, |answer| &mut answer.$rows)
            }
        }
    )*};
}

of_settings! {
    DescribeConfigsRequest: DescribeConfigs, results of DescribeConfigsResult;
    AlterConfigsRequest: AlterConfigs,
        responses of alter_configs_response::AlterConfigsResourceResponse;
    IncrementalAlterConfigsRequest: AlterConfigs,
        responses of incremental_alter_configs_response::AlterConfigsResourceResponse;
}
