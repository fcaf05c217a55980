"""One `Worker.run`: keeps its slots supplied with jobs, and ends in order."""

import asyncio
import contextlib
import os
import socket

from . import _wire
from ._calls import Call
from ._client import Client
from ._consumer import Consumer
from ._errors import Error, NoCoordinator, Unreachable
from ._handler import Handler
from ._log import log
from ._refusals import Refused
from ._slots import GRACE_SECONDS, Slots
from ._taker import Taker

_RETRY_SECONDS = 0.25
_HELLO_SECONDS = 10


class Runtime:
    """Its methods run on the client's thread."""

    def __init__(
        self, client: Client, worker: str, own_queue: str | None, concurrency: int, handler: Handler
    ) -> None:
        self._caller, self._worker, self._handler = client._caller, worker, handler
        self._slots = Slots(self._caller, handler, concurrency)
        self._source = (
            Taker(client, worker, self._slots)
            if own_queue is None
            else Consumer(client, worker, own_queue, self._slots)
        )
        self._is_opening = True
        self._is_halted = False

    def close(self) -> None:
        self._slots.close()

    def halt(self) -> None:
        if not self._is_halted:
            self._is_halted = True
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._handler.give_up)
        self._slots.close()
        self._slots.interrupt()

    def limit(self, count: int) -> None:
        """Takes only as many jobs as leave it with this many in hand."""
        assert isinstance(self._source, Taker)
        self._source.limit = count
        self._slots.changed.notify()

    async def run(self, close_for: float) -> None:
        slots = self._slots
        intake = asyncio.create_task(self._keep_getting_jobs())
        greeter = asyncio.create_task(self._keep_saying_hello())
        intake.add_done_callback(lambda _: self.halt() if slots.is_open else slots.changed.notify())

        def has_ended() -> bool:
            return intake.done() and slots.is_idle()

        try:
            await slots.changed.until(lambda: not slots.is_open)
            if self._is_opening:
                intake.cancel()
            await slots.changed.until(lambda: has_ended() or self._is_halted, close_for)
            self.halt()
            await slots.changed.until(has_ended, 2 * GRACE_SECONDS)
        finally:
            self.halt()
            intake.cancel()
            greeter.cancel()
        await asyncio.wait([intake])
        if not intake.cancelled():
            intake.result()

    async def _keep_getting_jobs(self) -> None:
        while self._slots.is_open:
            try:
                self._is_opening = True
                await self._source.open()
                self._is_opening = False
                await self._source.run()
            except (Unreachable, NoCoordinator) as error:
                log.warning("worker `%s` takes no jobs for now: %s", self._worker, error)
                await self._slots.changed.until(lambda: not self._slots.is_open, _RETRY_SECONDS)
            except Refused as refusal:
                if str(refusal).startswith("unknown op"):
                    cure = "upgrade the coordinators first"
                    raise Error(f"the coordinator is older than this worker; {cure}") from None
                raise

    async def _keep_saying_hello(self) -> None:
        """So that operators see this process, even while it is idle."""
        process = f"{socket.gethostname()}:{os.getpid()}"
        hello = _wire.call(
            "hello", worker=self._worker, process=process, concurrency=self._slots.count
        )
        while True:
            with contextlib.suppress(Error):
                await self._caller.send(Call(hello, self._caller.deadline()))
            await asyncio.sleep(_HELLO_SECONDS)
