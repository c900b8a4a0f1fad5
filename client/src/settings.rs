//! The settings of the cluster, of topics and of groups.

use std::collections::BTreeMap;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    DescribeConfigsRequest, IncrementalAlterConfigsRequest, ListConfigResourcesRequest,
};

use crate::error::only;
use crate::{Client, Connection, Result, check, text};

const RESOURCE_TOPIC: i8 = 2;
const RESOURCE_BROKER: i8 = 4;
const RESOURCE_GROUP: i8 = 32;
const SOURCE_TOPIC: i8 = 1;
const SOURCE_CLUSTER: i8 = 3;
const SOURCE_BUILT_IN: i8 = 5;
const SOURCE_GROUP: i8 = 8;
const OPERATION_SET: i8 = 0;
const OPERATION_DELETE: i8 = 1;

/// A value of `None` puts the setting back to its default.
type Changes = [(String, Option<String>)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    pub value: Option<String>,
    /// Set on the topic, the group or the cluster that was asked about, rather than inherited.
    pub overridden: bool,
    /// Set nowhere, not even in a broker's file.
    pub is_built_in: bool,
}

impl Client {
    pub async fn settings(&self, topic: &str) -> Result<BTreeMap<String, Setting>> {
        self.describe_settings(RESOURCE_TOPIC, topic).await
    }

    pub async fn group_settings(&self, group: &str) -> Result<BTreeMap<String, Setting>> {
        self.describe_settings(RESOURCE_GROUP, group).await
    }

    /// The groups that have settings, with or without members and offsets. `None` if the cluster
    /// can't list them, as before Kafka 4.1.
    pub async fn configured_groups(&self) -> Result<Option<Vec<String>>> {
        let request =
            ListConfigResourcesRequest::default().with_resource_types(vec![RESOURCE_GROUP]);
        self.retry(|| async {
            let broker = self.any_broker().await?;
            if !matches!(broker.version::<ListConfigResourcesRequest>(), Ok(1..)) {
                return Ok(None);
            }
            let listed = broker.call(&request).await?;
            check(listed.error_code, None)?;
            let groups = listed.config_resources.iter();
            Ok(Some(groups.map(|group| group.resource_name.to_string()).collect()))
        })
        .await
    }

    /// Every setting that one of the brokers describes.
    pub async fn cluster_settings(&self) -> Result<BTreeMap<String, Setting>> {
        self.retry(|| async {
            let brokers = self.metadata(Some(&[])).await?.brokers;
            let id = brokers.into_keys().next().ok_or(ResponseError::LeaderNotAvailable)?;
            describe(&self.broker(id).await?, RESOURCE_BROKER, &id.to_string()).await
        })
        .await
    }

    pub async fn alter_cluster_settings(&self, changes: &Changes, only_check: bool) -> Result<()> {
        self.change_settings(RESOURCE_BROKER, "", changes, only_check).await
    }

    pub async fn alter_settings(&self, topic: &str, changes: &Changes) -> Result<()> {
        self.change_settings(RESOURCE_TOPIC, topic, changes, false).await
    }

    pub async fn alter_group_settings(
        &self,
        group: &str,
        changes: &Changes,
        only_check: bool,
    ) -> Result<()> {
        self.change_settings(RESOURCE_GROUP, group, changes, only_check).await
    }

    async fn describe_settings(&self, kind: i8, name: &str) -> Result<BTreeMap<String, Setting>> {
        self.retry_on_topic(name, || async {
            describe(&self.any_broker().await?, kind, name).await
        })
        .await
    }

    async fn change_settings(
        &self,
        kind: i8,
        name: &str,
        changes: &Changes,
        only_check: bool,
    ) -> Result<()> {
        let changes = changes.iter().map(|(key, value)| {
            AlterableConfig::default()
                .with_name(text(key))
                .with_config_operation(if value.is_some() {
                    OPERATION_SET
                } else {
                    OPERATION_DELETE
                })
                .with_value(value.as_deref().map(text))
        });
        let resource = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name))
            .with_configs(changes.collect());
        let request = IncrementalAlterConfigsRequest::default()
            .with_resources(vec![resource])
            .with_validate_only(only_check);
        self.retry_on_topic(name, || async {
            let answer = only(self.any_broker().await?.call(&request).await?.responses)?;
            check(answer.error_code, answer.error_message.as_ref())
        })
        .await
    }
}

async fn describe(broker: &Connection, kind: i8, name: &str) -> Result<BTreeMap<String, Setting>> {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(text(name))
        .with_configuration_keys(None);
    let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
    let answer = only(broker.call(&request).await?.results)?;
    check(answer.error_code, answer.error_message.as_ref())?;
    let own_source = match kind {
        RESOURCE_TOPIC => SOURCE_TOPIC,
        RESOURCE_BROKER => SOURCE_CLUSTER,
        _ => SOURCE_GROUP,
    };
    let settings = answer.configs.into_iter().map(|setting| {
        let value = setting.value.map(|value| value.to_string());
        let overridden = setting.config_source == own_source;
        let is_built_in = setting.config_source == SOURCE_BUILT_IN;
        (setting.name.to_string(), Setting { value, overridden, is_built_in })
    });
    Ok(settings.collect())
}
