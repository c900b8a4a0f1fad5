//! The client programs, whose common command line is in `tests/clients/README.md`.

use std::process::Command;

use esker_tests::{Process, tools};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Java,
    Kcat,
    ConfluentKafka,
    FranzGo,
    Sarama,
    KafkaPython,
}

impl Program {
    pub fn command(self, verb: &str, bootstrap: &str, arguments: &[&str]) -> Command {
        let python = |script| {
            let mut command = Command::new(tools::installed("python/bin").join("python"));
            command.arg(tools::source(script));
            command
        };
        let mut command = match self {
            Program::Java => tools::java(tools::SMALL_JVM, "Client"),
            Program::Kcat => Command::new(tools::source("clients/kcat/client.sh")),
            Program::ConfluentKafka => python("clients/confluent-kafka/client.py"),
            Program::FranzGo => Command::new(tools::installed("clients/franz-go")),
            Program::Sarama => Command::new(tools::installed("clients/sarama")),
            Program::KafkaPython => python("clients/kafka-python/client.py"),
        };
        command.args([verb, bootstrap]).args(arguments);
        command
    }

    /// The records that `consume` or `seek` prints, in order of partition and then of arrival.
    pub async fn read(self, verb: &str, bootstrap: &str, arguments: &[&str]) -> Vec<Printed> {
        let output = Process::run(&mut self.command(verb, bootstrap, arguments), "").await;
        let mut records: Vec<_> = output.lines().map(Printed::parse).collect();
        records.sort_by_key(|record| record.partition);
        records
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Printed {
    pub partition: i32,
    pub offset: i64,
    pub timestamp_ms: i64,
    /// The key, the value and the headers, with tabs between.
    pub content: String,
}

impl Printed {
    pub fn parse(line: &str) -> Printed {
        let mut fields = line.splitn(4, '\t');
        let mut field = || fields.next().unwrap_or_else(|| panic!("{line:?} is not a record"));
        Printed {
            partition: field().parse().unwrap(),
            offset: field().parse().unwrap(),
            timestamp_ms: field().parse().unwrap(),
            content: field().to_owned(),
        }
    }
}
