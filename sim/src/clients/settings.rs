//! Changing settings, and checking that a topic keeps those that it was made with.

use esker_client::text;
use esker_metadata::settings::Setting;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{DescribeConfigsRequest, IncrementalAlterConfigsRequest};

use super::Client;
use crate::timeline::Host;
use crate::topic::Topic;

const TOPIC: i8 = 2;
const BROKER: i8 = 4;

impl Client {
    pub(super) async fn set_defaults(&mut self, topic: &Topic) -> Option<()> {
        let settings = topic.settings().map(|(name, value)| {
            let name =
                Setting::named(name).ok().and_then(Setting::broker_name).expect("it has one");
            AlterableConfig::default().with_name(text(name)).with_value(Some(text(&value)))
        });
        self.alter(BROKER, "", settings.into()).await
    }

    pub(super) async fn set_tiering(&mut self, topic: &str, is_tiered: bool) -> Option<()> {
        let setting = ("remote.storage.enable", &*is_tiered.to_string());
        self.set(topic, setting).await
    }

    pub(super) async fn set(&mut self, topic: &str, (name, value): (&str, &str)) -> Option<()> {
        self.dial_any().await?;
        let setting =
            AlterableConfig::default().with_name(text(name)).with_value(Some(text(value)));
        self.alter(TOPIC, topic, vec![setting]).await
    }

    async fn alter(&mut self, kind: i8, name: &str, settings: Vec<AlterableConfig>) -> Option<()> {
        let resource = AlterConfigsResource::default()
            .with_resource_type(kind)
            .with_resource_name(text(name))
            .with_configs(settings);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let code = self.call(request).await?.responses[0].error_code;
        self.check("IncrementalAlterConfigs", code)
    }

    /// Checks that `host` describes the topic with the settings that it was made with.
    pub async fn audit_settings(&mut self, host: Host, topic: &Topic) -> Option<()> {
        self.dial(host).await?;
        let resource = DescribeConfigsResource::default()
            .with_resource_type(TOPIC)
            .with_resource_name(text(&topic.name))
            .with_configuration_keys(None);
        let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
        let answer = self.call(request).await?.results.remove(0);
        self.check("DescribeConfigs", answer.error_code)?;
        for (name, value) in topic.settings() {
            let described = answer.configs.iter().find(|it| it.name.as_str() == name);
            let described = described.and_then(|it| it.value.as_deref());
            assert_eq!(described, Some(&*value), "{name} of {} on node {host}", topic.name);
        }
        Some(())
    }
}
