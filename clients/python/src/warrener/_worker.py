"""The worker, and its two ways to stop."""

import asyncio
import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator

from ._client import Client
from ._errors import Error
from ._handler import Handler
from ._run import Run
from ._runtime import Runtime

MOST_CONCURRENCY = 10_000


class Worker:
    """Runs the jobs of one kind of worker."""

    def __init__(
        self,
        client: Client,
        worker: str = "default",
        *,
        concurrency: int = 1,
        queue: str | None = None,
        close_for: float = 25,
        signals: bool = True,
    ) -> None:
        """
        Args:
            worker: The `worker` of the jobs that it takes.
            concurrency: Jobs at once, up to 10,000: tasks for an async handler, else threads.
            queue: A queue of your own to take jobs from, which must exist and match the
                coordinator's `--allow-queue`. Default: it takes them from the coordinator.
            close_for: Seconds that `close` waits for running jobs before it halts. The default is
                a little less than most supervisors allow.
            signals: Whether the first SIGTERM or Ctrl-C closes it, and the second halts it.
        """
        if not 1 <= concurrency <= MOST_CONCURRENCY:
            raise ValueError(f"`concurrency` is from 1 to {MOST_CONCURRENCY:,}")
        self._client, self._worker, self._concurrency = client, worker, concurrency
        self._queue, self._close_for, self._signals = queue, close_for, signals
        self._runtime: Runtime | None = None
        self._is_closed = False
        self._most_in_hand: int | None = None

    async def run(self, handler: Callable[[Run], object]) -> None:
        """Calls `handler`, async or blocking, for each job, until the worker is closed or halted.

        It outlasts the loss of the broker or the coordinator. Cancelling it halts the worker.
        It closes, and raises `Refused`, if `--allow-queue` lacks its `queue`, or a delivery's.
        """
        if self._runtime:
            raise Error("a Worker runs once; make another")
        runner = Handler(handler, self._concurrency, self._client._thread.loop)
        runtime = self._runtime = Runtime(
            self._client, self._worker, self._queue, self._concurrency, runner
        )
        if self._most_in_hand is not None:
            self._limit(self._most_in_hand)
        if self._is_closed:
            return
        with contextlib.closing(runner), _on_signal(self._stop) if self._signals else _NOTHING:
            ended = asyncio.ensure_future(self._client._thread.start(runtime.run(self._close_for)))
            try:
                await asyncio.shield(ended)
            except asyncio.CancelledError:
                self.halt()
                await ended
                raise

    def close(self) -> None:
        """Takes no more jobs, and lets the running ones finish. Safe from any thread."""
        self._is_closed = True
        if self._runtime:
            self._client._thread.soon(self._runtime.close)

    def halt(self) -> None:
        """Cancels the running jobs and gives them back, with no attempt spent."""
        self._is_closed = True
        if self._runtime:
            self._client._thread.soon(self._runtime.halt)

    def _limit(self, count: int) -> None:
        """Takes only as many jobs as leave it with this many in hand, and none early."""
        self._most_in_hand = count
        if self._runtime:
            self._client._thread.soon(functools.partial(self._runtime.limit, count))

    def _stop(self) -> None:
        if self._is_closed:
            self.halt()
        else:
            self.close()


_NOTHING = contextlib.nullcontext()
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# One for each running worker. They share a signal handler, since a process has only one.
_stop_functions: list[Callable[[], None]] = []
_restore = contextlib.ExitStack()


@contextlib.contextmanager
def _on_signal(stop: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _stop_functions:
        # Not the loop's signal handlers, which a handler that blocks the loop would delay.
        for number in _SIGNALS:
            _restore.callback(signal.signal, number, signal.signal(number, _stop_all))
    _stop_functions.append(stop)
    try:
        yield
    finally:
        _stop_functions.remove(stop)
        if not _stop_functions:
            _restore.close()


def _stop_all(*_signal: object) -> None:
    for stop in _stop_functions:
        stop()
