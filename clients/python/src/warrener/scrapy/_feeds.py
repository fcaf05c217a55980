"""Keeps the items in feed exports safe from a killed process, a power cut and a restart."""

import asyncio
import contextlib
import fcntl
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from scrapy import Spider, exporters, signals
from scrapy.crawler import Crawler
from scrapy.extensions.feedexport import FeedExporter, FeedSlot, FileFeedStorage, StdoutFeedStorage

from .._log import origin
from ._columns import Columns

# A file in one of these formats is complete after each item, and can be appended to.
_ITEM_BY_ITEM = (
    exporters.JsonLinesItemExporter,
    exporters.CsvItemExporter,
    exporters.MarshalItemExporter,
    exporters.PickleItemExporter,
    exporters.PprintItemExporter,
)


def check(crawler: Crawler) -> None:
    """Refuses a feed from which a killed process would lose the items of pages that are done."""
    if not (exporter := crawler.get_extension(FeedExporter)):
        return
    for uri, options in exporter.feeds.items():
        storage: type = exporter.storages.get(urlparse(uri).scheme, FileFeedStorage)
        if not issubclass(storage, FileFeedStorage | StdoutFeedStorage):
            cause = "is stored only when it is closed"
        elif options.get("postprocessing"):
            cause = "is post-processed, and so complete only when it is closed"
        elif not issubclass(exporter.exporters[options["format"]], _ITEM_BY_ITEM):
            cause = f"is in the format `{options['format']}`, and so valid only when it is closed"
        else:
            continue
        raise ValueError(
            f"the feed {origin(uri) or uri} {cause}. A process that is killed would lose its "
            "items, and their pages would not be fetched again. Write JSON Lines or CSV to a local "
            "file, as with `-o items.jsonl`, and convert, compress or upload it after the crawl"
        )


class Feeds:
    def __init__(
        self, crawler: Crawler, began: float, on_error: Callable[[Exception], None]
    ) -> None:
        self._began, self._on_error = began, on_error
        self._unsynced: set[Path] = set()
        self._written = self._synced = 0
        self._columns: weakref.WeakKeyDictionary[FeedSlot, Columns] = weakref.WeakKeyDictionary()
        self._syncing = asyncio.Lock()
        if exporter := crawler.get_extension(FeedExporter):
            self._exporter = exporter
            # Scrapy would only log an error of the exporter's, and the page would count as done.
            crawler.signals.disconnect(exporter.item_scraped, signals.item_scraped)
            crawler.signals.connect(self._export, signals.item_scraped)
            crawler.signals.connect(self._keep_this_crawls_items, signals.spider_opened)

    async def sync(self) -> None:
        """Waits until every item that has been exported so far is on disk."""
        written = self._written
        async with self._syncing:
            if self._synced < written:
                written, paths, self._unsynced = self._written, self._unsynced, set()
                try:
                    await asyncio.to_thread(_sync, paths)
                except BaseException:
                    self._unsynced |= paths
                    raise
                self._synced = written

    def _export(self, item: Any, spider: Spider) -> None:
        # A full batch is replaced during the export, so these are noted first.
        slots = [slot for slot in self._exporter.slots if slot.filter.accepts(item)]
        try:
            self._keep_this_crawls_items()
            with contextlib.ExitStack() as locks:
                for slot in slots:
                    self._match_columns(slot, item, locks)
                self._exporter.item_scraped(item, spider)
                for slot in slots:
                    if slot.file:
                        slot.file.flush()
                        if isinstance(slot.storage, FileFeedStorage):
                            self._unsynced.add(Path(slot.storage.path))
                            self._written += 1
        except Exception as error:
            self._on_error(error)
            raise

    def _match_columns(self, slot: FeedSlot, item: Any, locks: contextlib.ExitStack) -> None:
        """A file is locked for a process's first item, so that only one writes a header."""
        if not slot.itemcount and isinstance(slot.storage, FileFeedStorage):
            locks.enter_context(_locked(path := Path(slot.storage.path)))
            slot.start_exporting()
            csv = slot.exporter if isinstance(slot.exporter, exporters.CsvItemExporter) else None
            if csv and csv.include_headers_line and path.stat().st_size:
                self._columns[slot] = Columns(csv, path)
        if columns := self._columns.get(slot):
            columns.check(item)

    def _keep_this_crawls_items(self) -> None:
        """Makes `overwrite` empty a file only if it was last written before the crawl began."""
        for slot in self._exporter.slots:
            if isinstance(slot.storage, FileFeedStorage) and slot.storage.write_mode == "wb":
                if (path := Path(slot.storage.path)).is_file():
                    with _locked(path):
                        if path.stat().st_mtime < self._began:
                            os.truncate(path, 0)
                slot.storage.write_mode = "ab"


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _sync(paths: set[Path]) -> None:
    for path in filter(Path.is_file, paths):
        with path.open("ab") as file:
            os.fsync(file.fileno())
