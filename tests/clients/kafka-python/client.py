"""kafka-python, behind the command line of ../README.md."""

import sys
from collections.abc import Callable
from itertools import islice

from kafka import KafkaConsumer, KafkaProducer, TopicPartition


def produce(
    bootstrap: str, topic: str, partition: str, codec: str, acks: str, headers: str
) -> None:
    producer = KafkaProducer(
        bootstrap_servers=bootstrap,
        compression_type=None if codec == "none" else codec,
        acks=acks if acks == "all" else int(acks),
        enable_idempotence=acks == "all",
    )
    pairs = [(name, value.encode()) for name, value in (h.split("=") for h in headers.split(","))]
    sent = []
    for line in sys.stdin.read().splitlines():
        key, value = (None if field == "NULL" else field.encode() for field in line.split("\t"))
        sent.append(producer.send(topic, value, key, pairs, int(partition)))
    producer.flush()
    for outcome in sent:
        outcome.get()
    producer.close()


def print_records(consumer: KafkaConsumer, count: int) -> None:
    for record in islice(consumer, count):
        fields = ("NULL" if f is None else f.decode() for f in (record.key, record.value))
        headers = ",".join(f"{name}={value.decode()}" for name, value in record.headers)
        print(record.partition, record.offset, record.timestamp, *fields, headers, sep="\t")


def consume(bootstrap: str, topic: str, group: str, count: str) -> None:
    consumer = KafkaConsumer(
        topic, bootstrap_servers=bootstrap, group_id=group, auto_offset_reset="earliest"
    )
    print_records(consumer, int(count))
    consumer.commit()
    consumer.close()


def seek(bootstrap: str, topic: str, partition: str, timestamp: str, count: str) -> None:
    consumer = KafkaConsumer(bootstrap_servers=bootstrap)
    source = TopicPartition(topic, int(partition))
    consumer.assign([source])
    consumer.seek(source, consumer.offsets_for_times({source: int(timestamp)})[source].offset)
    print_records(consumer, int(count))
    consumer.close()


COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command for command in (produce, consume, seek)
}
COMMANDS[sys.argv[1]](*sys.argv[2:])
