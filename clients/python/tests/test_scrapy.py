import contextlib
import json
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import scrapy
from scrapy.http import JsonRequest
from scrapy.utils.request import RequestFingerprinter

from support import PATIENCE_SECONDS, eventually, exit_status
from warrener import Job
from warrener.scrapy import _requests

PAGES = 90
# Scrapy does not count a start request as seen, so a link to it is followed once.
START = "/0.html"


class Website(ThreadingHTTPServer):
    """A tree of pages, each also linking to the root. Those in `hanging` wait for `opened`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Page)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.links = {
            f"/{page}.html": ["/0.html", *(f"/{n}.html" for n in range(9 * page + 1, PAGES)[:9])]
            for page in range(PAGES)
        }
        self.statuses, self.visits, self.hanging = {}, [], set()
        self.opened = threading.Event()


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        site.visits.append((self.path, self.headers["User-Agent"], body))
        if self.path in site.hanging:
            site.opened.wait(PATIENCE_SECONDS)
        statuses = site.statuses.get(self.path)
        with contextlib.suppress(OSError):
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Retry-After", "3600")
            self.send_header("Location", "/moved.html")
            self.end_headers()
            links = site.links.get(self.path, [])
            self.wfile.write("".join(f'<a href="{link}">x</a>' for link in links).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with Website() as site:
        threading.Thread(target=site.serve_forever, args=[0.05]).start()
        yield site
        site.opened.set()
        site.shutdown()


def crawl(warren, site, name, **settings):
    settings |= {
        "ADDONS": '{"warrener.scrapy.Addon": 0}',
        "CONCURRENT_REQUESTS": 4,
        "LOG_LEVEL": "WARNING",
        "USER_AGENT": name,
    }
    return warren.spawn(
        *(sys.executable, "-m", "scrapy", "runspider", Path(__file__).with_name("spider.py")),
        *("-a", f"start={site.url}/0.html"),
        *(f"--set={setting}={value}" for setting, value in settings.items()),
        output=warren.folder / "items",
    )


def scraped(warren):
    items = map(json.loads, (warren.folder / "items").read_text().splitlines())
    return {urlsplit(item["url"]).path: item["via"] for item in items}


async def test_three_processes_share_a_crawl_and_a_killed_one_loses_no_page(warren, site):
    # Every process gets stuck with pages in hand, some of which lead to others.
    site.hanging = {f"/{page}.html" for page in range(4, PAGES)}
    names = ["victim", "second", "third"]
    victim = crawl(warren, site, "victim")
    await eventually(lambda: sum(path in site.hanging for path, _, _ in site.visits) == 4)
    in_hand = {path for path, _, _ in site.visits} & site.hanging
    survivors = [crawl(warren, site, name) for name in names[1:]]
    await eventually(lambda: {name for _, name, _ in site.visits} == set(names))
    victim.end()
    site.opened.set()
    assert [await exit_status(process) for process in survivors] == [0, 0]
    assert set(scraped(warren)) == set(site.links)
    assert Counter(path for path, _, _ in site.visits) == Counter([*site.links, *in_hand, START])


async def test_a_crawl_that_was_stopped_goes_on_where_it_was(warren, site):
    assert await exit_status(crawl(warren, site, "first", CLOSESPIDER_PAGECOUNT=5)) == 0
    assert 4 <= len(scraped(warren)) < PAGES
    assert await exit_status(crawl(warren, site, "second")) == 0
    assert sorted(path for path, _, _ in site.visits) == sorted([*site.links, START])
    assert set(scraped(warren)) == set(site.links)


async def test_throttles_retries_redirects_forms_and_lambdas(warren, client, site):
    site.links = {
        "/0.html": ["/busy.html"],
        "/busy.html": ["/flaky.html", "/old.html", "/form.html", "/local.html", "/gone.html"],
        "/local.html": ["/behind.html"],
    }
    site.statuses = {"/busy.html": [429], "/flaky.html": [500], "/old.html": [301]}
    site.statuses["/gone.html"] = [404]
    process = crawl(warren, site, "only")
    await eventually(lambda: not site.statuses["/busy.html"])

    async def holds_another_workers_job():
        job = Job(f"{site.url}/{time.monotonic()}", worker="other")
        await client.submit(job)
        return (await client.cancel(job)).state == "held"

    await eventually(holds_another_workers_job)
    assert len(site.visits) == 2
    await client.resume(urlsplit(site.url).netloc)
    assert await exit_status(process) == 0
    plain = dict.fromkeys(f"/{name}.html" for name in ("0", "busy", "flaky", "moved", "behind"))
    assert scraped(warren) == plain | {"/form.html": "form", "/local.html": "lambda"}
    assert ("/form.html", "only", b"q=%C5%BE") in site.visits
    assert (await client.flow("scrapy.spider")).state == "finished"


class Spider(scrapy.Spider):
    name = "test"

    def detail(self, response):
        pass


def test_a_request_comes_back_from_json_as_it_was():
    spider = Spider()
    request = JsonRequest(
        "https://User@Example.org:443/a",
        data={"q": "ž"},
        callback=spider.detail,
        headers={"X-Bytes": b"\xff"},
        cookies={"a": "b"},
        meta={"depth": 2},
        priority=100,
    )
    job, _ = _requests.to_job(request, spider, "name", "worker")
    back = _requests.from_payload(json.loads(json.dumps(job.payload)), spider)
    assert back.to_dict(spider=spider) == request.to_dict(spider=spider)
    assert (job.lane, job.priority) == ("example.org", 9)


@pytest.mark.parametrize("value", [(1,), {1: 2}, b"", float("nan"), "x" * 300_000], ids=type)
def test_a_request_that_json_would_change_is_no_job(value):
    request = scrapy.Request("https://example.org/", meta={"value": value})
    with pytest.raises(ValueError, match=r"JSON|KiB"):
        _requests.to_job(request, Spider(), "name", "worker")


@pytest.mark.parametrize("path", ["collections.Counter", "this.s"])
def test_a_stored_request_cannot_name_another_class_or_import_a_module(path):
    with pytest.raises(TypeError, match="not a Request"):
        _requests.from_payload({"_class": path}, Spider())
    assert "this" not in sys.modules


def test_processes_share_a_start_request_but_not_its_retries():
    crawler = SimpleNamespace(request_fingerprinter=RequestFingerprinter())
    here, there = _requests.Names(crawler), _requests.Names(crawler)
    link = scrapy.Request("https://example.org/")
    start = link.replace(dont_filter=True, meta={"is_start_request": True})
    assert here.of(start) == there.of(start) != here.of(link)
    job, _ = _requests.to_job(start, Spider(), "name", "worker")
    retry = _requests.from_payload(job.payload, Spider()).replace(dont_filter=True)
    assert here.of(retry) != there.of(retry)
