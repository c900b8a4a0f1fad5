//! Debezium copies a PostgreSQL table's changes, while each node in turn is killed.

use std::collections::BTreeMap;

use esker_client::{Client, OffsetQuery};
use esker_tests::{Process, tools};
use serde_json::{Value, json};

use crate::cluster::{Cluster, INITIAL_NODES};
use crate::connect_worker::Worker;
use crate::log::create_topic;
use crate::postgres::{self, Postgres};
use crate::read::read_topic;
use crate::wait::{expect, until};

const TOPIC: &str = "shop.public.accounts";
const PARTITIONS: [i32; 3] = [0, 1, 2];
const ROWS: i64 = 12;

/// Raises every row's version ten times a second, until the table `stop` has a row.
const UPDATE_UNTIL_STOPPED: &str = "DO $$ BEGIN
    WHILE NOT EXISTS (SELECT FROM stop) LOOP
        UPDATE accounts SET version = version + 1;
        COMMIT;
        PERFORM pg_sleep(0.1);
    END LOOP;
END $$";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Change {
    Snapshot { version: i64 },
    Update { version: i64 },
    Delete,
    Tombstone,
}

impl Change {
    fn parse(value: Option<&[u8]>) -> Change {
        let Some(value) = value else { return Change::Tombstone };
        let event: Value = serde_json::from_slice(value).unwrap();
        match (event["op"].as_str(), event["after"]["version"].as_i64()) {
            (Some("r"), Some(version)) => Change::Snapshot { version },
            (Some("u"), Some(version)) => Change::Update { version },
            (Some("d"), None) => Change::Delete,
            _ => panic!("unexpected event: {event}"),
        }
    }
}

async fn start_debezium(cluster: &Cluster, database: &Postgres) -> Worker {
    let plugins = format!("plugin.path={}", tools::installed("debezium").display());
    let mut worker = Worker::start(&cluster.addresses.join(","), &plugins);
    let connector = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "exactly.once.support": "required",
        "database.hostname": "127.0.0.1",
        "database.port": database.port(),
        "database.user": postgres::NAME,
        "database.dbname": postgres::NAME,
        "plugin.name": "pgoutput",
        "topic.prefix": "shop",
        "table.include.list": "public.accounts",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "key.converter.schemas.enable": false,
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter.schemas.enable": false,
    });
    worker.create_connector("shop", &connector).await;
    worker
}

/// Each row's changes in the topic, by the row's id.
async fn read_changes(client: &Client) -> BTreeMap<i64, Vec<Change>> {
    let mut changes = BTreeMap::<_, Vec<_>>::new();
    for stored in read_topic(client, TOPIC).await {
        let key: Value = serde_json::from_slice(&stored.record.key.unwrap()).unwrap();
        let change = Change::parse(stored.record.value.as_deref());
        changes.entry(key["id"].as_i64().unwrap()).or_default().push(change);
    }
    changes
}

/// Waits until `last` is the latest change of every row.
async fn await_last_change(client: &Client, last: Change) -> BTreeMap<i64, Vec<Change>> {
    until(&format!("every row's last change is {last:?}"), async || {
        let changes = read_changes(client).await;
        let latest = Vec::from_iter(changes.values().map(|row| row[row.len() - 1]));
        expect(latest, |latest| *latest == [last; ROWS as usize]).map(|_| changes)
    })
    .await
}

/// Waits until each partition has committed something that it does not hold yet.
async fn await_progress(client: &Client) {
    let offsets = async |query| client.offsets(TOPIC, &PARTITIONS, query).await.unwrap();
    let ends = offsets(OffsetQuery::End).await;
    until("changes arrive in every partition", async || {
        expect(offsets(OffsetQuery::Latest).await, |stable| {
            // The first new offset may be the marker of a transaction that was already written.
            stable.iter().all(|(partition, offset)| *offset > ends[partition] + 1)
        })
    })
    .await;
}

#[tokio::test]
async fn every_change_arrives_once_and_in_order_through_kills() {
    let (mut cluster, database) = tokio::join!(Cluster::start(), Postgres::start());
    let client = cluster.client(1).await;
    create_topic(&client, TOPIC, PARTITIONS.len() as i32, &[]).await;
    let tables = format!(
        "CREATE TABLE stop ();
        CREATE TABLE accounts (id int PRIMARY KEY, version int);
        INSERT INTO accounts SELECT generate_series(1, {ROWS}), 0"
    );
    database.run(&tables).await;
    let _worker = start_debezium(&cluster, &database).await;
    await_last_change(&client, Change::Snapshot { version: 0 }).await;

    let mut updater = Process::spawn(&mut database.psql(UPDATE_UNTIL_STOPPED));
    for id in INITIAL_NODES {
        await_progress(&client).await;
        cluster.kill(&[id]);
        await_progress(&client).await;
        cluster.restart(&[id]).await;
    }
    database.run("INSERT INTO stop DEFAULT VALUES").await;
    assert!(updater.wait().await.success());
    let updates = database.run("SELECT max(version) FROM accounts").await.trim().parse().unwrap();
    database.run("DELETE FROM accounts").await;

    let mut expected = vec![Change::Snapshot { version: 0 }];
    expected.extend((1..=updates).map(|version| Change::Update { version }));
    expected.extend([Change::Delete, Change::Tombstone]);
    for (id, changes) in await_last_change(&client, Change::Tombstone).await {
        assert_eq!(changes, expected, "the changes of row {id}");
    }
    cluster.log_step(format_args!("each of {ROWS} rows has its {updates} updates"));
    cluster.finish();
}
