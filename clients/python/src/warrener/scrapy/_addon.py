"""What Scrapy's settings name."""

import logging
from typing import Self

from scrapy import Request
from scrapy.crawler import Crawler
from scrapy.http import Response
from scrapy.settings import BaseSettings

from ._scheduler import Scheduler

# Nearer the downloader than RetryMiddleware (550), so that it sees a 429 first.
_THROTTLE_ORDER = 560


class Addon:
    """Installs the scheduler, and the downloader middleware that reports a 429."""

    def update_settings(self, settings: BaseSettings) -> None:
        settings.set("SCHEDULER", Scheduler, priority="addon")
        settings["DOWNLOADER_MIDDLEWARES"].setdefault(Throttle, _THROTTLE_ORDER)
        # Scrapy logs at DEBUG unless told otherwise, where these log every frame.
        for name in ("aio_pika", "aiormq"):
            logging.getLogger(name).setLevel(logging.WARNING)


class Throttle:
    """Turns a 429, or a 503 with Retry-After, into a pause of that host for every process."""

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        return cls(crawler)

    def process_response(self, request: Request, response: Response) -> Request | Response:
        retry_after = response.headers.get("Retry-After")
        is_refusal = response.status == 429 or (response.status == 503 and retry_after)
        scheduler = self._crawler.engine.scheduler
        if (
            is_refusal
            and not request.meta.get("dont_retry")
            and isinstance(scheduler, Scheduler)
            and scheduler.throttle(request, retry_after.decode("latin-1") if retry_after else None)
        ):
            # It goes to the scheduler, which knows it, and so reaches no callback or errback.
            return request
        return response
