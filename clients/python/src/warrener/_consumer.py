"""Gets jobs from a queue of the user's own: says `start` for each delivery, and acks at its end."""

import asyncio
import itertools
import time
from collections import deque

from . import _job, _wire
from ._amqp import Channel, Delivery, Lost
from ._answers import Fields
from ._calls import Call
from ._client import Client
from ._errors import Error
from ._log import log
from ._refusals import Refused
from ._run import Run
from ._slots import GRACE_SECONDS, Claimed, Slots
from ._wire import Json

# A long job is acked while it runs, to stay within the broker's ack timeout. If the worker then
# dies, the coordinator publishes the job again, which takes a second longer than a redelivery.
_EARLY_ACK_SECONDS = 30
# A delivery that has waited this long for a free slot is requeued for another worker.
_SLOT_WAIT_SECONDS = 1
_RETRY_SECONDS = 1
_POLL_SECONDS = 0.1


class Consumer:
    def __init__(self, client: Client, worker: str, queue: str, slots: Slots) -> None:
        self._client, self._caller, self._queue, self._slots = client, client._caller, queue, slots
        self._tags = (f"{worker} ({slots.count} at once) #{n}" for n in itertools.count(1))
        self._channel: Channel | None = None
        self._waiting: deque[Delivery] = deque()
        self._jobs: set[asyncio.Task[None]] = set()
        self._starts: set[Call] = set()
        self._fatal_error: Error | None = None

    async def open(self) -> None:
        connection = await self._caller.connection()
        channel = await connection.channel(self._slots.changed.notify)
        # Only at first. A queue that is deleted later may be declared again.
        if not self._channel and await channel.is_missing(self._queue):
            raise Error(f"the queue `{self._queue}` does not exist; declare it first")
        self._channel = channel

    async def run(self) -> None:
        """Until the worker has closed. Raises `Lost` if it must be opened again."""
        assert self._channel
        try:
            await self._consume(self._channel)
            for start in self._starts:
                start.deadline = time.monotonic() + GRACE_SECONDS
            await self._slots.changed.until(lambda: not self._jobs)
        finally:
            self._waiting.clear()
            await self._channel.close()
        if self._fatal_error:
            raise self._fatal_error

    async def _consume(self, channel: Channel) -> None:
        def is_over() -> bool:
            return not self._slots.is_open or channel.cause is not None

        def is_stuck() -> bool:
            due = time.monotonic() - _SLOT_WAIT_SECONDS
            return bool(self._waiting) and self._waiting[0].arrived < due

        while not is_over():
            await channel.consume(
                self._queue, tag := next(self._tags), self._receive, self._slots.count
            )
            while not (is_over() or is_stuck()):
                await self._slots.changed.until(is_over, _POLL_SECONDS)
                self._dispatch()
            if not channel.cause:
                await channel.cancel(tag)
            while self._waiting:
                await self._waiting.popleft().reject(requeue=True)
            await self._slots.changed.until(lambda: self._has_room() or is_over())
        if channel.cause:
            raise channel.cause

    def _has_room(self) -> bool:
        return self._slots.takes_jobs() and len(self._jobs) < self._slots.count

    def _receive(self, delivery: Delivery) -> None:
        self._waiting.append(delivery)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and self._has_room():
            task = asyncio.create_task(self._handle(self._waiting.popleft()))
            self._jobs.add(task)
            task.add_done_callback(self._end_job)

    def _end_job(self, task: asyncio.Task[None]) -> None:
        self._jobs.remove(task)
        self._dispatch()
        self._slots.changed.notify()

    async def _handle(self, delivery: Delivery) -> None:
        try:
            job, text = _job.parse(delivery.body, self._queue)
            start = await self._start(text)
            if start["status"] == "run":
                await self._run(delivery, Claimed(Run(self._client, job, start), job, text))
            elif start["status"] not in ("skip", "held"):
                raise ValueError(f"`start` was answered `{start['status']}`; update this client")
        except (ValueError, Refused) as error:
            if isinstance(error, Refused) and error.code not in ("bad_request", "too_large"):
                # The job is sound. It can run once the cause, such as `--allow-queue`, is mended.
                self._fatal_error = error
                self._slots.close()
                await delivery.reject(requeue=True)
            else:
                log.error("rejecting a delivery from `%s`: %s", self._queue, error)
                await delivery.reject(requeue=False)
        except Error:
            # The connection or the worker has ended. Whoever gets the job next asks again.
            await delivery.reject(requeue=True)
        else:
            delivery.ack()

    async def _start(self, job: Json) -> Fields:
        while self._slots.is_open:
            # If the connection ends, the broker requeues the delivery for someone else to start.
            call = Call(_wire.call("start", job=job), resend_on_reconnect=False)
            self._starts.add(call)
            try:
                return await self._caller.send(call)
            except Refused as refusal:
                if refusal.code != "full":
                    raise
            finally:
                self._starts.remove(call)
            await self._slots.changed.until(lambda: not self._slots.is_open, _RETRY_SECONDS)
        raise Lost("the worker is closing")

    async def _run(self, delivery: Delivery, claimed: Claimed) -> None:
        reported: asyncio.Future[asyncio.Future[Fields]] = asyncio.Future()
        claimed.on_reported = reported.set_result
        timer = reported.get_loop().call_later(_EARLY_ACK_SECONDS, delivery.ack)
        self._slots.add(claimed)
        try:
            (await asyncio.shield(reported)).result()
        finally:
            timer.cancel()
