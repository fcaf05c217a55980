"""An ordinary spider, which knows nothing of Warrener."""

import json
import os
import time
from pathlib import Path
from typing import ClassVar

import scrapy
from scrapy.exceptions import DropItem
from scrapy.http import HtmlResponse


class Unbuffered:
    def process_item(self, item):
        if item["url"].endswith("/unstorable.html"):
            raise OSError("the database is down")
        if item["url"].endswith("/unwanted.html"):
            raise DropItem("unwanted")
        os.write(1, f"{json.dumps(item, skipkeys=True)}\n".encode())
        return item


class Site(scrapy.Spider):
    name = Path(__file__).stem
    allowed_domains = ("127.0.0.1",)
    custom_settings: ClassVar = {"ITEM_PIPELINES": {Unbuffered: 0}, "TELNETCONSOLE_ENABLED": False}

    def __init__(self, start, **options):
        super().__init__(start_urls=start.split(), **options)

    def parse(self, response, via=None):
        item = {"url": response.url, "via": via, "process": os.getpid()}
        # So that processes would not choose the same columns.
        yield dict(reversed(item.items())) if self.settings["USER_AGENT"] == "second" else item
        if response.url.endswith("/blocking.html"):
            (marker := Path(self.settings["LOG_FILE"]).with_name("blocked")).touch()
            while marker.exists():
                time.sleep(0.02)
        if response.url.endswith("/unexportable.html"):
            yield {"url": response.url, "via": via, "key": {(1, 2): 3}}
        if response.url.endswith("/unparsable.html"):
            raise ValueError("no such element")
        if not isinstance(response, HtmlResponse):
            return
        for link in response.css("a[href]"):
            url = response.urljoin(link.attrib["href"])
            if not url.startswith("http://127.0.0.1:"):
                continue
            if url.endswith("/form.html"):
                yield scrapy.FormRequest(url, formdata={"q": "ž"}, cb_kwargs={"via": "form"})
            elif url.endswith("/local.html"):
                yield scrapy.Request(url, lambda response: self.parse(response, "lambda"))
            elif url.endswith("/local-unstorable"):
                yield scrapy.Request(
                    response.urljoin("/local/unstorable.html"),
                    lambda response: self.parse(response),
                )
            else:
                yield scrapy.Request(url)
