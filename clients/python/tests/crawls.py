"""A website on loopback, and Scrapy processes that crawl it."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from support import PATIENCE_SECONDS

PAGES = 90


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
        self.lane, self.robots = f"127.0.0.1:{self.server_port}", ""
        self.opened = threading.Event()
        # A path that has a cookie sets it, and redirects only a request that lacks it.
        self.redirects, self.cookies = {}, {}


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        site.visits.append((self.path, self.headers["User-Agent"], body))
        if self.path in site.hanging:
            site.opened.wait(PATIENCE_SECONDS)
        if self.path in site.redirects and site.cookies.get(self.path) != (
            self.headers["Cookie"] or ""
        ):
            self.redirect()
            return
        statuses = site.statuses.get(self.path)
        with contextlib.suppress(OSError):
            self.send_response(statuses.pop(0) if statuses else 200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Retry-After", "3600")
            self.send_header("Location", "/moved.html")
            self.end_headers()
            if self.path == "/robots.txt":
                self.wfile.write(site.robots.encode())
            links = site.links.get(self.path, [])
            self.wfile.write("".join(f'<a href="{link}">x</a>' for link in links).encode())

    def redirect(self):
        self.send_response(302)
        self.send_header("Location", self.server.redirects[self.path])
        if cookie := self.server.cookies.get(self.path):
            self.send_header("Set-Cookie", cookie)
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Website() as site:
        threading.Thread(target=site.serve_forever, args=[0.05]).start()
        try:
            yield site
        finally:
            site.opened.set()
            site.shutdown()


def crawl(warren, site, name, *flags, **settings):
    """Its items go to the file `items`, and its log to `<name>.log`."""
    defaults = {
        "ADDONS": '{"warrener.scrapy.Addon": 0}',
        "CONCURRENT_REQUESTS": 4,
        "LOG_FILE": warren.folder / f"{name}.log",
        "LOG_LEVEL": "INFO",
        "USER_AGENT": name,
    }
    return warren.spawn(
        *(sys.executable, "-m", "scrapy", "runspider", Path(__file__).with_name("spider.py")),
        *("-a", f"start={site.url}/0.html"),
        *(f"--set={setting}={value}" for setting, value in (defaults | settings).items()),
        *flags,
        output=warren.folder / "items",
    )


def scraped(warren):
    items = map(json.loads, (warren.folder / "items").read_text().splitlines())
    return {urlsplit(item["url"]).path: item["via"] for item in items}


def visits(site):
    return Counter(path for path, _, _ in site.visits)


def feed(path):
    return Counter(urlsplit(json.loads(line)["url"]).path for line in path.read_text().splitlines())


def command(warren, *arguments):
    """What the `warrener` command prints with --json, as a list of its lines."""
    env = {"WARRENER_AMQP_URL": warren.node.url, "WARRENER_NAMESPACE": warren.namespace}
    line = [os.environ["WARRENER_BIN"], *arguments, "--json"]
    return [json.loads(text) for text in subprocess.check_output(line, env=env).splitlines()]
