"""The only module that names aiormq."""

import asyncio
import bisect
import contextlib
import importlib.metadata
import math
import os
import re
import ssl
import time
import weakref
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, cast

import aiormq
from aiormq.connection import TCPTransportFactory, TLSTransportFactory, TransportFactory
from yarl import URL

from ._errors import Denied, Error, Unreachable
from ._frames import Frames, Message

_REPLY_SECONDS = 15
_CLOSE_SECONDS = 2
_REPLY_QUEUE_BYTES = 256 << 20


class Lost(Unreachable):
    """A channel or a connection has ended. A new one may work."""


class Broker:
    """The nodes of one cluster."""

    def __init__(self, urls: str, heartbeat: float | None, tls: ssl.SSLContext | None) -> None:
        # A password may hold commas too, so split only at a comma that a scheme follows.
        self.nodes = [_node(url, heartbeat) for url in re.split(r",\s*(?=amqps?://)", urls.strip())]
        self.tls = tls


def _node(text: str, heartbeat: float | None) -> URL:
    try:
        url = URL(text)
        seconds = float(url.query.get("heartbeat", 5)) if heartbeat is None else heartbeat
        # An "@" after the host means that part of the password was taken for the host.
        rest = url.raw_path + url.raw_query_string + url.fragment
        if url.scheme in ("amqp", "amqps") and url.host and "@" not in rest:
            url = url.with_port(url.port or (5671 if url.scheme == "amqps" else 5672))
            # With no heartbeat, a frozen process would never be found dead.
            return url.update_query(heartbeat=min(max(1, math.ceil(seconds)), 65534))
    except ValueError:
        pass  # The parser's own message can quote the URL, password and all.
    raise ValueError(
        "the AMQP URL cannot be read; write it as amqp://user:password@host:5672/%2f, "
        "with any special character percent-encoded"
    )


def _translate(cause: BaseException | None) -> Error:
    denials = (
        aiormq.ProbableAuthenticationError,
        aiormq.AuthenticationError,
        aiormq.ChannelAccessRefused,
        aiormq.ConnectionNotAllowed,
    )
    if isinstance(cause, denials):
        return Denied(f"the broker refused: {cause}; check the user, password and permissions")
    if isinstance(cause and cause.__cause__, ssl.SSLCertVerificationError):
        return Denied(f"{cause}; name its certificate authority in `tls` or WARRENER_TLS_CA")
    if isinstance(cause, TimeoutError):
        return Lost("the broker does not answer")
    return Lost(str(cause or "") or "the connection has closed")


@contextlib.asynccontextmanager
async def _broker_call(seconds: float | None = _REPLY_SECONDS) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except asyncio.CancelledError:
        # aiormq also raises this in tasks that nobody cancelled, when a connection closes.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _translate(None) from None
    except Exception as cause:
        raise _translate(cause) from None


async def _never_called(_message: object) -> None:
    """aiormq wants a consumer, though `Frames` takes every message first."""


def _cause(closing: asyncio.Future[Any]) -> Error:
    return _translate(None if closing.cancelled() else closing.exception())


_writers: weakref.WeakSet[asyncio.StreamWriter] = weakref.WeakSet()


def _drop_inherited_sockets() -> None:
    """While a forked child holds a copy of its socket, the broker cannot see a parent die."""
    with open(os.devnull, "rb") as null:  # noqa: PTH123
        for writer in _writers:
            # Replaced and not closed, because the socket object will close that number again.
            if (socket := writer.get_extra_info("socket")) and socket.fileno() >= 0:
                os.dup2(null.fileno(), socket.fileno(), inheritable=False)
    _writers.clear()


os.register_at_fork(after_in_child=_drop_inherited_sockets)


class _Socket(TransportFactory):
    def __init__(self, on_return: Callable[[str], None]) -> None:
        self._on_return = on_return
        self.frames: Frames | None = None
        self._writer: asyncio.StreamWriter | None = None

    async def create(
        self, url: URL, **kwargs: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        factory = TLSTransportFactory() if url.scheme == "amqps" else TCPTransportFactory()
        reader, self._writer = await factory.create(url, **kwargs)
        _writers.add(self._writer)
        self.frames = Frames(reader, self._on_return)
        return cast(asyncio.StreamReader, self.frames), self._writer

    def abort(self) -> None:
        if self._writer:
            self._writer.transport.abort()


class Connection:
    def __init__(
        self, node: URL, tls: ssl.SSLContext | None, name: str, on_return: Callable[[str], None]
    ) -> None:
        """`on_return` is given the routing key of each mandatory message that no queue took."""
        self.address = f"{node.host}:{node.port}"
        self.ended: asyncio.Future[Error] = asyncio.get_running_loop().create_future()
        version = importlib.metadata.version("warrener")
        self._socket = _Socket(on_return)
        self._inner = aiormq.Connection(
            node,
            context=tls,
            transport_factory=self._socket,
            client_properties={"connection_name": name, "product": "warrener", "version": version},
        )

    @property
    def is_blocked(self) -> bool:
        return bool(self._socket.frames and self._socket.frames.is_blocked)

    async def open(self) -> None:
        try:
            async with _broker_call():
                await self._inner.connect()
        except Lost:
            if refusal := self._socket.frames and self._socket.frames.refusal:
                raise Denied(f"the broker refused: {refusal}; check the URL's path") from None
            raise
        self._inner.closing.add_done_callback(lambda f: self.end(_cause(f)))

    async def channel(self, on_end: Callable[[], object] = lambda: None) -> "Channel":
        async with _broker_call():
            inner = await self._inner.channel(publisher_confirms=False)
            assert self._socket.frames
            return Channel(inner, self._socket.frames, on_end)

    def end(self, cause: Error) -> None:
        if not self.ended.done():
            self.ended.set_result(cause)

    async def close(self) -> None:
        """Closes the socket even if the broker is blocked or frozen, and so never answers."""
        self.end(_translate(None))
        timer = asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self._socket.abort)
        try:
            with contextlib.suppress(Error):
                async with _broker_call(2 * _CLOSE_SECONDS):
                    await self._inner.close()
        finally:
            timer.cancel()
            self._socket.abort()


