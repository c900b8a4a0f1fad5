//! Writes metrics whose values are read at the scrape.

use std::fmt;

use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::TypedMetric;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

pub struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    pub fn one(&mut self, name: &str, help: &str, metric: &impl EncodeMetric) -> fmt::Result {
        metric.encode(self.0.encode_descriptor(name, help, None, metric.metric_type())?)
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: impl TryInto<i64>) -> fmt::Result {
        self.one(name, help, &ConstGauge::new(value.try_into().unwrap_or(i64::MAX)))
    }

    pub fn seconds(&mut self, name: &str, help: &str, ms: f64) -> fmt::Result {
        self.one(name, help, &ConstGauge::new(ms / 1000.0))
    }

    pub fn counter(&mut self, name: &str, help: &str, value: u64) -> fmt::Result {
        self.one(name, help, &ConstCounter::new(value))
    }

    /// A family is described even if it has no series, so that one scrape lists every metric.
    pub fn family<M: EncodeMetric + TypedMetric, const N: usize>(
        &mut self,
        name: &str,
        labels: [&str; N],
        help: &str,
        series: impl IntoIterator<Item = ([impl AsRef<str>; N], M)>,
    ) -> fmt::Result {
        let help = format!("{help}, by {}", labels.join(" and "));
        let mut family = self.0.encode_descriptor(name, &help, None, M::TYPE)?;
        series.into_iter().try_for_each(|(values, metric)| {
            let labels = Vec::from_iter(
                labels.into_iter().zip(values.iter().map(|it| escaped(it.as_ref()))),
            );
            metric.encode(family.encode_family(&labels)?)
        })
    }
}

/// The library does not escape a label's value.
fn escaped(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
