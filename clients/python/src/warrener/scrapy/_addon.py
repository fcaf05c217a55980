"""The add-on, which installs the scheduler and refuses settings that it cannot honour."""

import hashlib
import logging
import re
from typing import Self

from scrapy import Request
from scrapy.commands import bench, check, fetch, parse, shell
from scrapy.crawler import Crawler
from scrapy.dupefilters import BaseDupeFilter, RFPDupeFilter
from scrapy.http import Response
from scrapy.settings import SETTINGS_PRIORITIES, BaseSettings
from scrapy.utils.misc import load_object
from scrapy.utils.project import get_project_settings

from . import _engine
from ._scheduler import ARGUMENTS_SETTING, Scheduler

# Nearer the downloader than RetryMiddleware (550), so that it sees a 429 first.
_GIVE_BACK_ORDER = 560
# These try a spider out. In a shared crawl they would take its pages, and discard the items.
_TOOLS = (bench.Command, check.Command, fetch.Command, parse.Command, shell.Command)


class Addon:
    """Lets several processes of a spider share one crawl."""

    def update_settings(self, settings: BaseSettings) -> None:
        if isinstance(_engine.command(), _TOOLS):
            # The crawl's own feeds would gain stray items, or be emptied by `overwrite`.
            settings.set("FEEDS", _feeds_of_command_line(settings), priority="cmdline")
            return
        settings.set("SCHEDULER", Scheduler, priority="addon")
        if settings["SCHEDULER"] is not Scheduler:
            raise ValueError("Warrener's add-on brings its own scheduler; unset SCHEDULER")
        if load_object(settings["DUPEFILTER_CLASS"]) not in (RFPDupeFilter, BaseDupeFilter):
            raise ValueError(
                "a DUPEFILTER_CLASS would see only one process's requests; unset it, "
                "and say which requests are the same in a REQUEST_FINGERPRINTER_CLASS"
            )
        settings.set(ARGUMENTS_SETTING, _digest(_engine.spider_arguments()), priority="addon")
        settings["DOWNLOADER_MIDDLEWARES"].setdefault(GiveBack, _GIVE_BACK_ORDER)
        # Scrapy logs at DEBUG unless told otherwise, where aiormq logs every frame.
        logging.getLogger("aiormq").setLevel(logging.WARNING)


def _feeds_of_command_line(settings: BaseSettings) -> dict[str, object]:
    if settings.getpriority("FEEDS") != SETTINGS_PRIORITIES["cmdline"]:
        return {}
    # Scrapy adds the project's feeds to those that `-o` names.
    projects = get_project_settings().getdict("FEEDS")
    return {uri: feed for uri, feed in settings.getdict("FEEDS").items() if uri not in projects}


def _digest(arguments: object) -> str | None:
    if arguments is None:
        return None
    return hashlib.sha256(_describe(arguments).encode(errors="backslashreplace")).hexdigest()[:12]


def _describe(value: object) -> str:
    """Like `repr`, but the same in every process."""
    match value:
        case dict():
            return _describe({_describe(item) for item in value.items()})
        case set() | frozenset():
            return repr(sorted(map(_describe, value)))
        case list() | tuple():
            return repr([_describe(item) for item in value])
    return re.sub(r" at 0x[0-9a-f]+>", ">", repr(value))


class GiveBack:
    """A downloader middleware. A request that it returns goes to the scheduler, not the spider."""

    def __init__(self, crawler: Crawler) -> None:
        self._crawler = crawler

    @classmethod
    def from_crawler(cls, crawler: Crawler) -> Self:
        return cls(crawler)

    def process_request(self, request: Request) -> Request | None:
        return request if self._is_given_back(request) else None

    def process_response(self, request: Request, response: Response) -> Request | Response:
        return request if self._is_given_back(request) else response

    def _is_given_back(self, request: Request) -> bool:
        scheduler = self._crawler.engine.scheduler
        return isinstance(scheduler, Scheduler) and scheduler.is_given_back(request)
