//! Reads one particular copy of a partition: a node's own, or the bucket's.

use esker_client::{Connection, Error, Fetched, check};
use esker_tests::{Esker, Minio, Process};
use serde_json::Value;

use crate::checker::Record;
use crate::log::fetch_request;
use crate::wait::until;

/// One fetch from exactly this node, whether it is the leader or a follower.
pub async fn fetch(
    node: &Connection,
    topic: &str,
    partition: i32,
    from: i64,
) -> Result<Vec<(i64, esker_client::Record)>, Error> {
    let mut response =
        node.call(&fetch_request(topic, partition, from).with_max_wait_ms(200)).await?;
    check(response.error_code, None)?;
    let answer = response.responses.remove(0).partitions.remove(0);
    check(answer.error_code, None)?;
    Fetched {
        partition,
        from,
        next: from,
        bytes: answer.records.unwrap_or_default(),
        ..Fetched::default()
    }
    .records()
}

/// A node's records below `end`, once it has them.
pub async fn read_node(
    node: &Esker,
    topic: &str,
    partition: i32,
    end: i64,
) -> Vec<(i64, esker_client::Record)> {
    let (address, mut records) = (node.bootstrap(), Vec::<(i64, _)>::new());
    until(&format!("{address} serves {topic}-{partition} up to {end}"), async || {
        let connection = Connection::open(&address).await.map_err(|error| error.to_string())?;
        loop {
            let next = records.last().map_or(0, |(offset, _)| offset + 1);
            if next >= end {
                return Ok(());
            }
            match fetch(&connection, topic, partition, next).await {
                Ok(fetched) if !fetched.is_empty() => records.extend(fetched),
                outcome => return Err(format!("{outcome:?} at offset {next}")),
            }
        }
    })
    .await;
    records.retain(|(offset, _)| *offset < end);
    records
}

/// Every published record of a topic.
pub async fn read_bucket(minio: &Minio, topic: &str) -> Vec<Record> {
    let mut replay = esker_tests::tools::esker();
    replay.env("AWS_ENDPOINT_URL", minio.endpoint());
    replay.args(["replay", "--object-store", &minio.url(), topic, "--json"]);
    Process::run(&mut replay, "").await.lines().map(Record::from_json).collect()
}

impl Record {
    pub fn from_fetch(partition: i32, (offset, record): (i64, esker_client::Record)) -> Record {
        let value = String::from_utf8_lossy(&record.value.unwrap_or_default()).into_owned();
        Record { partition, offset, value }
    }

    pub fn from_json(line: &str) -> Record {
        let parse = || {
            let json: Value = serde_json::from_str(line).ok()?;
            let (partition, offset) =
                (json["partition"].as_i64()? as i32, json["offset"].as_i64()?);
            Some(Record { partition, offset, value: json["value"].as_str()?.to_owned() })
        };
        parse().unwrap_or_else(|| panic!("this is not a stored record: {line}"))
    }
}
