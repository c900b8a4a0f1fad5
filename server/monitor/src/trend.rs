//! Forecasts from a reader's recent history when it will have caught up.

use std::collections::VecDeque;

use esker_api_types::health::{Lag, Outlook};

const POINTS_MAX: usize = 120;
const RATE_WINDOW_MS: i64 = 60_000;
/// Consumers commit every five seconds. So a consumer that keeps up can appear this far behind, and
/// a shorter observation may see no commit.
const SLACK_MS: i64 = 10_000;

#[derive(Clone, Copy, Default)]
struct Point {
    at_ms: i64,
    records: i64,
    /// These two are sums since the watch began.
    arrived: i64,
    done: i64,
}

#[derive(Clone, Default)]
pub struct Trend(VecDeque<Point>);

impl Trend {
    /// `arrived` and `done` are since the last point.
    pub fn add(&mut self, at_ms: i64, records: i64, arrived: i64, done: i64) {
        let last = self.0.back().copied().unwrap_or_default();
        // The clock may have been set back.
        self.0.retain(|point| point.at_ms < at_ms);
        self.0.drain(..self.0.len().saturating_sub(POINTS_MAX - 1));
        let (arrived, done) =
            (last.arrived.saturating_add(arrived), last.done.saturating_add(done));
        self.0.push_back(Point { at_ms, records, arrived, done });
    }

    pub fn history(&self) -> Vec<(i64, i64)> {
        self.0.iter().map(|point| (point.at_ms, point.records)).collect()
    }

    /// Returns the records that arrive and the records that are finished, per second.
    fn rates(&self) -> Option<(f64, f64)> {
        let last = self.0.back()?;
        let first =
            self.0.iter().rfind(|it| last.at_ms - it.at_ms >= RATE_WINDOW_MS).or(self.0.front())?;
        let rate = |count: i64| count as f64 * 1000.0 / (last.at_ms - first.at_ms) as f64;
        (last.at_ms - first.at_ms >= SLACK_MS)
            .then(|| (rate(last.arrived - first.arrived), rate(last.done - first.done)))
    }

    pub fn forecast(&self, lag: &mut Lag) {
        (lag.in_per_second, lag.out_per_second) = self.rates().unzip();
        (lag.outlook, lag.catch_up_ms) = match self.rates() {
            _ if lag.records == 0 || lag.oldest_ms.is_some_and(|ms| ms < SLACK_MS) => {
                (Outlook::KeepingUp, Some(0))
            }
            None => (Outlook::Unknown, None),
            Some((coming, going)) if going <= coming => (Outlook::Never, None),
            Some((coming, going)) => {
                (Outlook::CatchingUp, Some((lag.records as f64 * 1000.0 / (going - coming)) as i64))
            }
        };
    }
}

#[test]
fn the_forecast_follows_the_last_minute() {
    let forecast = |steps: &[(usize, i64, i64)], oldest_ms| {
        let (mut trend, mut lag) =
            (Trend::default(), Lag { records: 600, oldest_ms: Some(oldest_ms), ..Lag::default() });
        let points = steps.iter().flat_map(|&(count, arrived, done)| vec![(arrived, done); count]);
        points
            .zip(0..)
            .for_each(|((arrived, done), step)| trend.add(step * 5000, 600, arrived, done));
        trend.forecast(&mut lag);
        assert!(trend.history().len() <= POINTS_MAX);
        (lag.outlook, lag.catch_up_ms, lag.in_per_second.zip(lag.out_per_second))
    };
    assert_eq!(forecast(&[(2, 50, 0)], 90_000), (Outlook::Unknown, None, None));
    assert_eq!(forecast(&[(3, 50, 50)], 4000), (Outlook::KeepingUp, Some(0), Some((10.0, 10.0))));
    assert_eq!(forecast(&[(3, 50, 50)], 90_000), (Outlook::Never, None, Some((10.0, 10.0))));
    assert_eq!(forecast(&[(3, 0, 0)], 90_000), (Outlook::Never, None, Some((0.0, 0.0))));
    assert_eq!(
        forecast(&[(200, 900, 0), (12, 50, 150)], 90_000),
        (Outlook::CatchingUp, Some(30_000), Some((10.0, 30.0)))
    );
}
