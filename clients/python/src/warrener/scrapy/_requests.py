"""Requests as jobs, and back. They are stored as JSON, so a queue cannot make a spider run code."""

import base64
import hashlib
import re
import sys
import uuid
from collections import Counter
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.utils.httpobj import urlparse_cached
from scrapy.utils.request import RequestFingerprinter, request_from_dict
from w3lib.url import canonicalize_url

from .. import _wire
from .._job import Job

# As long as the coordinator remembers a finished crawl by default.
_FRESH_FOR = "336h"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_LANE_BYTES = 255
_NAME_CHARACTERS = 80
_WAS_A_JOB = "_warrener_job"
_MARKS_OF_A_RUN = (_WAS_A_JOB, "retry_times", "redirect_times")


def crawl_name(spider: str, crawl: object) -> str:
    """The name of a crawl's group, and of its kind of worker."""
    name = f"scrapy.{spider}" if crawl is None else f"scrapy.{spider}.{crawl}"
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_NAME_CHARACTERS]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"


class Names:
    """Gives one name to the requests that Scrapy would fetch only once."""

    def __init__(self, crawler: Crawler) -> None:
        self._fingerprinter = crawler.request_fingerprinter
        self._starts: Counter[bytes] = Counter()

    def of(self, request: Request) -> str:
        if not request.dont_filter:
            return self._plain(request)
        meta = request.meta
        # A retry or a redirect of a start request inherits its meta.
        if not meta.get("is_start_request") or not meta.keys().isdisjoint(_MARKS_OF_A_RUN):
            return f"{self._plain(request)} {uuid.uuid4().hex}"
        # Every process yields the same start requests, and only its own repeats are meant.
        fingerprint = self._fingerprinter.fingerprint(request)
        self._starts[fingerprint] += 1
        return f"{self._plain(request)} start {self._starts[fingerprint]}"

    def _plain(self, request: Request) -> str:
        """Its URL where that says as much as its fingerprint, for people who read listings."""
        is_plain = (
            request.method == "GET" and not request.body and not request.meta.get("verbatim_url")
        )
        if is_plain and type(self._fingerprinter) is RequestFingerprinter:
            url = canonicalize_url(request.url)
            if len(url) < _wire.URL_BYTES // 2:
                return url
        return f"request:{self._fingerprinter.fingerprint(request).hex()}"


def to_job(request: Request, spider: Spider, name: str, worker: str) -> tuple[Job, int]:
    """The job and about its size. Raises ValueError if the request would not come back the same."""
    fields = request.to_dict(spider=spider)
    fields["body"] = base64.b64encode(request.body).decode()
    fields["headers"] = {
        header.decode("latin-1"): [value.decode("latin-1") for value in values]
        for header, values in fields["headers"].items()
    }
    try:
        text = _wire.encode(fields)
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    # The payload sits three levels down in the call that adds it to the crawl.
    if len(text) > _wire.PAYLOAD_BYTES or _wire.nests_deeper(text, _wire.DEPTH - 3):
        raise ValueError("it is over 256 KiB, or nests too deeply")
    if (payload := _wire.decode(text)) != fields:
        raise ValueError("JSON would change its tuples, or its keys that are not text")
    job = Job(
        name,
        worker=worker,
        exact=True,
        payload=payload,
        lane=_lane(request),
        priority=min(max(request.priority, -9), 9),
        fresh_for=_FRESH_FOR,
    )
    return job, len(text) + len(name)


def from_payload(payload: Any, spider: Spider) -> Request:
    if "_class" in payload and not _is_request_class(payload["_class"]):
        raise TypeError(f"{payload['_class']} is not a Request class that has been imported")
    headers = {
        header.encode("latin-1"): [value.encode("latin-1") for value in values]
        for header, values in payload["headers"].items()
    }
    fields = payload | {"body": base64.b64decode(payload["body"]), "headers": headers}
    request = request_from_dict(fields, spider=spider)
    if request.meta.get("is_start_request"):
        request.meta[_WAS_A_JOB] = True
    return request


def _is_request_class(path: str) -> bool:
    """Imports nothing, because that would run a module of the job's choosing."""
    module, _, name = path.rpartition(".")
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return isinstance(found, type) and issubclass(found, Request)


def _lane(request: Request) -> str | None:
    """The same as for any other job with this URL, so that they share limits and pauses."""
    url = urlparse_cached(request)
    if url.scheme not in _DEFAULT_PORTS:
        return None
    host = url.netloc.rpartition("@")[2].lower().removesuffix(f":{_DEFAULT_PORTS[url.scheme]}")
    return host[:_LANE_BYTES] if host not in ("", "*") else None
