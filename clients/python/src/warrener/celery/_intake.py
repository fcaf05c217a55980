"""The part of a Celery worker that receives held tasks, for each queue that it consumes.

They enter the worker as any message does. The process that runs one says `start`, so a lane's
limits count runs, however long the task has waited for the pool.
"""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from celery.exceptions import Ignore, InvalidTaskError, Reject, Retry, Terminated
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.message import Message

from .._amqp import Channel, Delivery
from .._client import Client
from .._errors import Error
from .._log import log
from . import _connection, _held, _queues

_CHECK_QUEUES_SECONDS = 1
_MOST_PREFETCH = 65_535


class NotStarted(Reject):  # type: ignore[misc]
    """Has a held task's delivery requeued, with `acks_late` or without."""


class Step(bootsteps.StartStopStep):  # type: ignore[misc]
    """Celery starts and stops it with its own consumer, and so again at each reconnect."""

    name = "warrener.celery.Intake"
    requires = ("celery.worker.consumer.tasks:Tasks",)
    _intake: "_Intake | None" = None

    def start(self, consumer: Any) -> None:
        self._intake = _Intake(consumer)

    def stop(self, _consumer: Any) -> None:
        intake, self._intake = self._intake, None
        if intake:
            intake.close()

    shutdown = stop


class _Intake:
    def __init__(self, consumer: Any) -> None:
        self._consumer, self._tasks = consumer, consumer.task_consumer
        self._closed = threading.Event()
        # Deliveries come on the client's thread. The socket wakes the worker's own for them.
        self._arrived: deque[tuple[Client, str, Delivery]] = deque()
        self._wake, self._woken = socket.socketpair()
        self._wake.setblocking(False)
        if consumer.hub:
            consumer.hub.add_reader(self._woken, self._receive)
        else:
            threading.Thread(target=self._keep_receiving, daemon=True).start()
        threading.Thread(target=self._keep_consuming, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._wake.close()
        if self._consumer.hub:
            self._consumer.hub.remove(self._woken)
            self._woken.close()

    def _keep_consuming(self) -> None:
        """Follows `add_consumer` and `cancel_consumer`, and replaces channels that have ended."""
        channels: dict[str, Channel] = {}
        last_error = None
        while True:
            is_closed = self._closed.is_set()
            queues = [] if is_closed else self._tasks.queues
            try:
                self._consume_only({it.name for it in queues if _queues.is_lasting(it)}, channels)
                last_error = None
            except (Error, ValueError, RuntimeError) as error:
                if str(error) != last_error:
                    log.warning("this worker gets no held tasks for now: %s", error)
                last_error = str(error)
            if is_closed:
                return
            self._closed.wait(_CHECK_QUEUES_SECONDS)

    def _consume_only(self, queues: set[str], channels: dict[str, Channel]) -> None:
        app = self._consumer.app
        for queue in [it for it in channels if it not in queues or channels[it].cause]:
            _connection.client(app)._thread.start(channels.pop(queue).close()).wait()
        for queue in queues - channels.keys():
            client = _connection.client(app)
            consuming = self._consume(client, queue, _queues.kind(app, queue))
            channels[queue] = client._thread.start(consuming).wait()

    async def _consume(self, client: Client, queue: str, kind: str) -> Channel:
        async def admit(delivery: Delivery) -> None:
            # The coordinator publishes the job again if a run is lost.
            if await _held.would_expire_wrongly(client, delivery.body):
                delivery.ack()
                return
            self._arrived.append((client, queue, delivery))
            # A full socket will wake the worker anyway, and a closed one need not.
            with contextlib.suppress(OSError):
                self._wake.send(b".")

        def on_delivery(delivery: Delivery) -> None:
            with contextlib.suppress(Error):
                client._thread.start(admit(delivery))

        declared = await client._call("declare", dict, worker=kind)
        channel = await (await client._caller.connection()).channel()
        # No more than the pool can run, since a task that is here is past the reach of turns.
        slots = self._consumer.controller.max_concurrency or self._consumer.pool.limit
        try:
            await channel.consume(
                declared["queue"], self._consumer.hostname, on_delivery, min(slots, _MOST_PREFETCH)
            )
        except Error:
            await channel.close()
            raise
        return channel

    def _keep_receiving(self) -> None:
        with self._woken:
            while not self._closed.is_set():
                self._receive()

    def _receive(self) -> None:
        self._woken.recv(4096)
        for _ in range(len(self._arrived)):
            if not self._closed.is_set():
                self._hand_to_celery(*self._arrived.popleft())

    def _hand_to_celery(self, client: Client, queue: str, delivery: Delivery) -> None:
        consumer = self._consumer
        try:
            message = _Message(client, queue, delivery, self._tasks.accept)
            name = message.headers["task"]
        except (ValueError, TypeError, KeyError) as error:
            log.error("rejecting a job that holds no Celery task: %r", error)
            client._thread.start(delivery.reject(requeue=False))
            return
        if name not in consumer.strategies:
            consumer.on_unknown_task(None, message, KeyError(name))
            return
        settle = message.ack_log_error, message.reject_log_error
        try:
            consumer.strategies[name](message, None, *settle, consumer.on_task_message)
        except (InvalidTaskError, ContentDisallowed, DecodeError) as error:
            consumer.on_invalid_task(None, message, error)


class _Message(Message):
    """Its delivery is settled when its task ends. An early ack would come before the `start`."""

    def __init__(self, client: Client, queue: str, delivery: Delivery, accept: object) -> None:
        Message.__init__(self, **_held.message(delivery.body, queue), accept=accept)
        self._client, self._delivery = client, delivery
        self._is_accepted = self._is_settled = False

    def ack(self, multiple: bool = False) -> None:
        """Before the pool has the task, this means that it is revoked or has expired."""
        if not self._is_accepted:
            self._settle(ends_job=True)

    def reject(self, requeue: bool = False) -> None:
        self._settle(ends_job=not requeue, requeue=requeue)

    def watch(self, request: Any) -> None:
        """Celery's main process has no signal for a task's end, so this wraps its callbacks."""
        accept = request.on_accepted

        def on_accepted(*args: Any, **kwargs: Any) -> None:
            self._is_accepted = True
            accept(*args, **kwargs)

        request.on_accepted = on_accepted
        request.on_success = _then(request.on_success, self._on_success)
        request.on_failure = _then(request.on_failure, self._on_failure)
        request.on_timeout = _then(request.on_timeout, self._on_timeout)

    def _on_success(self, *_: object, **__: object) -> None:
        self._settle(ends_job=True)

    def _on_failure(self, failure: Any, *_: object, **__: object) -> None:
        if issubclass(failure.type, NotStarted | Terminated):
            self._settle(ends_job=False, requeue=True)
        else:
            self._settle(ends_job=not issubclass(failure.type, Ignore | Retry))

    def _on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._settle(ends_job=True)

    def _settle(self, *, ends_job: bool, requeue: bool = False) -> None:
        """The pool's process ends the job too, unless it died or never reached the task's code."""

        async def settle() -> None:
            try:
                if ends_job:
                    await _held.end(self._client, self._delivery.body)
            except Error:
                await self._delivery.reject(requeue=True)
            if requeue:
                await self._delivery.reject(requeue=True)
            self._delivery.ack()

        if not self._is_settled:
            self._is_settled = True
            self._client._thread.start(settle())


def _then(first: Callable[..., object], second: Callable[..., object]) -> Callable[..., None]:
    def both(*args: Any, **kwargs: Any) -> None:
        try:
            first(*args, **kwargs)
        finally:
            second(*args, **kwargs)

    return both


def _on_received(request: Any, **_: object) -> None:
    if isinstance(request.message, _Message):
        request.message.watch(request)


signals.task_received.connect(_on_received)
