// kafkajs, behind the `consume` command of ../README.md.

const { Kafka, logLevel } = require("kafkajs");

function print(partition, { offset, timestamp, key, value, headers }) {
  const pairs = Object.entries(headers).flatMap(([name, values]) => [values].flat().map((each) => `${name}=${each}`));
  console.log([partition, offset, timestamp, key ?? "NULL", value ?? "NULL", pairs.join(",")].join("\t"));
}

function printRecords(consumer, count) {
  return new Promise((resolve, reject) => {
    let left = count;
    const eachMessage = async ({ partition, message }) => {
      print(partition, message);
      left -= 1;
      if (left === 0) resolve();
    };
    consumer.on(consumer.events.CRASH, ({ payload }) => payload.restart || reject(payload.error));
    consumer.run({ eachMessage }).catch(reject);
  });
}

async function consume(bootstrap, topic, groupId, count) {
  // The library's log would go to stdout, among the records.
  const logCreator = () => (entry) => console.error(entry.log);
  const kafka = new Kafka({ brokers: [bootstrap], logLevel: logLevel.WARN, logCreator });
  // Disconnecting waits for the last fetch, which by default takes 5 seconds.
  const consumer = kafka.consumer({ groupId, maxWaitTimeInMs: 500 });
  await consumer.connect();
  await consumer.subscribe({ topic, fromBeginning: true });
  await printRecords(consumer, Number(count));
  await consumer.disconnect();
}

const [command, ...parameters] = process.argv.slice(2);
if (command !== "consume") throw new Error(`unknown command ${command}`);
consume(...parameters);
