"""Turns Scrapy's delays and per-domain concurrency into limits for all processes together."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings

from .. import _answers
from .._client import Client

_LONGEST_CRAWL_DELAY_SECONDS = 60
# The coordinator forgets an advisory limit once its lane has been idle for a day.
_RESEND_SECONDS = 3600
_MOST_REMEMBERED = 100_000


def is_set(settings: BaseSettings, name: str) -> bool:
    return (settings.getpriority(name) or 0) > SETTINGS_PRIORITIES["default"]


class Limits:
    def __init__(self, client: Client, settings: BaseSettings) -> None:
        self._client = client
        self._defaults: dict[str, Any] = {"delay": settings.getfloat("DOWNLOAD_DELAY")}
        if is_set(settings, "CONCURRENT_REQUESTS_PER_DOMAIN"):
            self._defaults["concurrency"] = settings.getint("CONCURRENT_REQUESTS_PER_DOMAIN")
        self._by_hostname = settings.getdict("DOWNLOAD_SLOTS")
        self._crawl_delays: dict[str, float] = {}
        self._sent_at: OrderedDict[str, float] = OrderedDict()

    def delay(self, lane: str | None) -> float:
        """The seconds that the coordinator is asked to leave between a lane's requests."""
        if lane is None:
            return 0
        return max(float(self._settings(lane)["delay"]), self._crawl_delays.get(lane, 0))

    def has_delays(self) -> bool:
        own = (slot.get("delay") for slot in self._by_hostname.values())
        return bool(self._defaults["delay"] or self._crawl_delays or any(own))

    def set_crawl_delay(self, lane: str, seconds: float) -> None:
        self._crawl_delays[lane] = min(seconds, _LONGEST_CRAWL_DELAY_SECONDS)
        self._sent_at.pop(lane, None)

    async def send(self, lanes: Iterable[str | None]) -> None:
        """Tells the coordinator the limits of those lanes that it has not been told lately."""
        due = time.monotonic() - _RESEND_SECONDS
        unsent = [lane for lane in set(lanes) if lane and self._sent_at.get(lane, due) <= due]
        if unsent:
            await asyncio.gather(*map(self._send, unsent))

    async def _send(self, lane: str) -> None:
        delay, concurrency = self.delay(lane), self._settings(lane).get("concurrency")
        if delay > 0 or concurrency:
            await self._client._call(
                "limit",
                _answers.nothing,
                lane=lane,
                rate=1 / delay if delay > 0 else None,
                concurrency=concurrency or None,
                advisory=True,
            )
        if delay == self.delay(lane):  # Otherwise robots.txt was read meanwhile.
            self._sent_at[lane] = time.monotonic()
            if len(self._sent_at) > _MOST_REMEMBERED:
                self._sent_at.popitem(last=False)

    def _settings(self, lane: str) -> dict[str, Any]:
        if not self._by_hostname:
            return self._defaults
        return self._defaults | dict(self._by_hostname.get(urlsplit(f"//{lane}").hostname, {}))
