"""The thread that a connection lives on, so that no handler can stop its heartbeats."""

import asyncio
import concurrent.futures
import contextlib
import os
import selectors
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, Generic, TypeVar

from ._errors import Closed
from ._log import log

T = TypeVar("T")

CLOSED = "the client is closed; connect a new one"


class Reply(Generic[T]):
    """A call that is on its way. `await` it in async code, or `wait()` for it in blocking code."""

    def __init__(self, future: concurrent.futures.Future[T]) -> None:
        self._future = future
        self._is_awaited = False

    def __await__(self) -> Generator[Any, None, T]:
        self._is_awaited = True
        return asyncio.wrap_future(self._future).__await__()

    def wait(self) -> T:
        """Blocks until the answer comes, or the call's deadline passes."""
        self._is_awaited = True
        try:
            return self._future.result()
        finally:
            self._future.cancel()

    def __del__(self) -> None:
        if not self._is_awaited:
            self._future.add_done_callback(_log_failure)


def _log_failure(future: concurrent.futures.Future[Any]) -> None:
    if not future.cancelled() and (error := future.exception()):
        log.error("a call that nobody waited for has failed: %s", error)


def _selector() -> selectors.BaseSelector:
    """Not epoll, whose state a forked child would share, and could change as it exits."""
    pid = os.getpid()

    # Not at import, which must work even where eventlet has removed the base class.
    class Selector(selectors.PollSelector):
        def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
            ready = super().select(timeout)
            if pid != os.getpid():
                # Under gevent the thread is a greenlet, which a fork copies. The copy must rest.
                threading.Event().wait()
            return ready

    return Selector()


class LoopThread:
    """An event loop on a daemon thread."""

    def __init__(self) -> None:
        if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.already_patched:
            raise RuntimeError(
                "Warrener's client cannot run in a process that eventlet has patched; "
                "use gevent, threads or processes"
            )
        self.loop = asyncio.SelectorEventLoop(_selector())
        self._pid = os.getpid()
        self._stopped = False
        # Reentrant, because the garbage collector may release a claim at any moment.
        self._lock = threading.RLock()
        threading.Thread(target=self._run, name="warrener", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child, in which the thread does not run."""
        return self._pid != os.getpid()

    def start(self, work: Coroutine[Any, Any, T]) -> Reply[T]:
        if self.is_inherited:
            work.close()
            raise Closed("this belongs to the process from before the fork; make the call again")
        with self._lock:
            if not self._stopped:
                return Reply(asyncio.run_coroutine_threadsafe(work, self.loop))
        work.close()
        raise Closed(CLOSED)

    def soon(self, action: Callable[[], object]) -> None:
        """Safe in a signal handler, and does nothing once the thread has ended."""
        soon(self.loop, action)

    def stop(self) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self.soon(self.loop.stop)

    def _run(self) -> None:
        gevent = sys.modules.get("gevent.monkey")
        is_greenlet = gevent and gevent.is_module_patched("threading")
        with _own_running_loop() if is_greenlet else contextlib.nullcontext():
            self._run_loop()

    def _run_loop(self) -> None:
        self.loop.run_forever()
        # Tasks get a second to end by themselves. One that is cancelled may start others.
        for _ in range(3):
            if tasks := asyncio.all_tasks(self.loop):
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=1))
            for task in tasks:
                task.cancel()
        self.loop.run_until_complete(asyncio.sleep(0))
        self.loop.close()


@contextlib.contextmanager
def _own_running_loop() -> Iterator[None]:
    """Hides this greenlet's loop from the others, and theirs from it.

    asyncio keeps one running loop for a thread, so Django would take every greenlet for async code.
    A real thread is no way out: gevent's locks can fail to wake a greenlet of another thread.
    """
    greenlet = sys.modules["greenlet"]
    own: object = greenlet.getcurrent()
    hidden: asyncio.AbstractEventLoop | None = None

    def swap() -> None:
        nonlocal hidden
        shown, hidden = hidden, asyncio._get_running_loop()
        asyncio._set_running_loop(shown)

    def on_switch(event: str, greenlets: tuple[object, object]) -> None:
        if own in greenlets:
            swap()
        if earlier:
            earlier(event, greenlets)

    swap()
    earlier = greenlet.settrace(on_switch)
    try:
        yield
    finally:
        swap()
        own = None
        if greenlet.gettrace() is on_switch:
            greenlet.settrace(earlier)


def soon(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(action)


class Mailbox:
    """`soon` for many actions. Those that are posted together wake the loop once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._actions: deque[Callable[[], object]] = deque()
        self._is_due = False

    def post(self, action: Callable[[], object]) -> None:
        self._actions.append(action)
        if not self._is_due:
            self._is_due = True
            soon(self._loop, self._run)

    def _run(self) -> None:
        # First, so that an action which is posted meanwhile is never left behind.
        self._is_due = False
        for _ in range(len(self._actions)):
            self._actions.popleft()()
