"""The only module that uses private parts of Scrapy, for what it has no public way to do.

So the package allows only the minor version of Scrapy that it is tested with.
"""

import contextvars
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from scrapy import Request
from scrapy.commands import ScrapyCommand
from scrapy.crawler import Crawler
from scrapy.http import Response
from twisted.python.failure import Failure

Result = Request | Response | Failure
"""What the downloader makes of a request. A retry or a redirect is another request."""


def command() -> ScrapyCommand | None:
    """The `scrapy` command that is running, if any. Scrapy tells its components nothing of it."""
    owners = (frame.f_locals.get("self") for frame in _callers() if frame.f_code.co_name == "run")
    return next((owner for owner in owners if isinstance(owner, ScrapyCommand)), None)


def spider_arguments() -> list[object] | None:
    """Scrapy keeps them nowhere but in the call to `Crawler.crawl`, which loads the add-ons."""
    for frame in _callers():
        if frame.f_code.co_qualname in ("Crawler.crawl", "Crawler.crawl_async"):
            arguments = [frame.f_locals["args"], frame.f_locals["kwargs"]]
            return arguments if any(arguments) else None
    return None


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def wake(crawler: Crawler) -> None:
    """Has the engine ask its scheduler for requests now, and not within five seconds."""
    if slot := crawler.engine._slot:
        slot.nextcall.schedule()


def follow_requests(
    crawler: Crawler,
    on_result: Callable[[Request, Result], None],
    on_end: Callable[[Request], None],
) -> None:
    """`on_end` is called once a request's callback, and the pipelines of its items, have ended.

    Those run in a context of their own, and see the context variables that `on_result` sets.
    """
    engine: Any = crawler.engine
    handle_output = engine._handle_downloader_output

    def handle(result: Result, request: Request) -> Any:
        def end(passed_on: object) -> object:
            on_end(request)
            return passed_on

        on_result(request, result)
        return handle_output(result, request).addBoth(end)

    engine._handle_downloader_output = lambda *args: contextvars.copy_context().run(handle, *args)
