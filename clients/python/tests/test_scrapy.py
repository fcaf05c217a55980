import asyncio
import csv
import json
import sys
import time
from collections import Counter
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import scrapy
from scrapy.crawler import Crawler
from scrapy.extensions.postprocessing import GzipPlugin
from scrapy.http import JsonRequest
from scrapy.settings import Settings
from scrapy.utils.request import RequestFingerprinter

from crawls import PAGES, command, crawl, feed, scraped, serving, visits
from support import eventually, exit_status, reaches
from warrener import Job
from warrener.scrapy import Addon, _capacity, _feeds, _requests

# Scrapy does not count a start request as seen, so a link to it is followed once.
START = "/0.html"


@pytest.fixture
def site():
    with serving() as site:
        yield site


async def test_three_processes_share_a_crawl_and_a_killed_one_loses_no_page(warren, client, site):
    # Every process gets stuck with pages in hand, some of which lead to others.
    site.hanging = {f"/{page}.html" for page in range(4, PAGES)}
    names = ["victim", "second", "third"]
    # They share a feed too, which none may empty as it joins.
    items = warren.folder / "items.jsonl"
    victim = crawl(warren, site, "victim", "-O", items)
    await eventually(lambda: sum(path in site.hanging for path, _, _ in site.visits) == 4)
    in_hand = {path for path, _, _ in site.visits} & site.hanging

    async def has_reported_the_rest():
        # The record of the crawl is one more work.
        return (await client.stats())["done"] == len(site.visits) - len(in_hand) + 1

    await eventually(has_reported_the_rest)
    survivors = [crawl(warren, site, name, "-O", items) for name in names[1:]]
    await eventually(lambda: {name for _, name, _ in site.visits} == set(names))
    victim.end()
    site.opened.set()
    assert [await exit_status(process) for process in survivors] == [0, 0]
    assert set(scraped(warren)) == set(site.links)
    assert feed(items) == Counter([*site.links, START])
    assert visits(site) == Counter([*site.links, *in_hand, START])


async def test_a_crawl_that_was_stopped_goes_on_where_it_was(warren, site):
    assert await exit_status(crawl(warren, site, "first", CLOSESPIDER_PAGECOUNT=5)) == 0
    assert 4 <= len(scraped(warren)) < PAGES
    assert await exit_status(crawl(warren, site, "second")) == 0
    assert sorted(path for path, _, _ in site.visits) == sorted([*site.links, START])
    assert set(scraped(warren)) == set(site.links)


PROJECT = """
import scrapy

ADDONS = {"warrener.scrapy.Addon": 0}
FEEDS = {"items.jsonl": {"format": "jsonl", "overwrite": True}}
SPIDER_MODULES = ["project"]
TELNETCONSOLE_ENABLED = False

class Site(scrapy.Spider):
    name, allowed_domains, start_urls = "site", ["127.0.0.1"], ["URL/0.html"]

    def parse(self, response):
        '''
        @url URL/tried.html
        @returns items 1
        '''
        yield {"url": response.url}
        yield from response.follow_all(css="a")
"""


async def test_scrapys_tools_make_one_request_and_leave_an_unfinished_crawl_alone(warren, site):
    def run(*arguments):
        command = sys.executable, "-m", "scrapy", *arguments, "-L", "WARNING"
        return exit_status(warren.spawn(*command, cwd=warren.folder))

    (warren.folder / "scrapy.cfg").write_text("[settings]\ndefault = project")
    (warren.folder / "project.py").write_text(PROJECT.replace("URL", site.url))
    assert await run("crawl", "site", "-s", "CLOSESPIDER_PAGECOUNT=2") == 0
    before, url = visits(site), f"{site.url}/tried.html"
    assert len(before) < PAGES
    tools = [
        ("shell", url, "--spider=site", "-c", "__import__('time').sleep(1)"),
        ("fetch", url, "--spider=site"),
        ("parse", url, "--spider=site", "-o", "parsed.jsonl"),
        ("check",),
    ]
    for count, tool in enumerate(tools, 1):
        assert await run(*tool) == 0
        assert visits(site) == before + Counter({"/tried.html": count})
    assert feed(warren.folder / "parsed.jsonl") == {"/tried.html": 1}
    assert await run("crawl", "site") == 0
    assert feed(warren.folder / "items.jsonl") == Counter([*site.links, START])


