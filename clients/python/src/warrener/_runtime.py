"""One `Worker.run`: takes deliveries, asks whether each may run, runs it, reports, and acks."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import time
from collections import deque
from collections.abc import Callable

from . import _job, _wire
from ._amqp import Channel, Connection, Delivery, Lost
from ._answers import Fields
from ._caller import RECALLED
from ._calls import Call
from ._client import Client
from ._condition import Condition
from ._errors import Error, NoCoordinator, Unreachable
from ._handler import Handler
from ._log import log
from ._refusals import Refused
from ._report import report
from ._run import Outcome, Run
from ._slots import Slot, Slots
from ._wire import Json

# A long job is acked while it runs, to stay within the broker's ack timeout. If the worker then
# dies, the coordinator publishes the job again, which takes a second longer than a redelivery.
_EARLY_ACK_SECONDS = 30
# A delivery that has waited this long for a free slot is requeued for another worker.
_SLOT_WAIT_SECONDS = 1
# So is a job that was claimed early, and has waited this long.
_BEGIN_SECONDS = 0.2
_RETRY_SECONDS = 1
_POLL_SECONDS = 0.1
_HELLO_SECONDS = 10
_GRACE_SECONDS = 3
_CRASHES_TO_RUN_ALONE = 2
_OLD_COORDINATOR = "the coordinator is older than this worker; upgrade the coordinators first"

BeforeStart = Callable[[Fields], contextlib.AbstractAsyncContextManager[object]]
"""Entered before a job is claimed, and left once it is reported. The run carries its value.

