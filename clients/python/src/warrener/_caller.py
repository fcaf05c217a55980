"""A client's connection and reply queue, which are replaced whenever they are lost."""

import asyncio
import contextlib
import itertools
import math
import os
import random
import socket
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from . import _wire
from ._amqp import Broker, Connection, Delivery, Lost
from ._answers import Fields
from ._calls import RESEND_SECONDS, Call, Calls
from ._condition import Condition
from ._errors import Closed, Denied, Error, NoCoordinator, Unreachable
from ._log import log
from ._routing import INBOX, Routing
from ._thread import CLOSED

RECALLED = "recalled"
"""Not a revocation: the job of an early claim must not begin, but may go on if it has."""

_TICK_SECONDS = 0.25
_FIRST_ANSWER_SECONDS = 3
_LONGEST_RECONNECT_SECONDS = 2
_MOST_EARLY_REVOCATIONS = 1_000


@dataclass
class _Session:
    connection: Connection
    reply_queue: str


class Caller:
    """Sends calls and receives their answers. Use it only on the client's thread."""

    def __init__(self, broker: Broker, namespace: str, name: str | None, timeout: float) -> None:
        self.namespace, self._name, self.timeout = namespace, name, timeout
        self._broker = broker
        self._nodes = itertools.cycle(broker.nodes)
        self._condition = Condition()
        self.calls = Calls(self._condition.notify)
        self._routing = Routing()
        self._pings = (f"ping {number}" for number in itertools.count())
        self._session: _Session | None = None
        self._outage = "RabbitMQ has not accepted the connection yet"
        self._closed = False
        # None once a coordinator has answered, or the warning has been given.
        self._warn_at: float | None = math.inf
        self._tasks: list[asyncio.Task[NoReturn]] = []
        self._watchers: dict[int, Callable[[str | None], None]] = {}
        # Revocations that arrived before their run began to watch for them.
        self._revoked: dict[int, str] = {}

    def copy(self) -> "Caller":
        """A caller with the same settings, which is not started."""
        return Caller(self._broker, self.namespace, self._name, self.timeout)

    async def open(self) -> None:
        self._session = await self._connect()
        self.start()

    def start(self) -> None:
        """Connects in the background, unless `open` has connected already."""
        self._tasks = [
            asyncio.create_task(self._stay_connected()),
            asyncio.create_task(self._tick()),
        ]

    async def close(self) -> None:
        self._closed = True
        self._condition.notify()
        # Releases and reports that are on their way get a moment to arrive.
        if self._session and self.calls.pending:
            await asyncio.wait(list(self.calls.pending), timeout=1)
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
        return (await self._current_session()).connection

    async def bind(self, worker: str) -> None:
        """Lets a kind's runs reach the reply queue, for as long as this connection lasts."""
        declared = await self.send(Call(_wire.call("declare", worker=worker), self.deadline()))
        session = await self._current_session()
        # If the exchange or the connection has gone, the next `take` is refused as `not_bound`.
        with contextlib.suppress(Lost):
            # A channel of its own, since a refusal closes it.
            channel = await session.connection.channel()
            await channel.bind(session.reply_queue, declared["queue"])
            await channel.close()

    async def _current_session(self) -> _Session:
        await self._condition.until(lambda: self._session or self._closed)
        if self._closed or not self._session:
            raise Closed(CLOSED)
        return self._session

    def watch(self, token: int, on_revoked: Callable[[str | None], None]) -> None:
        """It is given the coordinator's reason, or None if the claim went with the connection."""
        self._watchers[token] = on_revoked
        if token in self._revoked:
            on_revoked(self._revoked.pop(token))

    def unwatch(self, token: int) -> None:
        del self._watchers[token]

    async def _connect(self) -> _Session:
        name = self._name or f"{Path(sys.argv[0]).name}@{socket.gethostname()}:{os.getpid()}"
        causes = []
        for node in itertools.islice(self._nodes, len(self._broker.nodes)):
            connection = Connection(node, self._broker.tls, name, self._on_return)
            try:
                return await self._open_session(connection)
            except BaseException as cause:
                await connection.close()
                if not isinstance(cause, Lost):
                    raise
                causes.append(f"{connection.address} ({cause})")
        raise Unreachable(f"cannot reach RabbitMQ at {', '.join(causes)}; is it running there?")

    async def _open_session(self, connection: Connection) -> _Session:
        await connection.open()
        channel = await connection.channel(lambda: connection.end(Lost("the reply queue is gone")))
        queue = f"{self.namespace}.reply.{uuid.uuid4().hex}"
        await channel.declare_exclusive(queue)
        await channel.consume(queue, "answers", self._receive, prefetch=None)
        return _Session(connection, queue)

    async def _stay_connected(self) -> NoReturn:
        while True:
            session = self._session = self._session or await self._reconnect()
            self._condition.notify()
            sender = asyncio.create_task(self._publish(session))
            checker = asyncio.create_task(self._check_reply_queue(session))
            try:
                cause = await asyncio.shield(session.connection.ended)
                self._outage = f"lost RabbitMQ at {session.connection.address} ({cause})"
                log.warning("%s; reconnecting as a new caller", self._outage)
                self._routing = Routing()
                self.calls.change_caller(Lost(self._outage))
                for token in list(self._watchers):
                    if watcher := self._watchers.get(token):
                        watcher(None)
            finally:
                self._session = None
                sender.cancel()
                checker.cancel()
                await session.connection.close()

    async def _reconnect(self) -> _Session:
        pause = 0.05
        while True:
            try:
                session = await self._connect()
            except Error as error:
                self._outage = str(error)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_RECONNECT_SECONDS)
            else:
                log.info("connected to RabbitMQ at %s", session.connection.address)
                return session

    async def _check_reply_queue(self, session: _Session) -> None:
        """After a cluster restarts, RabbitMQ 4 can delete it without telling its consumer.

        No answer would ever arrive, and a worker would keep its jobs.
        """
        channel = None
        while True:
            await asyncio.sleep(RESEND_SECONDS)
            if not self.calls.pending or session.connection.is_blocked:
                continue
            with contextlib.suppress(Error):
                if not channel or channel.cause:
                    channel = await session.connection.channel()
                if await channel.is_missing(session.reply_queue):
                    return session.connection.end(Lost("the reply queue is gone"))

    async def _publish(self, session: _Session) -> None:
        """Uses a separate channel, because the broker closes it if the exchange is missing."""
        try:
            while True:
                if isinstance(cause := await self._publish_until_closed(session), Denied):
                    for call in self.calls.pending.values():
                        call.fail(cause)
                await asyncio.sleep(2 * _TICK_SECONDS)
                self.calls.resend()
        except Error as error:
            session.connection.end(error)

    async def _publish_until_closed(self, session: _Session) -> Error:
        channel = await session.connection.channel(self._condition.notify)
        while True:
            await self._condition.until(lambda: self._has_message() or channel.cause)
            if channel.cause:
                return channel.cause
            if not self._has_message():
                continue
            key, id, body, sequence = self._next_message()
            try:
                await channel.publish(self.namespace, key, body, session.reply_queue, id, sequence)
            except Error as error:
                await channel.close()
                return channel.cause or error

    def _has_message(self) -> bool:
        routing, now = self._routing, time.monotonic()
        if self.calls.has_message() and not routing.holds_calls(now):
            return True
        return routing.key != INBOX and routing.needs_ping(now)

    def _next_message(self) -> tuple[str, str, bytes, str | None]:
        """Its routing key, correlation id, body and place in the client's sequence."""
        if self._routing.needs_ping(now := time.monotonic()):
            self._routing.note_ping(batch := next(self._pings), now)
            return INBOX, batch, _wire.call("ping"), None
        self._routing.note_sent()
        return self._routing.key, *self.calls.next_message()

    def _on_return(self, routing_key: str) -> None:
        if self._routing.on_gone(routing_key):
            self.calls.resend()

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            for call in self.calls.pending.values():
                if call.deadline < now:
                    call.fail(self._timeout_error())
            self.calls.resend(sent_before=now - RESEND_SECONDS)
            self._routing.unanswered_since = self.calls.unanswered_since()
            self._condition.notify()
            self._warn_if_unanswered(now)

    def _warn_if_unanswered(self, now: float) -> None:
        """Tells someone who forgot to start a coordinator, long before the timeout does."""
        if self._warn_at is None or not self.calls.pending:
            return
        self._warn_at = min(self._warn_at, now + _FIRST_ANSWER_SECONDS)
        if self._warn_at < now:
            self._warn_at = None
            log.warning("still waiting: %s", self._timeout_error())

    def _timeout_error(self) -> Error:
        if not self._session:
            return Unreachable(self._outage)
        if self._session.connection.is_blocked:
            return Unreachable("RabbitMQ blocks publishers; clear its memory or disk alarm")
        return NoCoordinator(
            f"no coordinator answers in namespace `{self.namespace}`; "
            "start one with `warrener serve`"
        )

    def _receive(self, delivery: Delivery) -> None:
        # Ignores what is not JSON, such as the coordinator's empty probes.
        with contextlib.suppress(ValueError):
            body = _wire.decode(delivery.body)
            if delivery.correlation_id:
                self._warn_at = None
                if self._routing.on_answer(delivery.correlation_id, body):
                    self.calls.resend()
                self.calls.receive(delivery.correlation_id, body)
                self._condition.notify()
                return
            match body:
                case {"event": "revoked", "token": int(token), "reason": str(reason)}:
                    self._revoke(token, reason)
                case {"event": "recalled", "token": int(token)}:
                    self._revoke(token, RECALLED)

    def _revoke(self, token: int, reason: str) -> None:
        if watcher := self._watchers.get(token):
            watcher(reason)
            return
        if reason != RECALLED or token not in self._revoked:
            self._revoked[token] = reason
        if len(self._revoked) > _MOST_EARLY_REVOCATIONS:
            del self._revoked[next(iter(self._revoked))]