async def test_processes_that_join_or_resume_a_crawl_keep_to_one_csv_header(warren, site):
    items = warren.folder / "new" / "items.csv"
    flags = "-o", items, "--set=FEED_EXPORT_ENCODING=utf-8-sig"
    site.hanging = set(site.links) - {START}
    names = {"first", "second"}
    processes = [crawl(warren, site, name, *flags, CLOSESPIDER_PAGECOUNT=5) for name in names]
    await eventually(lambda: {name for _, name, _ in site.visits} == names)
    site.opened.set()
    assert [await exit_status(process) for process in processes] == [0, 0]
    titles = '{"via": "via", "process": "process", "url": "url"}'
    assert await exit_status(crawl(warren, site, "third", *flags, FEED_EXPORT_FIELDS=titles)) == 0
    rows = list(csv.DictReader(items.read_text("utf-8-sig").splitlines()))
    assert Counter(urlsplit(row["url"]).path for row in rows) == Counter([*site.links, START])
    assert len({int(row["process"]) for row in rows}) == 3


@pytest.mark.parametrize(("header", "fields"), [("a,b", ""), ("url,b", "url,via")])
async def test_a_csv_file_of_other_items_fails_the_page(warren, site, header, fields):
    site.links, items = {}, warren.folder / "items.csv"
    items.write_text(f"{header}\n")
    assert await exit_status(crawl(warren, site, "a", "-o", items, FEED_EXPORT_FIELDS=fields)) == 0
    assert items.read_text() == f"{header}\n"
    [dead] = command(warren, "dead", "list")
    assert "has no column for" in dead["error"]


@pytest.mark.parametrize("by_way_of", ["/shy.html", "/login.html"])
async def test_a_redirect_back_to_a_page_is_followed_and_a_loop_is_counted(warren, site, by_way_of):
    site.links = {START: ["/shy.html", "/loop.html"], "/shy.html": ["/behind.html"]}
    site.cookies = {"/shy.html": "seen=1"}
    site.redirects = {
        "/shy.html": by_way_of,
        "/login.html": "/shy.html",
        "/loop.html": "/loop.html",
    }
    assert await exit_status(crawl(warren, site, "only")) == 0
    assert set(scraped(warren)) == {START, "/shy.html", "/behind.html"}
    assert (visits(site)["/shy.html"], visits(site)["/loop.html"]) == (2, 3)
    assert "'dupefilter/filtered': 1," in (warren.folder / "only.log").read_text()


async def test_throttles_retries_redirects_forms_and_lambdas(warren, client, site):
    site.links = {
        "/0.html": ["/busy.html"],
        "/busy.html": ["/flaky.html", "/old.html", "/form.html", "/local.html", "/gone.html"],
        "/local.html": ["/behind.html"],
    }
    site.statuses = {"/busy.html": [429], "/flaky.html": [500], "/old.html": [301]}
    site.statuses["/gone.html"] = [404]
    process = crawl(warren, site, "only", WARRENER_CRAWL="one")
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
    assert (await client.flow("scrapy.spider.one")).state == "finished"


async def test_a_crawl_with_no_name_begins_anew_once_it_has_finished(warren, site):
    site.links = {START: ["/1.html"]}
    items = warren.folder / "items.jsonl"
    for _ in range(2):
        assert await exit_status(crawl(warren, site, "only", "-O", items)) == 0
        assert feed(items) == {START: 1, "/1.html": 1}
    assert visits(site) == {START: 2, "/1.html": 2}


async def test_other_arguments_make_another_crawl(warren, site):
    site.links, site.hanging = {START: ["/1.html"], "/other.html": ["/0.html"]}, {"/1.html"}
    first = crawl(warren, site, "first")
    await eventually(lambda: visits(site)["/1.html"])
    second = crawl(warren, site, "second", "-a", f"start={site.url}/other.html")
    await eventually(lambda: visits(site)["/1.html"] == 2)
    site.opened.set()
    assert [await exit_status(process) for process in (first, second)] == [0, 0]