It can wait until the job could begin, or raise `Error` to have the delivery requeued.
"""


class Runtime:
    """Its methods run on the client's thread."""

    def __init__(
        self,
        client: Client,
        worker: str,
        own_queue: str | None,
        concurrency: int,
        handler: Handler,
        before_start: BeforeStart | None,
    ) -> None:
        self._client, self._caller, self._handler = client, client._caller, handler
        self._worker, self._concurrency = worker, concurrency
        self._before_start = before_start or (lambda _: contextlib.nullcontext())
        self._slots = Slots(concurrency, may_claim_early=before_start is None)
        self._is_open = True
        self._is_halted = False
        self._condition = Condition()
        self._own_queue, self._queue = own_queue, ""
        self._consumers = itertools.count(1)
        self._waiting: deque[Delivery] = deque()
        self._jobs: set[asyncio.Task[None]] = set()
        self._starts: set[Call] = set()
        self._runs: set[Run] = set()
        # A job that several workers died on runs alone, so that its next crash hits no other.
        self._running_alone: asyncio.Task[None] | None = None
        self._channel: Channel | None = None
        self._fatal_error: Error | None = None

    def close(self) -> None:
        self._is_open = False
        for start in self._starts:
            start.deadline = min(start.deadline, time.monotonic() + _GRACE_SECONDS)
        self._condition.notify()

    def halt(self) -> None:
        if not self._is_halted:
            self._is_halted = True
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._handler.give_up)
        self.close()
        for run in self._runs:
            self._handler.interrupt(run)

    async def run(self, close_for: float) -> None:
        intake = asyncio.create_task(self._keep_consuming())
        greeter = asyncio.create_task(self._keep_saying_hello())
        intake.add_done_callback(lambda _: self.halt() if self._is_open else None)
        try:
            await self._condition.until(lambda: not self._is_open)
            if not self._channel:
                intake.cancel()
            await self._condition.until(lambda: not self._jobs or self._is_halted, close_for)
            self.halt()
            await self._condition.until(lambda: not self._jobs, 2 * _GRACE_SECONDS)
            await asyncio.wait([intake], timeout=_GRACE_SECONDS)
        finally:
            self.halt()
            for task in [intake, greeter, *self._jobs]:
                task.cancel()
        if self._channel:
            await self._channel.close()
        if intake.done() and not intake.cancelled():
            intake.result()
        if self._fatal_error:
            raise self._fatal_error

    def _has_room(self) -> bool:
        is_free = self._is_open and not self._running_alone
        return is_free and len(self._jobs) < self._most_jobs()

    def _most_jobs(self) -> int:
        """Beside those in slots and those claimed early, as many again may be reporting."""
        return self._concurrency + 2 * self._slots.ahead()

    async def _keep_consuming(self) -> None:
        while self._is_open:
            try:
                connection = await self._caller.connection()
                self._queue = await self._find_queue(connection)
                self._channel = await connection.channel(self._condition.notify)
                await self._consume(self._channel)
            except (Unreachable, NoCoordinator) as error:
                log.warning("worker `%s` takes no jobs for now: %s", self._worker, error)
                self._waiting.clear()
                channel, self._channel = self._channel, None
                if channel:
                    await channel.close()
                await self._condition.until(lambda: not self._is_open, _RETRY_SECONDS / 4)

    async def _keep_saying_hello(self) -> None:
        """So that operators see this process, even while it is idle."""
        process = f"{socket.gethostname()}:{os.getpid()}"
        hello = _wire.call(
            "hello", worker=self._worker, process=process, concurrency=self._concurrency
        )
        while True:
            try:
                await self._caller.send(Call(hello, self._caller.deadline()))
            except Error as error:
                if str(error).startswith("unknown op"):
                    self._fatal_error = Error(_OLD_COORDINATOR)
                    self.close()
            await asyncio.sleep(_HELLO_SECONDS)

    async def _find_queue(self, connection: Connection) -> str:
        if self._own_queue is None:
            declare = Call(_wire.call("declare", worker=self._worker), self._caller.deadline())
            return str((await self._caller.send(declare))["queue"])
        # Only at first. A queue that is deleted later may be declared again.
        if not self._queue:
            channel = await connection.channel()
            if await channel.is_missing(self._own_queue):
                raise Error(f"the queue `{self._own_queue}` does not exist; declare it first")
            await channel.close()
        return self._own_queue

    async def _consume(self, channel: Channel) -> None:
        """Consumes whenever there is room, until the worker closes or the channel ends."""

        def is_over() -> bool:
            return not self._is_open or channel.cause is not None

        def is_stuck() -> bool:
            oldest = self._waiting[0].arrived if self._waiting else math.inf
            return time.monotonic() - oldest > _SLOT_WAIT_SECONDS

        while not is_over():
            tag = f"{self._worker} ({self._concurrency} at once) #{next(self._consumers)}"
            # A consumer's prefetch is fixed, so asking for more takes another.
            prefetch = self._most_jobs()
            await channel.consume(self._queue, tag, self._receive, prefetch)
            while not (is_over() or is_stuck() or self._most_jobs() > prefetch):
                await self._condition.until(is_over, _POLL_SECONDS)
            if not channel.cause:
                await channel.cancel(tag)
            if is_over() or is_stuck():
                self._slots.note_stuck()
                while self._waiting:
                    await self._waiting.popleft().reject(requeue=True)
                await self._condition.until(lambda: self._has_room() or is_over())
        if channel.cause:
            raise channel.cause

    def _receive(self, delivery: Delivery) -> None:
        self._waiting.append(delivery)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and self._has_room():
            is_early = len(self._jobs) >= self._concurrency
            task = asyncio.create_task(self._handle(self._waiting.popleft(), is_early))
            self._jobs.add(task)
            task.add_done_callback(self._end_job)
        self._condition.notify()

    def _end_job(self, task: asyncio.Task[None]) -> None:
        self._jobs.remove(task)
        if self._running_alone is task:
            self._running_alone = None
        self._dispatch()

    async def _handle(self, delivery: Delivery, is_early: bool) -> None:
        try:
            job, text = _job.parse(delivery.body, self._queue)
            async with self._before_start(job) as prepared:
                with Slot(self._slots) as slot, contextlib.ExitStack() as claims:
                    await self._start_and_run(delivery, job, text, prepared, is_early, slot, claims)
        except (ValueError, Refused) as error:
            if isinstance(error, Refused) and error.code not in ("bad_request", "too_large"):
                # The job is sound. It can run once the cause, such as `--allow-queue`, is mended.
                self._fatal_error = error
                self.close()
                await delivery.reject(requeue=True)
            else:
                log.error("moving a delivery to `%s.rejected`: %s", self._caller.namespace, error)
                await delivery.reject(requeue=False)
        except Error:
            # The connection or the worker has ended. Whoever gets the job next asks again.
            await delivery.reject(requeue=True)
        else:
            delivery.ack()

    async def _start_and_run(
        self,
        delivery: Delivery,
        job: Fields,
        text: Json,
        prepared: object,
        is_early: bool,
        slot: Slot,
        claims: contextlib.ExitStack,
    ) -> None:
        asked_at, start = time.monotonic(), None
        if is_early and not job.get("run_for"):
            start = await self._start(text, claims, early=True)
        if not start or start["status"] == "later":
            if start:
                self._slots.rest()
            if not await slot.take(_SLOT_WAIT_SECONDS) or not self._is_open:
                self._slots.note_stuck()
                raise Lost("no slot has come free")
            start = await self._start(text, claims)
        if job.get("run_for") and self._must_wait_to_run_alone(start):
            await self._wait_without_claim(text, start["token"], delivery)
            start = await self._start(text, claims)
        if start["status"] == "run":
            run = Run(self._client, job, start, prepared)
            run_for = _wire.seconds(job["run_for"]) if job.get("run_for") else None
            outcome = await self._run_job(run, delivery, run_for, slot, asked_at)
            # The coordinator's recall would come a round trip later.
            if outcome._op == "throttled":
                self._slots.note_pause()
            slot.free()
            await report(self._caller, job, text, run, outcome)
        elif start["status"] not in ("skip", "held"):
            raise ValueError(f"`start` was answered `{start['status']}`; update this client")

    async def _start(
        self, job: Json, claims: contextlib.ExitStack, early: bool | None = None
    ) -> Fields:
        """A claim that has not been reported is released when `claims` closes."""
        while True:
            # If the connection ends, the broker requeues the delivery for someone else to start.
            call = Call(_wire.call("start", job=job, early=early), resend_on_reconnect=False)
            answer = self._caller.send(call)
            claims.callback(self._caller.calls.abandon, call)
            self._starts.add(call)
            try:
                return await answer
            except Refused as refusal:
                if refusal.code != "full":
                    raise
                claims.pop_all()  # Nothing was claimed, and this may repeat for hours.
            finally:
                self._starts.remove(call)
            if await self._condition.until(lambda: not self._is_open, _RETRY_SECONDS):
                raise Lost("the worker is closing")

    def _must_wait_to_run_alone(self, start: Fields) -> bool:
        has_crashed = start["status"] == "run" and start.get("crashes", 0) >= _CRASHES_TO_RUN_ALONE
        return has_crashed and not self._running_alone and len(self._jobs) > 1

    async def _wait_without_claim(self, job: Json, token: int, delivery: Delivery) -> None:
        """Waits to be alone. With the claim, that wait would use up the job's `run_for`."""
        self._running_alone = asyncio.current_task()
        await asyncio.shield(self._caller.send(Call(_wire.call("release", job=job, token=token))))
        self._caller.calls.forget_claim(token)
        delivery.ack()
        await self._condition.until(lambda: len(self._jobs) == 1 or not self._is_open)

    async def _run_job(
        self, run: Run, delivery: Delivery, run_for: float | None, slot: Slot, asked_at: float
    ) -> Outcome:
        is_early = not slot.is_taken

        def revoke(reason: str | None) -> None:
            if reason == RECALLED:
                if not slot.is_taken:
                    run._revoke(stop=True)
            elif reason is None:
                run._revoke(stop=False)
                # It shows that this process lives, so the run counts as no crash.
                self._caller.calls.release(run.key, run.token)
            elif not run._is_stopped:
                log.warning("%r was revoked: %s", run, reason, extra={"key": run.key})
                self._handler.interrupt(run)
            self._condition.notify()

        self._runs.add(run)
        self._caller.watch(run.token, revoke)
        loop = asyncio.get_running_loop()
        timers = [loop.call_later(_EARLY_ACK_SECONDS, delivery.ack)]
        if run_for is not None:
            # The coordinator's revocation does not reach a caller that has reconnected.
            timers.append(loop.call_later(run_for + _GRACE_SECONDS, revoke, "run_for"))
        try:
            if is_early and not (
                await slot.take(_BEGIN_SECONDS) and self._slots.paused_at < asked_at
            ):
                self._slots.rest()
                return Outcome.released()
            if not await self._wait_until_alone(run):
                return Outcome.released()
            began = time.monotonic()
            outcome = await self._handler.begin(run)
            self._slots.note_run(time.monotonic() - began)
            return outcome
        finally:
            for timer in timers:
                timer.cancel()
            self._caller.unwatch(run.token)
            self._runs.remove(run)

    async def _wait_until_alone(self, run: Run) -> bool:
        def is_wanted() -> bool:
            return self._is_open and not run.revoked.is_set()

        if run.crashes >= _CRASHES_TO_RUN_ALONE:
            # Two such jobs must not wait together: a crash by one would count against both.
            if self._running_alone not in (None, asyncio.current_task()):
                return False
            self._running_alone = asyncio.current_task()
            await self._condition.until(lambda: len(self._jobs) == 1 or not is_wanted())
        return is_wanted()
