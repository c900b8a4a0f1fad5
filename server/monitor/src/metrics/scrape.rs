//! Collects every metric.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::registry::Registry;

use crate::metrics::node;
use crate::metrics::page::Page;
use crate::metrics::readers;
use crate::monitor::Monitor;
use crate::vitals;

/// The page at `/metrics`.
pub fn render_metrics(monitor: Arc<Monitor>) -> Result<String, fmt::Error> {
    let (mut registry, mut page) = (Registry::with_prefix("esker"), String::new());
    registry.register_collector(Box::new(Scrape(monitor)));
    prometheus_client::encoding::text::encode(&mut page, &registry).map(|()| page)
}

struct Scrape(Arc<Monitor>);

impl fmt::Debug for Scrape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (page, it, vitals) = (&mut Page(encoder), &self.0, vitals::measure(&self.0));
        readers::lags(it, page)?;
        readers::queues(it, page)?;
        node::canary(it, page)?;
        node::clients(it, page)?;
        node::health(it, &vitals, page)?;
        node::partitions(it, &vitals, page)?;
        node::store(it, page)
    }
}