async def test_pages_that_fail_are_dead_and_can_be_replayed(warren, site):
    faulty = ["/broken.html", "/unstorable.html", "/unexportable.html", "/unparsable.html"]
    site.links = {
        START: [*faulty, "/parent.html", "/unwanted.html", "/gone.html", "http://127.0.0.1:1/"],
        "/parent.html": ["/local-unstorable"],
        "/broken.html": ["/behind.html", "/gone.html"],
    }
    site.statuses = {"/broken.html": [500, 500], "/gone.html": [404]}
    items = warren.folder / "items.jsonl"
    settings = {"WARRENER_CRAWL": "one", "RETRY_TIMES": 1}
    assert await exit_status(crawl(warren, site, "first", "-O", items, **settings)) == 0
    tried_twice = [*faulty[:3], "/parent.html", "/local/unstorable.html"]
    once = [START, "/unparsable.html", "/unwanted.html", "/gone.html"]
    assert visits(site) == Counter(once + 2 * tried_twice)
    dead = {urlsplit(row["job"]["url"].split()[0]).path for row in command(warren, "dead", "list")}
    assert dead == {*faulty, "/parent.html", "/"}

    before = feed(items)
    site.visits.clear()
    command(warren, "dead", "replay", "--error", "HTTP 500", "--yes")
    assert await exit_status(crawl(warren, site, "second", "-O", items, **settings)) == 0
    assert visits(site) == {"/broken.html": 1, "/behind.html": 1}
    assert feed(items) == before + visits(site)


async def test_settings_that_turn_off_retries_and_filtering_are_honoured(warren, site):
    site.links = {START: ["/busy.html", "/twice.html", "/twice.html"]}
    site.statuses = {"/busy.html": [429]}
    settings = {"RETRY_ENABLED": False, "DUPEFILTER_CLASS": "scrapy.dupefilters.BaseDupeFilter"}
    assert await exit_status(crawl(warren, site, "only", **settings)) == 0
    assert visits(site) == {START: 1, "/busy.html": 1, "/twice.html": 2}
    assert [job["error"] for job in command(warren, "dead", "list")] == [
        "the download failed: HTTP 429"
    ]


async def test_a_pause_stops_the_requests_that_wait_in_a_process(warren, client, site):
    pages = [f"/{page}.html" for page in range(1, 9)]
    site.links, site.hanging = {START: pages}, set(pages)
    # Were this limit the fleet's, the coordinator would hold the other pages back.
    await client.limit(site.lane, concurrency=100)
    process = crawl(warren, site, "only", CONCURRENT_REQUESTS_PER_DOMAIN=2, WARRENER_CRAWL="one")
    await eventually(lambda: len(site.visits) == 3)
    await client.pause(site.lane)
    for page in set(pages) - set(visits(site)):
        await reaches(client, Job(site.url + page, worker="scrapy.spider.one"), reason="paused")
    site.opened.set()
    await eventually(lambda: len(scraped(warren)) == 3)
    assert len(site.visits) == 3
    await client.resume(site.lane)
    assert await exit_status(process) == 0
    assert visits(site) == Counter([START, *pages])


async def test_a_request_that_a_blocked_process_claimed_does_not_go_out_late(warren, client, site):
    async def has(state, count):
        return (await client.stats())[state] == count

    site.links, blocked = {}, warren.folder / "blocked"
    with serving() as other:
        await client.pause(site.lane)
        starts = f"start={site.url}/late.html {other.url}/blocking.html"
        process = crawl(warren, site, "only", "-a", starts, DOWNLOAD_DELAY=0.1)
        await eventually(blocked.exists)
        await client.resume(site.lane)
        await eventually(lambda: has("running", 2))
        await client.pause(site.lane)
        await asyncio.sleep(_capacity._WAIT_SECONDS)
        blocked.unlink()
        await eventually(lambda: has("held", 1))
    assert not site.visits
    await client.resume(site.lane)
    assert await exit_status(process) == 0
    assert visits(site) == {"/late.html": 1}


async def test_a_host_that_hangs_does_not_stop_the_others(warren, site):
    with serving() as slow:
        slow.hanging = {f"/{page}.html" for page in range(40)}
        slow.url = slow.url.replace("127.0.0.1", "localhost")
        starts = " ".join([*(slow.url + path for path in slow.hanging), f"{site.url}/9.html"])
        crawl(warren, site, "only", "-a", f"start={starts}", CONCURRENT_REQUESTS=9)
        await eventually(lambda: visits(site)["/89.html"] and len(slow.visits) >= 8)
        assert len(slow.visits) == 8


async def test_delays_and_concurrency_become_limits_of_the_fleet(warren, client, site):
    with serving() as slow, serving() as slowest:
        slow.robots, slowest.robots = (f"User-agent: *\nCrawl-delay: {n}" for n in (40, 9_000))
        starts = " ".join(
            f"{host.url}/{page}.html" for host in (site, slow, slowest) for page in (1, 2)
        )
        settings = {
            "DOWNLOAD_DELAY": 0.5,
            "CONCURRENT_REQUESTS_PER_DOMAIN": 3,
            "ROBOTSTXT_OBEY": True,
        }
        crawl(warren, site, "only", "-a", f"start={starts}", **settings)
        expected = {site.lane: (2, 3), slow.lane: (1 / 40, 3), slowest.lane: (1 / 60, 3)}

        def limits():
            lanes = command(warren, "lanes")
            return {lane["lane"]: (lane.get("rate"), lane.get("concurrency")) for lane in lanes}

        await eventually(lambda: limits() == expected)
        await eventually(lambda: len(site.visits) >= 5)
        assert len(slow.visits) <= 2
        assert len(slowest.visits) <= 2


