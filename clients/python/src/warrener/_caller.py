"""A client's presence at the broker: its connection and reply queue, renewed whenever they end."""

import asyncio
import contextlib
import itertools
import math
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from . import _wire
from ._amqp import Broker, Connection, Delivery, Lost
from ._calls import RESEND_SECONDS, Call, Calls
from ._errors import Closed, Denied, Error, NoCoordinator, Unreachable
from ._thread import CLOSED, Changes, log
from ._wire import Fields

_TICK_SECONDS = 0.25
_FIRST_ANSWER_SECONDS = 3
_LONGEST_RECONNECT_SECONDS = 2
_MOST_EARLY_REVOCATIONS = 1_000


@dataclass
class _Presence:
    connection: Connection
    reply_queue: str


class Caller:
    """Lives on the client's thread."""

    def __init__(self, broker: Broker, namespace: str, name: str, timeout: float) -> None:
        self.namespace, self.name, self.timeout = namespace, name, timeout
        self._broker = broker
        self._nodes = itertools.cycle(broker.nodes)
        self._changes = Changes()
        self.calls = Calls(self._changes.notify)
        self._presence: _Presence | None = None
        self._outage = ""
        self._closed = False
        # None once a coordinator has answered, or the warning has been given.
        self._warn_at: float | None = math.inf
        self._tasks: list[asyncio.Task[NoReturn]] = []
        self._watchers: dict[int, Callable[[str], None]] = {}
        # A revocation can overtake the task that is about to watch for it.
        self._revoked: dict[int, str] = {}

    async def open(self) -> None:
        self._presence = await self._connect()
        self._tasks = [asyncio.create_task(self._stay()), asyncio.create_task(self._tick())]

    async def close(self) -> None:
        self._closed = True
        self._changes.notify()
        # Releases and reports that are on their way get a moment to arrive.
        if self._presence and self.calls.pending:
            await asyncio.wait([call.answer for call in self.calls.pending.values()], timeout=1)
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        for call in self.calls.pending.values():
            call.fail(Closed(CLOSED))

    def send(self, call: Call) -> asyncio.Future[Fields]:
        if self._closed:
            raise Closed(CLOSED)
        self.calls.add(call)
        return call.answer

    def deadline(self) -> float:
        return time.monotonic() + self.timeout

    async def connection(self) -> Connection:
        """The current connection, once there is one."""
        await self._changes.until(lambda: self._presence or self._closed)
        if self._closed or not self._presence:
            raise Closed(CLOSED)
        return self._presence.connection

    def watch(self, token: int, on_revoked: Callable[[str], None]) -> None:
        self._watchers[token] = on_revoked
        if token in self._revoked:
            on_revoked(self._revoked.pop(token))

    def unwatch(self, token: int) -> None:
        del self._watchers[token]

    async def _connect(self) -> _Presence:
        causes = []
        for node in itertools.islice(self._nodes, len(self._broker.nodes)):
            connection = Connection(node, self._broker.tls, self.name)
            try:
                return await self._introduce(connection)
            except BaseException as cause:
                await connection.close()
                if not isinstance(cause, Lost):
                    raise
                causes.append(f"{connection.place} ({cause})")
        raise Unreachable(f"cannot reach RabbitMQ at {', '.join(causes)}; is it running there?")

    async def _introduce(self, connection: Connection) -> _Presence:
        await connection.open()
        channel = await connection.channel(lambda: connection.end(Lost("the reply queue is gone")))
        queue = f"{self.namespace}.reply.{uuid.uuid4().hex}"
        await channel.declare_exclusive(queue)
        await channel.consume(queue, "answers", self._receive, prefetch=None)
        return _Presence(connection, queue)

    async def _stay(self) -> NoReturn:
        while True:
            presence = self._presence = self._presence or await self._reconnect()
            self._changes.notify()
            sender = asyncio.create_task(self._publish(presence))
            try:
                cause = await asyncio.shield(presence.connection.ended)
                self._outage = f"lost RabbitMQ at {presence.connection.place} ({cause})"
                log.warning("%s; reconnecting as a new caller", self._outage)
                self.calls.change_caller(Lost(self._outage))
            finally:
                self._presence = None
                sender.cancel()
                await presence.connection.close()

    async def _reconnect(self) -> _Presence:
        pause = 0.05
        while True:
            try:
                presence = await self._connect()
            except Error as error:
                self._outage = str(error)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_RECONNECT_SECONDS)
            else:
                log.info("reconnected to RabbitMQ at %s", presence.connection.place)
                return presence

    async def _publish(self, presence: _Presence) -> None:
        """On a channel of its own, which the broker closes while the exchange does not exist."""
        try:
            while True:
                if isinstance(cause := await self._publish_until_closed(presence), Denied):
                    for call in self.calls.pending.values():
                        call.fail(cause)
                await asyncio.sleep(2 * _TICK_SECONDS)
                self.calls.resend()
        except Error as error:
            presence.connection.end(error)

    async def _publish_until_closed(self, presence: _Presence) -> Error:
        channel = await presence.connection.channel(self._changes.notify)
        while True:
            await self._changes.until(lambda: self.calls.unsent or channel.cause)
            if channel.cause:
                return channel.cause
            batch, body = self.calls.next_batch()
            try:
                await channel.publish(self.namespace, body, presence.reply_queue, batch)
            except Error as error:
                await channel.close()
                return channel.cause or error

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            for call in self.calls.pending.values():
                if call.deadline < now:
                    call.fail(self._silence())
            self.calls.resend(sent_before=now - RESEND_SECONDS)
            self._notice_silence(now)

    def _notice_silence(self, now: float) -> None:
        """A newcomer who forgot the coordinator should not have to wait out the timeout."""
        if self._warn_at is None or not self.calls.pending:
            return
        self._warn_at = min(self._warn_at, now + _FIRST_ANSWER_SECONDS)
        if self._warn_at < now:
            self._warn_at = None
            log.warning("still waiting: %s", self._silence())

    def _silence(self) -> Error:
        if not self._presence:
            return Unreachable(self._outage)
        if self._presence.connection.is_blocked:
            return Unreachable("RabbitMQ blocks publishers; clear its memory or disk alarm")
        return NoCoordinator(
            f"no coordinator answers in namespace `{self.namespace}`; "
            "start one with `warrener serve`"
        )

    def _receive(self, delivery: Delivery) -> None:
        # Probes are empty, and whatever else cannot be read is not for this version.
        with contextlib.suppress(ValueError):
            body = _wire.decode(delivery.body)
            if delivery.correlation_id:
                self._warn_at = None
                self.calls.receive(delivery.correlation_id, body)
                return
            match body:
                case {"event": "revoked", "token": int(token), "reason": str(reason)}:
                    self._revoke(token, reason)

    def _revoke(self, token: int, reason: str) -> None:
        if watcher := self._watchers.get(token):
            watcher(reason)
            return
        self._revoked[token] = reason
        if len(self._revoked) > _MOST_EARLY_REVOCATIONS:
            del self._revoked[next(iter(self._revoked))]
