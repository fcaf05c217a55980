"""Sends numbered messages through a gate, each with a twin, and reads what has passed."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator

import aiormq

from .actor import NAMESPACE
from .rabbit import Node

NAME, QUEUE = "mail", "passed"
_PER_SECOND = 20
_ANSWER_SECONDS = 15
_QUIET_SECONDS = 10


class GateTraffic:
    def __init__(self, nodes: list[Node]) -> None:
        self.confirmed: list[float] = []
        """When each message was confirmed, by its number."""
        self._urls = itertools.cycle(node.url for node in nodes)
        self._lasting_url = nodes[0].url

    async def declare(self) -> None:
        async with self._channel() as channel:
            await channel.queue_declare(QUEUE, durable=True, arguments={"x-queue-type": "quorum"})

    async def send(self, seconds: float) -> None:
        """One message at a time, so that their order is known."""
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            await asyncio.sleep(1 / _PER_SECOND)
            # Any failure means a new connection. One that is lost can also cancel its publish.
            sending = asyncio.create_task(self._send_until(end))
            sending.add_done_callback(lambda it: it.cancelled() or it.exception())
            # aiormq can wait for ever to close a connection that a partition has silenced.
            await asyncio.wait([sending], timeout=end - time.monotonic() + 3 * _ANSWER_SECONDS)
            sending.cancel()

    async def read(self) -> list[int]:
        """All that has passed, in order, once the rest is there or nothing more comes."""
        passed: list[int] = []

        async def note(message: aiormq.abc.DeliveredMessage) -> None:
            passed.append(int(message.body))

        async with self._channel(self._lasting_url) as channel:
            await channel.basic_consume(QUEUE, note, no_ack=True)
            seen, since = 0, time.monotonic()
            while time.monotonic() - since < (1 if self._has_all(passed) else _QUIET_SECONDS):
                await asyncio.sleep(0.1)
                if len(passed) > seen:
                    seen, since = len(passed), time.monotonic()
        return passed

    def _has_all(self, passed: list[int]) -> bool:
        return len(set(passed)) >= len(self.confirmed)

    async def _send_until(self, end: float) -> None:
        async with self._channel() as channel:
            while time.monotonic() < end:
                number = len(self.confirmed)
                properties = aiormq.spec.Basic.Properties(
                    delivery_mode=2, headers={"x-deduplication-header": number}
                )
                for _twin in range(2):
                    await channel.basic_publish(
                        b"%d" % number,
                        exchange=f"{NAMESPACE}.gate.{NAME}",
                        properties=properties,
                        timeout=_ANSWER_SECONDS,
                    )
                self.confirmed.append(time.monotonic())
                await asyncio.sleep(1 / _PER_SECOND)

    @contextlib.asynccontextmanager
    async def _channel(self, url: str = "") -> AsyncIterator[aiormq.abc.AbstractChannel]:
        async with asyncio.timeout(_ANSWER_SECONDS):
            connection = await aiormq.connect(url or next(self._urls))
            channel = await connection.channel()
        try:
            yield channel
        finally:
            await connection.close(timeout=1)
