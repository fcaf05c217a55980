"""Lets a process claim a request only when its downloader can send it at once.

A claimed request that waited in the downloader would go out in spite of a pause, too soon after
another process's, and would keep the requests to other hosts waiting.
"""

import asyncio
import time
from collections import Counter, deque

from scrapy import Request, signals
from scrapy.core.downloader import Slot
from scrapy.crawler import Crawler
from scrapy.utils.httpobj import urlparse_cached

from ._limits import Limits
from ._page import Page

CLAIM_AHEAD_SECONDS = 0.25
"""The longest that a claimed request may wait for one of the `CONCURRENT_REQUESTS` to end."""

# Scrapy has no signal for the end of a delay, of a pause, or of a backlog of responses.
_POLL_SECONDS = 0.02
_LONGEST_WAIT_SECONDS = 2
# Where the coordinator keeps a delay, the downloader keeps only this much of it. Were both to keep
# all of it, one late request would make every later one wait here.
_LOCAL_SHARE_OF_DELAY = 0.8


class Capacity:
    def __init__(self, crawler: Crawler, limits: Limits, concurrency: int) -> None:
        self._crawler, self._limits, self._concurrency = crawler, limits, concurrency
        self._waiters: dict[Page, asyncio.Future[bool]] = {}
        # The download slot of each request that is reserved, or in the downloader.
        self._slots: dict[Request, str] = {}
        self._per_slot: Counter[str] = Counter()
        self._reserved: dict[Request, Page] = {}
        self._throttled: set[Page] = set()
        self._recent_ends: deque[float] = deque(maxlen=concurrency)
        self._poll: asyncio.TimerHandle | None = None
        self._is_closed = False
        crawler.signals.connect(self._on_reached, signals.request_reached_downloader)
        crawler.signals.connect(self._on_left, signals.request_left_downloader)
        # A response from the cache never reaches the downloader.
        crawler.signals.connect(self._vacate, signals.response_received)

    def is_full(self) -> bool:
        """Whether no request can be sent now, to whatever host."""
        engine = self._crawler.engine
        if self._is_closed or not engine.running or engine.paused:
            return True
        if engine.needs_backout() and not engine.downloader.needs_backout():
            return True
        # A claim takes a round trip, so the next ones are made while downloads are ending quickly.
        while self._recent_ends and self._recent_ends[0] < time.monotonic() - CLAIM_AHEAD_SECONDS:
            self._recent_ends.popleft()
        return len(self._slots) >= self._concurrency + len(self._recent_ends)

    async def reserve(self, page: Page) -> bool:
        """Waits until the page's request can be sent. False if that takes too long."""
        if self._is_closed:
            return False
        waiter: asyncio.Future[bool] = asyncio.Future()
        self._waiters[page] = waiter
        timer = waiter.get_loop().call_later(_LONGEST_WAIT_SECONDS, self._answer, page, False)
        self._dispatch()
        try:
            return await waiter
        except asyncio.CancelledError:
            self.free(page)
            raise
        finally:
            timer.cancel()

    def throttle(self, page: Page) -> None:
        """Stops the page's host until `free`, by when the coordinator has paused it."""
        self._throttled.add(page)

    def is_throttled(self, lane: str | None) -> bool:
        return any(page.lane == lane for page in self._throttled)

    def free(self, page: Page) -> None:
        """For a page that has been reported, or was not claimed after all."""
        self._answer(page, False)
        self._throttled.discard(page)
        self._vacate(page.request)

    def close(self) -> None:
        self._is_closed = True
        for page in list(self._waiters):
            self._answer(page, False)

    def _answer(self, page: Page, is_reserved: bool) -> None:
        if (waiter := self._waiters.pop(page, None)) and not waiter.done():
            waiter.set_result(is_reserved)

    def _dispatch(self) -> None:
        is_full = self.is_full()
        for page in list(self._waiters):
            if is_full:
                break
            name, slot = self._download_slot(page.request)
            if self._has_room(page, name, slot):
                self._reserved[page.request] = page
                self._occupy(page.request, name)
                self._answer(page, True)
                is_full = self.is_full()
        if self._waiters and not self._poll:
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
        if self._per_slot[name] >= slot.concurrency or self.is_throttled(page.lane):
            return False
        if self._limits.delay(page.lane) and len(self._slots) >= self._concurrency:
            return False  # Claimed ahead, it could go out too close to its host's next request.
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
