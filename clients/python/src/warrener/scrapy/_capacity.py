"""Has a process take as many requests as its downloader can send, and give back the others.

A claimed request that waited in the downloader would go out in spite of a pause, too soon after
another process's, and would keep the requests to other hosts waiting.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from scrapy import Request, signals
from scrapy.core.downloader import Slot
from scrapy.crawler import Crawler
from scrapy.utils.httpobj import urlparse_cached

from ._limits import Limits
from ._page import Page

# The longest that a claimed request may wait for room in the downloader.
_WAIT_SECONDS = 0.25
_SHORTEST_WAIT_SECONDS = 0.05
# Scrapy has no signal for the end of a delay, of a pause, or of a backlog of responses.
_POLL_SECONDS = 0.02
# Pages that wait for a busy host leave room for this many more, so that other hosts are reached.
_WAITERS_PER_DOWNLOAD = 2
# By then the coordinator has paused a throttled host, and its earlier answers have arrived.
_THROTTLE_SECONDS = 1
# Where the coordinator keeps a delay, the downloader keeps only this much of it. Were both to keep
# all of it, one late request would make every later one wait here.
_LOCAL_SHARE_OF_DELAY = 0.8


class Capacity:
    def __init__(
        self, crawler: Crawler, limits: Limits, concurrency: int, on_limit: Callable[[int], None]
    ) -> None:
        """`on_limit` is told how many pages the process should have in hand, as that changes."""
        self._crawler, self._limits, self._concurrency = crawler, limits, concurrency
        self._on_limit, self._limit = on_limit, -1
        self.in_hand = 0
        self._waiters: dict[Page, asyncio.Future[bool]] = {}
        # It falls while pages only wait and go back, which costs the coordinator a claim each.
        self._most_waiters: float = _WAITERS_PER_DOWNLOAD * concurrency
        # The download slot of each request that is reserved, or in the downloader.
        self._slots: dict[Request, str] = {}
        self._per_slot: Counter[str] = Counter()
        self._reserved: dict[Request, Page] = {}
        self._throttled_until: dict[str | None, float] = {}
        self._recent_ends: deque[float] = deque(maxlen=concurrency)
        self._poll: asyncio.TimerHandle | None = None
        self._is_closed = False
        crawler.signals.connect(self._on_reached, signals.request_reached_downloader)
        crawler.signals.connect(self._on_left, signals.request_left_downloader)
        # A response from the cache never reaches the downloader.
        crawler.signals.connect(self._vacate, signals.response_received)
        self._dispatch()

    @contextlib.contextmanager
    def holding(self, page: Page) -> Iterator[None]:
        self.in_hand += 1
        try:
            yield
        finally:
            self.in_hand -= 1
            self._answer(page, False)
            self._vacate(page.request)

    def deadline(self, page: Page, claimed_at: float) -> float:
        """When the page must go back if it has not been sent."""
        if not (delay := self._limits.delay(page.lane)):
            return time.monotonic() + _WAIT_SECONDS
        # From its claim on, the delay runs until another process may send the host's next request.
        spare = delay * (1 - _LOCAL_SHARE_OF_DELAY)
        return claimed_at + min(max(spare, _SHORTEST_WAIT_SECONDS), _WAIT_SECONDS)

    async def reserve(self, page: Page, deadline: float) -> bool:
        """Waits until the page's request can be sent. False if that takes too long."""
        if self._is_closed or (seconds := deadline - time.monotonic()) < 0:
            return False
        waiter: asyncio.Future[bool] = asyncio.Future()
        self._waiters[page] = waiter
        self._dispatch()
        if waiter.done():
            self._most_waiters = _WAITERS_PER_DOWNLOAD * self._concurrency
            return waiter.result()
        timer = waiter.get_loop().call_later(seconds, self._answer, page, False)
        try:
            if not (is_reserved := await waiter):
                self._most_waiters = max(self._most_waiters - 0.5, 1)
            return is_reserved and not self._is_throttled(page.lane)
        finally:
            timer.cancel()

    def throttle(self, lane: str | None) -> None:
        now = time.monotonic()
        lasting = {lane: until for lane, until in self._throttled_until.items() if until > now}
        self._throttled_until = lasting | {lane: now + _THROTTLE_SECONDS}

    def close(self) -> None:
        self._is_closed = True
        for page in list(self._waiters):
            self._answer(page, False)

    def _is_throttled(self, lane: str | None) -> bool:
        return time.monotonic() < self._throttled_until.get(lane, -math.inf)

    def _free(self) -> int:
        """How many more requests can be sent now, to whatever hosts."""
        engine = self._crawler.engine
        if self._is_closed or not engine.running or engine.paused:
            return 0
        if engine.needs_backout() and not engine.downloader.needs_backout():
            return 0
        # A claim takes a round trip, so the next ones are made while downloads are ending quickly.
        while self._recent_ends and self._recent_ends[0] < time.monotonic() - _WAIT_SECONDS:
            self._recent_ends.popleft()
        # Claimed ahead, a request could go out too close to its host's next one.
        ahead = 0 if self._limits.has_delays() else len(self._recent_ends)
        return max(self._concurrency + ahead - len(self._slots), 0)

    def _answer(self, page: Page, is_reserved: bool) -> None:
        if (waiter := self._waiters.pop(page, None)) and not waiter.done():
            waiter.set_result(is_reserved)

    def _dispatch(self) -> None:
        free = self._free()
        for page in list(self._waiters):
            if not free:
                break
            name, slot = self._download_slot(page.request)
            if self._has_room(page, name, slot):
                self._reserved[page.request] = page
                self._occupy(page.request, name)
                self._answer(page, True)
                free -= 1
        limit = self.in_hand + min(free, max(int(self._most_waiters) - len(self._waiters), 0))
        if limit != self._limit:
            self._limit = limit
            self._on_limit(limit)
        if (self._waiters or not free) and not (self._poll or self._is_closed):
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._on_poll)

    def _on_poll(self) -> None:
        self._poll = None
        self._dispatch()

    def _download_slot(self, request: Request) -> tuple[str, Slot]:
        """Until the downloader has made the request's slot, one request at a time may go to it."""
        downloader = self._crawler.engine.downloader
        name = downloader.get_slot_key(request)
        return name, downloader.slots.get(name) or Slot(concurrency=1, delay=0)

    def _has_room(self, page: Page, name: str, slot: Slot) -> bool:
        if self._per_slot[name] >= slot.concurrency or self._is_throttled(page.lane):
            return False
        if not slot.delay:
            return True
        if self._per_slot[name] > len(slot.transferring):
            return False  # Another request is about to take the slot's next turn.
        is_due = time.monotonic() >= slot.lastseen + slot.delay
        return is_due or self._coordinator_keeps_delay(page, name, slot)

    def _coordinator_keeps_delay(self, page: Page, name: str, slot: Slot) -> bool:
        """Not so if AutoThrottle has raised the delay, or the spider chose the slot."""
        is_hosts_slot = name == urlparse_cached(page.request).hostname
        return is_hosts_slot and slot.delay <= self._limits.delay(page.lane)

    def _occupy(self, request: Request, name: str) -> None:
        if request not in self._slots:
            self._slots[request] = name
            self._per_slot[name] += 1

    def _on_reached(self, request: Request) -> None:
        name, slot = self._download_slot(request)
        self._occupy(request, name)
        if (page := self._reserved.get(request)) and slot.delay and not slot.queue:
            # The request has had its wait. Cancels the slot's timer, and any random extra.
            slot.close()
            slot.jitter = 0
            if self._coordinator_keeps_delay(page, name, slot):
                slot.lastseen -= slot.delay * (1 - _LOCAL_SHARE_OF_DELAY)

    def _on_left(self, request: Request) -> None:
        self._recent_ends.append(time.monotonic())
        self._vacate(request)

    def _vacate(self, request: Request) -> None:
        self._reserved.pop(request, None)
        if (name := self._slots.pop(request, None)) is not None:
            self._per_slot[name] -= 1
            if not self._per_slot[name]:
                del self._per_slot[name]
        self._dispatch()
