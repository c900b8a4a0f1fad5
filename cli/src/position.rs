//! A place in a log, as a person would name it.

use std::str::FromStr;

use anyhow::Result;
use esker_api_types::queue;
use esker_client::{Client, OffsetQuery, Offsets};
use jiff::civil::DateTime;
use jiff::{Timestamp, Zoned};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Earliest,
    Latest,
    Offset(i64),
    Time(Timestamp),
}

impl Position {
    fn parse(text: &str, now: &Zoned) -> Option<Position> {
        let text = text.trim();
        if let Ok(offset) = text.parse() {
            return (offset >= 0).then_some(Position::Offset(offset));
        }
        let time = match (text.to_lowercase().as_str(), text.strip_suffix("ago")) {
            ("earliest", _) => return Some(Position::Earliest),
            ("latest", _) => return Some(Position::Latest),
            (_, Some(span)) => {
                now.timestamp().checked_sub(humantime::parse_duration(span.trim()).ok()?).ok()
            }
            _ => text.parse().ok().or_else(|| {
                let civil = text.parse::<DateTime>().ok()?;
                Some(civil.to_zoned(now.time_zone().clone()).ok()?.timestamp())
            }),
        };
        time.map(Position::Time)
    }

    /// The offset that this means in each partition. One outside the log becomes its nearer end.
    pub async fn resolve(
        self,
        client: &Client,
        topic: &str,
        partitions: &[i32],
    ) -> Result<Offsets> {
        let list = |query| client.offsets(topic, partitions, query);
        Ok(match self {
            Position::Earliest => list(OffsetQuery::Earliest).await?,
            Position::Latest => list(OffsetQuery::Latest).await?,
            Position::Time(time) => list(OffsetQuery::Time(time.as_millisecond())).await?,
            Position::Offset(offset) => {
                let starts = list(OffsetQuery::Earliest).await?;
                let ends = list(OffsetQuery::Latest).await?.into_iter();
                ends.map(|(index, end)| (index, offset.max(starts[&index]).min(end))).collect()
            }
        })
    }
}

impl From<Position> for queue::Position {
    fn from(position: Position) -> queue::Position {
        match position {
            Position::Earliest => queue::Position::Earliest,
            Position::Latest => queue::Position::Latest,
            Position::Offset(offset) => queue::Position::Offset(offset),
            Position::Time(time) => queue::Position::Time(time.as_millisecond()),
        }
    }
}

impl FromStr for Position {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Position, Self::Err> {
        Position::parse(text, &Zoned::now()).ok_or(
            "give earliest, latest, an offset, a date (2026-03-01), a time (2026-03-01T09:30:00Z) \
             or an age (\"2h ago\")",
        )
    }
}

/// How many offsets lie between two places, over the partitions that both name.
pub fn distance(from: &Offsets, until: &Offsets) -> u64 {
    let spans = from.iter().filter_map(|(partition, from)| Some(until.get(partition)? - from));
    spans.map(|span| span.max(0) as u64).sum()
}

#[test]
fn reads_each_form() {
    let zone = jiff::tz::TimeZone::fixed(jiff::tz::offset(2));
    let now = "2026-03-10T12:00:00Z".parse::<Timestamp>().unwrap().to_zoned(zone);
    let time = |text: &str| Some(Position::Time(text.parse().unwrap()));
    for (text, expected) in [
        ("Earliest", Some(Position::Earliest)),
        ("latest", Some(Position::Latest)),
        ("20260301", Some(Position::Offset(20_260_301))),
        ("2026-03-01", time("2026-02-28T22:00:00Z")),
        ("2026-03-01 09:30", time("2026-03-01T07:30:00Z")),
        ("2026-03-01T09:30:00Z", time("2026-03-01T09:30:00Z")),
        ("2026-03-01T09:30:00.5-05:00", time("2026-03-01T14:30:00.5Z")),
        ("2h ago", time("2026-03-10T10:00:00Z")),
        ("3 days ago", time("2026-03-07T12:00:00Z")),
        ("-1", None),
        ("2h", None),
        ("01/03/2026", None),
        ("2026-02-30", None),
        ("99999999y ago", None),
    ] {
        assert_eq!(Position::parse(text, &now), expected, "{text}");
    }
}
