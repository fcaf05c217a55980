"""Requests as jobs, and back. They are stored as JSON, so a queue cannot make a spider run code."""

import base64
import dataclasses
import re
import sys
import uuid
from collections import Counter
from typing import Any

from scrapy import Request, Spider
from scrapy.crawler import Crawler
from scrapy.dupefilters import BaseDupeFilter
from scrapy.utils.httpobj import urlparse_cached
from scrapy.utils.misc import load_object
from scrapy.utils.request import RequestFingerprinter, request_from_dict
from w3lib.url import canonicalize_url

from .. import _wire
from .._job import Job

_DEFAULT_PORTS = {"http": 80, "https": 443}
_LANE_BYTES = 255
_WAS_A_JOB = "_warrener_job"
_SIGNS_OF_A_FETCH = (_WAS_A_JOB, "retry_times", "redirect_times")


class Names:
    """Gives one name to the requests that Scrapy would fetch only once."""

    def __init__(self, crawler: Crawler) -> None:
        self._fingerprinter = crawler.request_fingerprinter
        self._filters = load_object(crawler.settings["DUPEFILTER_CLASS"]) is not BaseDupeFilter
        self._starts: Counter[bytes] = Counter()

    def of(self, request: Request) -> str:
        if self._filters and not request.dont_filter:
            return self._plain(request)
        meta = request.meta
        # A retry or a redirect of a start request inherits its meta.
        if not meta.get("is_start_request") or not meta.keys().isdisjoint(_SIGNS_OF_A_FETCH):
            return f"{self._plain(request)} {uuid.uuid4().hex}"
        # Every process yields the same start requests. Only repeats within one process count.
        fingerprint = self._fingerprinter.fingerprint(request)
        self._starts[fingerprint] += 1
        return f"{self._plain(request)} start {self._starts[fingerprint]}"

    def returns(self, request: Request) -> int:
        """How often the redirects that led to a request have asked for the same thing before."""
        fingerprint = self._fingerprinter.fingerprint
        earlier = (request.replace(url=url) for url in request.meta.get("redirect_urls", ()))
        return sum(fingerprint(other) == fingerprint(request) for other in earlier)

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


def to_job(request: Request, spider: Spider, job: Job) -> tuple[Job, int]:
    """`job` with the request in it, and roughly its size.

    Raises ValueError if the request would not come back from JSON the same.
    """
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
    priority = min(max(request.priority, -9), 9)
    job = dataclasses.replace(job, payload=payload, lane=lane(request), priority=priority)
    return job, len(text) + len(job.url)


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


def lane(request: Request) -> str | None:
    """The same as for any other job with this URL, so that they share limits and pauses."""
    url = urlparse_cached(request)
    if url.scheme not in _DEFAULT_PORTS:
        return None
    host = url.netloc.rpartition("@")[2].lower().removesuffix(f":{_DEFAULT_PORTS[url.scheme]}")
    host = re.sub(r"\.(?=(:\d+)?$)", "", host)
    return host[:_LANE_BYTES] if host not in ("", "*") else None
