"""aiokafka, behind the `consume` command of ../README.md."""

import asyncio
import sys

from aiokafka import AIOKafkaConsumer


async def consume(bootstrap: str, topic: str, group: str, count: str) -> None:
    async with AIOKafkaConsumer(
        topic, bootstrap_servers=bootstrap, group_id=group, auto_offset_reset="earliest"
    ) as consumer:
        for _ in range(int(count)):
            record = await consumer.getone()
            fields = ("NULL" if f is None else f.decode() for f in (record.key, record.value))
            headers = ",".join(f"{name}={value.decode()}" for name, value in record.headers)
            print(record.partition, record.offset, record.timestamp, *fields, headers, sep="\t")
        await consumer.commit()


if sys.argv[1] != "consume":
    sys.exit(f"unknown command {sys.argv[1]}")
asyncio.run(consume(*sys.argv[2:]))