async def test_a_budget_ends_an_endless_site_but_spares_retries(warren, client, site):
    site.links = {f"/{page}.html": [f"/{page + 1}.html"] for page in range(PAGES)}
    site.statuses = {"/4.html": [500]}
    await client.limit("*", budget=5)
    assert await exit_status(crawl(warren, site, "only")) == 0
    assert set(scraped(warren)) == {f"/{page}.html" for page in range(5)}
    assert "'warrener/over_budget': 2}" in (warren.folder / "only.log").read_text()


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"items.json": {"format": "json"}}, "format `json`"),
        ({"items.xml": {"format": "xml"}}, "format `xml`"),
        ({"ftp://user:s3cret@127.0.0.1/items": {"format": "jsonl"}}, "ftp://127.0.0.1 is stored"),
        ({"items.gz": {"format": "csv", "postprocessing": [GzipPlugin]}}, "post-processed"),
    ],
)
def test_a_feed_that_is_whole_only_at_the_end_is_refused(feeds, cause):
    crawler = Crawler(Spider, {"FEEDS": feeds, "TWISTED_REACTOR_ENABLED": False})
    crawler._apply_settings()
    with pytest.raises(ValueError, match=f"{cause}.*-o items.jsonl"):
        _feeds.check(crawler)


async def test_a_refused_feed_is_left_as_it_was(warren, site):
    items = warren.folder / "items.json"
    items.write_text("[1]")
    assert await exit_status(crawl(warren, site, "only", "-O", items)) == 1
    assert "-o items.jsonl" in (warren.folder / "only.log").read_text()
    assert (items.read_text(), site.visits) == ("[1]", [])


@pytest.mark.parametrize("name", ["SCHEDULER", "DUPEFILTER_CLASS"])
def test_a_component_that_would_be_ignored_is_refused(name):
    with pytest.raises(ValueError, match=name):
        Addon().update_settings(Settings({name: Spider}))


class Spider(scrapy.Spider):
    name = "test"

    def detail(self, response):
        pass


def test_a_request_comes_back_from_json_as_it_was():
    spider = Spider()
    request = JsonRequest(
        "https://User@Example.org.:443/a",
        data={"q": "ž"},
        callback=spider.detail,
        headers={"X-Bytes": b"\xff"},
        cookies={"a": "b"},
        meta={"depth": 2},
        priority=100,
    )
    job, _ = _requests.to_job(request, spider, Job("name"))
    back = _requests.from_payload(json.loads(json.dumps(job.payload)), spider)
    assert back.to_dict(spider=spider) == request.to_dict(spider=spider)
    assert (job.lane, job.priority) == ("example.org", 9)


@pytest.mark.parametrize("value", [(1,), {1: 2}, b"", float("nan"), "x" * 300_000], ids=type)
def test_a_request_that_json_would_change_is_no_job(value):
    request = scrapy.Request("https://example.org/", meta={"value": value})
    with pytest.raises(ValueError, match=r"JSON|KiB"):
        _requests.to_job(request, Spider(), Job("name"))


@pytest.mark.parametrize("path", ["collections.Counter", "this.s"])
def test_a_stored_request_cannot_name_another_class_or_import_a_module(path):
    with pytest.raises(TypeError, match="not a Request"):
        _requests.from_payload({"_class": path}, Spider())
    assert "this" not in sys.modules


def test_processes_share_a_start_request_but_not_its_retries():
    crawler = SimpleNamespace(request_fingerprinter=RequestFingerprinter(), settings=Settings())
    here, there = _requests.Names(crawler), _requests.Names(crawler)
    link = scrapy.Request("https://example.org/")
    start = link.replace(dont_filter=True, meta={"is_start_request": True})
    assert here.of(start) == there.of(start) != here.of(link)
    job, _ = _requests.to_job(start, Spider(), Job("name"))
    retry = _requests.from_payload(job.payload, Spider()).replace(dont_filter=True)
    assert here.of(retry) != there.of(retry)
