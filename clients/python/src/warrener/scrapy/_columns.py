"""Gives a CSV file one header, and its columns to every process that adds to the file."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from itemadapter import ItemAdapter
from scrapy.exporters import CsvItemExporter

from .._log import log


class Columns:
    """Makes an exporter that has written nothing yet go on from the header in a file."""

    def __init__(self, exporter: CsvItemExporter, path: Path) -> None:
        with path.open(encoding=exporter.encoding, errors="replace", newline="") as file:
            self._titles = next(csv.reader(file, exporter.csv_writer.dialect), [])
        wanted = exporter.fields_to_export or ()
        titles = wanted if isinstance(wanted, Mapping) else {field: field for field in wanted}
        fields = {title: field for field, title in titles.items()}
        self._path, self._configured, self._has_warned = path, {*fields}, False
        exporter.fields_to_export = [fields.get(title, title) for title in self._titles]
        exporter.include_headers_line = False

    def check(self, item: Any) -> None:
        """Raises if the file was made for other items. As in Scrapy, extra fields are dropped."""
        wanted = self._configured or {*ItemAdapter(item).field_names()}
        if not (missing := wanted.difference(self._titles)):
            return
        cause = f"{self._path} has no column for {sorted(missing, key=str)}"
        if self._configured or missing == wanted:
            raise ValueError(f"{cause}; write a new file, with every field in FEED_EXPORT_FIELDS")
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s, which are dropped; name every field in FEED_EXPORT_FIELDS", cause)
