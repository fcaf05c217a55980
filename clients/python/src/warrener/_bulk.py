"""Submitting many jobs. Those that differ only in their URLs travel as one compact call."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from . import _wire
from ._answers import Fields
from ._caller import Caller
from ._calls import Call
from ._refusals import Refused
from ._wire import Json

# A compact call takes a message of its own, which does not pay for fewer jobs than this.
_FEWEST_URLS = 16
_MOST_BYTES = 1 << 20
_OPENING = b'{"url":'
_STATES = {"q": "queued", "h": "held", "r": "running", "d": "done", "x": "dead"}


class Part:
    """Up to a batch of jobs. Raises `Refused` for one that no message could hold."""

    def __init__(self, urls: Sequence[str], jobs: Sequence[Json], wait: float) -> None:
        self._jobs, self._wait = jobs, wait
        self._compact = _compact_call(urls, jobs)
        self._calls = [] if self._compact else [self._call(job) for job in jobs]

    async def submit(self, caller: Caller) -> list[Fields | Refused]:
        caller.calls.check_room()
        if not self._compact:
            return await self._send(caller, self._calls)
        [answer] = await self._send(caller, [self._compact], alone=True)
        # If the whole list is refused, each job's own call says why.
        each = [None] * len(self._jobs) if isinstance(answer, Refused) else [*_read(answer["each"])]
        left = [self._call(job) for job, found in zip(self._jobs, each, strict=True) if not found]
        late = iter(await self._send(caller, left))
        return [found or next(late) for found in each]

    def _call(self, job: Json) -> Json:
        return _wire.call("submit", job=job, wait=self._wait)

    async def _send(
        self, caller: Caller, calls: list[Json], alone: bool = False
    ) -> list[Fields | Refused]:
        deadline, results = caller.deadline(), list[Fields | Refused]()
        sent = [caller.send(Call(text, deadline, self._wait, alone)) for text in calls]
        for result in await asyncio.gather(*sent, return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, Refused):
                raise result
            results.append(result)
        return results


def _compact_call(urls: Sequence[str], jobs: Sequence[Json]) -> Json | None:
    if len(jobs) < _FEWEST_URLS or sum(map(len, jobs)) > _MOST_BYTES:
        return None
    texts = [_wire.encode(url) for url in urls]
    rests = {job[len(_OPENING) + len(url) :] for url, job in zip(texts, jobs, strict=True)}
    if len(rests) > 1:
        return None
    shared = Json(b"{" + rests.pop().removeprefix(b","))
    return _wire.call("submit_urls", shared=shared, urls=_wire.array(texts))


def _read(each: Fields) -> Iterator[Fields | Refused | None]:
    """None for a URL that needs a call of its own."""
    keys, times, errors = iter(each["keys"]), iter(each["fresh_until"]), iter(each["errors"])
    for letter in each["letters"]:
        if letter == "?":
            yield None
            continue
        if letter == "e":
            error = next(errors)
            yield Refused(error["code"], error["message"])
            continue
        status = "duplicate" if letter in _STATES else "accepted"
        answer = {"status": status, "key": next(keys), "state": _STATES.get(letter.lower())}
        if letter == "d":
            until = datetime.fromtimestamp(next(times) / 1000, UTC)
            answer["fresh_until"] = until.isoformat()
        yield answer
