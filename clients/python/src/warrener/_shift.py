"""One `Worker.run`: takes deliveries, asks whether each may run, runs it, reports, and acks."""

import asyncio
import itertools
import math
import time
from collections import deque

from . import _wire
from ._amqp import Channel, Delivery, Lost
from ._calls import Call
from ._client import Client
from ._errors import Error, NoCoordinator, Refused, Unreachable
from ._handler import Handler
from ._run import Outcome, Run
from ._thread import Changes, log
from ._wire import Fields, Json

# Until the ack, a crash is mended by the broker at once; after it, by a spare copy in a second.
_EARLY_ACK_SECONDS = 10
# A delivery that has waited this long for a place goes back, for a worker that has one.
_HOARDING_SECONDS = 1
_RETRY_SECONDS = 1
_GRACE_SECONDS = 3
_CRASHES_OF_A_SUSPECT = 2


class Shift:
    """Lives on the client's thread."""

    def __init__(self, client: Client, worker: str, concurrency: int, handler: Handler) -> None:
        self._client, self._caller, self._handler = client, client._caller, handler
        self._worker, self._concurrency = worker, concurrency
        self._is_open = True
        self._halted = client._thread.loop.create_future()
        self._changes = Changes()
        self._queue = ""
        self._consumers = itertools.count(1)
        self._waiting: deque[Delivery] = deque()
        self._jobs: set[asyncio.Task[None]] = set()
        self._starts: set[Call] = set()
        self._runs: set[Run] = set()
        # A job that has outlived several workers runs alone, so that it takes no other with it.
        self._suspect: asyncio.Task[None] | None = None
        self._channel: Channel | None = None

    def close(self) -> None:
        self._is_open = False
        for start in self._starts:
            start.deadline = min(start.deadline, time.monotonic() + _GRACE_SECONDS)
        self._changes.notify()

    def halt(self) -> None:
        if not self._halted.done():
            self._halted.set_result(None)
        self.close()
        for run in self._runs:
            self._handler.interrupt(run)

    async def run(self, close_for: float) -> None:
        intake = asyncio.create_task(self._take())
        intake.add_done_callback(lambda _: self.halt() if self._is_open else None)
        try:
            await self._changes.until(lambda: not self._is_open)
            if not self._channel:
                intake.cancel()
            await self._changes.until(lambda: not self._jobs or self._halted.done(), close_for)
            self.halt()
            await self._changes.until(lambda: not self._jobs, 2 * _GRACE_SECONDS)
            await asyncio.wait([intake], timeout=_GRACE_SECONDS)
        finally:
            self.halt()
            for task in [intake, *self._jobs]:
                task.cancel()
        if self._channel:
            await self._channel.close()
        if intake.done() and not intake.cancelled():
            intake.result()

    def _has_room(self) -> bool:
        return self._is_open and not self._suspect and len(self._jobs) < self._concurrency

    async def _take(self) -> None:
        while self._is_open:
            try:
                connection = await self._caller.connection()
                declare = Call(_wire.call("declare", worker=self._worker), self._caller.deadline())
                self._queue = (await self._caller.send(declare))["queue"]
                self._channel = await connection.channel(self._changes.notify)
                await self._consume(self._channel)
            except (Unreachable, NoCoordinator) as error:
                log.warning("worker `%s` takes no jobs for now: %s", self._worker, error)
                self._waiting.clear()
                channel, self._channel = self._channel, None
                if channel:
                    await channel.close()
                await self._changes.until(lambda: not self._is_open, _RETRY_SECONDS / 4)

    async def _consume(self, channel: Channel) -> None:
        """Consumes whenever there is room, until the shift closes or the channel ends."""

        def is_over() -> bool:
            return not self._is_open or channel.cause is not None

        while not is_over():
            tag = f"{self._worker} ({self._concurrency} at once) #{next(self._consumers)}"
            await channel.consume(self._queue, tag, self._receive, self._concurrency)
            while not is_over():
                await self._changes.until(lambda: self._waiting or is_over())
                if not await self._changes.until(
                    lambda: not self._waiting or is_over(), _HOARDING_SECONDS
                ):
                    break
            if not channel.cause:
                await channel.cancel(tag)
            while self._waiting:
                await self._waiting.popleft().reject(requeue=True)
            await self._changes.until(lambda: self._has_room() or is_over())
        if channel.cause:
            raise channel.cause

    def _receive(self, delivery: Delivery) -> None:
        self._waiting.append(delivery)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting and self._has_room():
            task = asyncio.create_task(self._handle(self._waiting.popleft()))
            self._jobs.add(task)
            task.add_done_callback(self._leave)
        self._changes.notify()

    def _leave(self, task: asyncio.Task[None]) -> None:
        self._jobs.remove(task)
        if self._suspect is task:
            self._suspect = None
        self._dispatch()

    async def _handle(self, delivery: Delivery) -> None:
        try:
            job, text = _read(delivery.body, self._queue)
            start = await self._start(text)
            if job.get("run_for") and self._must_wait(start):
                start = await self._start_alone(text, start["token"], delivery)
            if start["status"] == "run":
                run = Run(self._client, job, start)
                outcome = await self._perform(run, delivery, _wire.seconds(job.get("run_for")))
                try:
                    await self._report(_as_reported(job, text, outcome), run, outcome)
                except Refused as refusal:
                    # Without a report that counts, the job would be running for good.
                    await self._report(text, run, Outcome.fail(refusal))
            elif start["status"] not in ("skip", "held"):
                raise ValueError(f"`start` was answered `{start['status']}`; update this client")
        except (ValueError, Refused) as error:
            log.error(
                "setting a delivery aside in `%s.rejected`: %s", self._caller.namespace, error
            )
            await delivery.reject(requeue=False)
        except Error:
            # The connection or the shift has ended. Whoever gets the job next asks again.
            await delivery.reject(requeue=True)
        else:
            await delivery.ack()

    async def _start(self, job: Json) -> Fields:
        while True:
            # Its delivery goes back to the queue if the connection ends, so it must not survive.
            call = Call(_wire.call("start", job=job), claims=job, survives=False)
            self._starts.add(call)
            try:
                return await self._caller.send(call)
            except Refused as refusal:
                if refusal.code != "full":
                    raise
            finally:
                self._starts.remove(call)
            if await self._changes.until(lambda: not self._is_open, _RETRY_SECONDS):
                raise Lost("the worker is closing")

    def _must_wait(self, start: Fields) -> bool:
        is_suspect = start["status"] == "run" and start.get("crashes", 0) >= _CRASHES_OF_A_SUSPECT
        return is_suspect and not self._suspect and len(self._jobs) > 1

    async def _start_alone(self, job: Json, token: int, delivery: Delivery) -> Fields:
        """Waits without the claim, so that the wait does not use up the job's `run_for`."""
        self._suspect = asyncio.current_task()
        await asyncio.shield(self._caller.send(Call(_wire.call("release", job=job, token=token))))
        await delivery.ack()
        await self._changes.until(lambda: len(self._jobs) == 1 or not self._is_open)
        return await self._start(job)

    async def _perform(self, run: Run, delivery: Delivery, run_for: float | None) -> Outcome:
        def revoke(reason: str) -> None:
            if run.revoked.is_set():
                return
            log.warning("%r was revoked: %s", run, reason, extra={"key": run.key})
            self._handler.interrupt(run)
            self._changes.notify()

        self._runs.add(run)
        self._caller.watch(run.token, revoke)
        early_ack = asyncio.create_task(_ack_early(delivery))
        # The coordinator's revocation does not reach a caller that has reconnected.
        overdue = math.inf if run_for is None else run_for + _GRACE_SECONDS
        timer = asyncio.get_running_loop().call_later(overdue, revoke, "run_for")
        try:
            if not await self._admit(run):
                return Outcome.released()
            return await self._outcome(self._handler.begin(run))
        finally:
            timer.cancel()
            early_ack.cancel()
            self._caller.unwatch(run.token)
            self._runs.remove(run)

    async def _admit(self, run: Run) -> bool:
        def is_wanted() -> bool:
            return self._is_open and not run.revoked.is_set()

        if run.crashes >= _CRASHES_OF_A_SUSPECT:
            # A second suspect must not even wait here: the first would cost it another crash.
            if self._suspect not in (None, asyncio.current_task()):
                return False
            self._suspect = asyncio.current_task()
            await self._changes.until(lambda: len(self._jobs) == 1 or not is_wanted())
        return is_wanted()

    async def _outcome(self, ended: asyncio.Future[Outcome]) -> Outcome:
        """Once the shift halts, a handler gets a moment to stop before its job goes back."""
        await asyncio.wait([ended, self._halted], return_when=asyncio.FIRST_COMPLETED)
        if not ended.done():
            await asyncio.wait([ended], timeout=_GRACE_SECONDS)
        return ended.result() if ended.done() else Outcome.released()

    async def _report(self, job: Json, run: Run, outcome: Outcome) -> None:
        """Outlasts reconnects and elections: only closing the client gives up on it."""
        text = _wire.call(outcome._op, job=job, token=run.token, **outcome._fields)
        answer = await asyncio.shield(self._caller.send(Call(text)))
        if answer["status"] == "stale" and not run.revoked.is_set():
            log.warning("%r was taken over; its report is ignored", run, extra={"key": run.key})


async def _ack_early(delivery: Delivery) -> None:
    await asyncio.sleep(_EARLY_ACK_SECONDS)
    await asyncio.shield(delivery.ack())


def _as_reported(job: Fields, text: Json, outcome: Outcome) -> Json:
    if outcome._fresh_for is None:
        return text
    # All that `done` reads of a job. The rest might not survive being written again.
    names = {name: job.get(name) for name in ("url", "worker", "processor", "exact", "ticket")}
    return _wire.extend(b'{"fresh_for":%s}' % outcome._fresh_for, **names)


def _read(body: bytes, queue: str) -> tuple[Fields, Json]:
    """The job, and its text as the coordinator must get it back."""
    job = _wire.decode(body)
    if not isinstance(job, dict) or not isinstance(job.get("url"), str):
        raise ValueError("a job is a JSON object with a `url`")
    match job.get("flow"):
        case None | {"id": str(), "total": int(), "done": int(), "dead": int()}:
            pass
        case _:
            raise ValueError("only the coordinator may add `flow` to a job")
    if "ticket" in job or "queue" in job:
        return job, Json(body)
    return job, _wire.extend(body, queue=queue)
