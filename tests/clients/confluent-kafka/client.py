"""confluent-kafka (librdkafka), behind the command line of ../README.md."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic


def connection(bootstrap: str) -> dict[str, Any]:
    settings: dict[str, Any] = {"bootstrap.servers": bootstrap}
    if "LOGIN" not in os.environ:
        return settings
    mechanism, user, secret, authorities = os.environ["LOGIN"].split()
    settings |= {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": mechanism,
        "ssl.ca.location": authorities,
    }
    if mechanism == "OAUTHBEARER":
        return settings | {"oauth_cb": lambda _: (Path(secret).read_text(), time.time() + 600)}
    return settings | {"sasl.username": user, "sasl.password": secret}


def check(error: KafkaError | None, _: Message) -> None:
    if error:
        raise KafkaException(error)


def produce(
    bootstrap: str, topic: str, partition: str, codec: str, acks: str, headers: str
) -> None:
    producer = Producer(
        {
            **connection(bootstrap),
            "compression.type": codec,
            "acks": acks,
            "enable.idempotence": acks == "all",
        }
    )
    pairs: Any = [tuple(header.split("=")) for header in headers.split(",")]
    for line in sys.stdin.read().splitlines():
        key, value = (None if field == "NULL" else field for field in line.split("\t"))
        producer.produce(topic, value, key, int(partition), on_delivery=check, headers=pairs)
    producer.flush()


def transact(bootstrap: str, topic: str, name: str, *steps: str) -> None:
    group = Consumer({**connection(bootstrap), "group.id": name})
    producer = Producer({**connection(bootstrap), "transactional.id": name})
    producer.init_transactions()
    producer.begin_transaction()
    for step in steps:
        if step.startswith("@"):
            offsets = [TopicPartition(topic, 0, int(step[1:]))]
            producer.send_offsets_to_transaction(offsets, group.consumer_group_metadata())
        elif step.startswith("kill="):
            os.kill(int(step.removeprefix("kill=")), signal.SIGKILL)
            os._exit(0)
        elif ":" in step:
            partition, *keys, value = step.split(":")
            key = keys[0] if keys else None
            producer.produce(topic, value, key, partition=int(partition), on_delivery=check)
            producer.flush()
        else:
            (producer.commit_transaction if step == "commit" else producer.abort_transaction)()
            producer.begin_transaction()
    group.close()


def recreate(bootstrap: str, topic: str) -> None:
    admin = AdminClient(connection(bootstrap))
    producer = Producer(
        {**connection(bootstrap), "enable.idempotence": True, "allow.auto.create.topics": False}
    )
    for generation in ("old", "new"):
        if generation == "new":
            admin.delete_topics([topic])[topic].result()
        admin.create_topics([NewTopic(topic, 1)])[topic].result()
        for number in range(3):
            producer.produce(topic, f"{generation} {number}", partition=0, on_delivery=check)
            producer.flush()


def text(field: str | bytes | None) -> str:
    return field.decode() if isinstance(field, bytes) else field or "NULL"


def print_records(consumer: Consumer, count: int) -> None:
    for record in consumer.consume(count):
        check(record.error(), record)
        pairs: Any = record.headers()
        headers = ",".join(f"{name}={text(value)}" for name, value in pairs or [])
        position = record.partition(), record.offset(), record.timestamp()[1]
        print(*position, text(record.key()), text(record.value()), headers, sep="\t")


def consume(bootstrap: str, topic: str, group: str, count: str) -> None:
    consumer = Consumer(
        {**connection(bootstrap), "group.id": group, "auto.offset.reset": "earliest"}
    )
    consumer.subscribe([topic])
    print_records(consumer, int(count))
    consumer.close()


def seek(bootstrap: str, topic: str, partition: str, timestamp: str, count: str) -> None:
    # The library wants a group id even where no group is joined.
    consumer = Consumer(
        {**connection(bootstrap), "group.id": "unused", "enable.auto.commit": False}
    )
    query = TopicPartition(topic, int(partition), int(timestamp))
    consumer.assign(consumer.offsets_for_times([query]))
    print_records(consumer, int(count))
    consumer.close()


def member(bootstrap: str, topic: str, group: str, strategy: str, instance: str = "") -> None:
    def report(event: str) -> Callable[[Consumer, list[TopicPartition]], None]:
        return lambda _, moved: print(event, *(each.partition for each in moved), flush=True)

    times = {"session.timeout.ms": 6000, "heartbeat.interval.ms": 200}
    protocols: dict[str, dict[str, str | int]] = {
        "eager": {"partition.assignment.strategy": "range", **times},
        "cooperative": {"partition.assignment.strategy": "cooperative-sticky", **times},
        "consumer": {"group.protocol": "consumer"},
    }
    consumer = Consumer(
        {
            **connection(bootstrap),
            "group.id": group,
            # It commits at each revocation. A timed commit could be retried after a later one.
            "auto.commit.interval.ms": 0,
            **protocols[strategy],
            **({"group.instance.id": instance} if instance else {}),
        }
    )
    consumer.subscribe([topic], on_assign=report("assigned"), on_revoke=report("revoked"))
    until_closed = threading.Thread(target=sys.stdin.read, daemon=True)
    until_closed.start()
    while until_closed.is_alive():
        record = consumer.poll(0.1)
        error = record.error() if record else None
        # The library passes these on, where a coordinator moves or dies just after a rebalance.
        if error and error.code() not in (KafkaError.NOT_COORDINATOR, KafkaError._TRANSPORT):
            raise KafkaException(error)
    consumer.close()


COMMANDS: dict[str, Callable[..., None]] = {
    command.__name__: command for command in (produce, consume, seek, member, transact, recreate)
}
COMMANDS[sys.argv[1]](*sys.argv[2:])