class Channel:
    def __init__(
        self, inner: aiormq.abc.AbstractChannel, frames: Frames, on_end: Callable[[], object]
    ) -> None:
        self.cause: Error | None = None
        """Set once the channel has closed, or the broker has cancelled its consumer."""
        self._inner, self._frames, self._on_end = inner, frames, on_end
        # Delivery tags, oldest first.
        self._unsettled: dict[int, None] = {}
        self._acks: list[int] = []
        self._acking: asyncio.Task[None] | None = None
        inner.closing.add_done_callback(lambda closing: self._end(_cause(closing)))
        inner.on_consumer_cancel_callbacks.add(lambda _: self._end(Lost("its queue was deleted")))

    def _end(self, cause: Error) -> None:
        self.cause = self.cause or cause
        self._on_end()

    async def declare_exclusive(self, queue: str) -> None:
        limits: dict[str, Any] = {
            "x-queue-type": "classic",
            "x-max-length-bytes": _REPLY_QUEUE_BYTES,
        }
        async with _broker_call():
            await self._inner.queue_declare(queue, exclusive=True, arguments=limits)

    async def bind(self, queue: str, exchange: str) -> None:
        """The routing key is the queue's name."""
        async with _broker_call():
            await self._inner.queue_bind(queue, exchange, queue)

    async def is_missing(self, queue: str) -> bool:
        """If it is, the broker closes this channel."""
        async with _broker_call():
            try:
                await self._inner.queue_declare(queue, passive=True)
            except aiormq.ChannelNotFoundEntity:
                return True
        return False

    async def delete_queue(self, queue: str) -> None:
        async with _broker_call():
            await self._inner.queue_delete(queue)

    async def delete_exchange(self, exchange: str) -> None:
        async with _broker_call():
            await self._inner.exchange_delete(exchange)

    async def consume(
        self, queue: str, tag: str, receive: Callable[["Delivery"], None], prefetch: int | None
    ) -> None:
        """Without `prefetch`, deliveries are answers: they have an id, and need no ack."""

        def deliver(message: Message) -> None:
            if self.cause:
                return
            body = b"".join(message.parts)
            if prefetch:
                self._unsettled[message.tag] = None
                receive(Delivery(body, None, self, message.tag))
            else:
                receive(Delivery(body, message.correlation_id(), self, None))

        self._frames.consumers[self._inner.number] = deliver
        async with _broker_call():
            if prefetch:
                await self._inner.basic_qos(prefetch_count=prefetch)
            await self._inner.basic_consume(
                queue, _never_called, no_ack=not prefetch, consumer_tag=tag
            )

    async def cancel(self, tag: str) -> None:
        async with _broker_call():
            await self._inner.basic_cancel(tag)

    async def publish(
        self,
        exchange: str,
        key: str,
        body: bytes,
        reply_to: str,
        correlation_id: str,
        sequence: str | None,
    ) -> None:
        """Waits as long as the broker blocks publishers, so that nothing piles up meanwhile."""
        properties = aiormq.spec.Basic.Properties(
            content_type="application/json",
            reply_to=reply_to,
            correlation_id=correlation_id,
            headers={"warrener-sequence": sequence} if sequence else None,
        )
        async with _broker_call(None):
            await self._inner.basic_publish(
                body, exchange=exchange, routing_key=key, properties=properties, mandatory=True
            )

    def ack(self, tag: int) -> None:
        """Acks that are made together are sent together, mostly as one."""
        self._acks.append(tag)
        if len(self._acks) == 1:
            self._acking = asyncio.create_task(self._send_acks(self._acking))

    async def _send_acks(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        tags, self._acks = sorted(self._acks), []
        for tag in tags:
            del self._unsettled[tag]
        oldest = next(iter(self._unsettled), math.inf)
        covered = bisect.bisect(tags, oldest)
        with contextlib.suppress(Error):
            async with _broker_call():
                if covered:
                    await self._inner.basic_ack(tags[covered - 1], multiple=True, wait=False)
                for tag in tags[covered:]:
                    await self._inner.basic_ack(tag, wait=False)

    async def reject(self, tag: int, requeue: bool) -> None:
        # If the channel has gone, the broker has taken the delivery back already.
        with contextlib.suppress(Error):
            async with _broker_call():
                await self._inner.basic_reject(tag, requeue=requeue, wait=False)
        del self._unsettled[tag]

    async def close(self) -> None:
        """Sends what is buffered. The broker takes back every delivery that is not settled."""
        with contextlib.suppress(Error):
            async with _broker_call(_CLOSE_SECONDS):
                if self._acking:
                    await self._acking
                await self._inner.close()


@dataclass
class Delivery:
    """A message. Only its first ack or reject is sent, on the channel that delivered it."""

    body: bytes
    correlation_id: str | None
    _channel: Channel
    _tag: int | None
    arrived: float = field(default_factory=time.monotonic)

    def ack(self) -> None:
        tag, self._tag = self._tag, None
        if tag is not None:
            self._channel.ack(tag)

    async def reject(self, *, requeue: bool) -> None:
        tag, self._tag = self._tag, None
        if tag is not None:
            await self._channel.reject(tag, requeue)
