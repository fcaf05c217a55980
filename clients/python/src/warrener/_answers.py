"""What the coordinator says back."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeVar

from ._wire import Fields

State = Literal["absent", "requested", "queued", "held", "running", "done", "dead"]
"""Where a work stands."""

Status = Literal[
    "ok", "granted", "accepted", "duplicate", "timeout", "stale", "done", "dead", "absent"
]


@dataclass(frozen=True, kw_only=True)
class Answer:
    """An answer about a work. A field that does not apply is None."""

    status: Status
    key: str | None = None
    state: State | None = None
    result: Any = None
    error: str | None = None
    attempt: int | None = None
    holder: str | None = None
    waiters: int | None = None
    lane: str | None = None
    reason: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    fresh_until: datetime | None = None


@dataclass(frozen=True, kw_only=True)
class Flow:
    """Where a chain or a group stands, and how its members have ended so far."""

    state: Literal["running", "finished", "cancelled"]
    total: int
    done: int
    dead: int


@dataclass(frozen=True, kw_only=True)
class Member:
    """A work in a flow. Its `outcome` is None until it has ended."""

    key: str
    url: str
    outcome: Literal["done", "dead"] | None = None
    result: Any = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Page:
    """Some of a flow's members. `cursor` is the `after` of the next page, if there is one."""

    items: list[Member]
    cursor: str | None


_Record = TypeVar("_Record", Answer, Flow, Member)
_TIMES = {"since", "until", "fresh_until"}


def _read(record: type[_Record], fields: Fields) -> _Record:
    """Fields that a newer coordinator adds are ignored."""
    known: Fields = {
        name: datetime.fromisoformat(value) if name in _TIMES else value
        for name, value in fields.items()
        if name in record.__dataclass_fields__
    }
    return record(**known)


def answer(fields: Fields) -> Answer:
    return _read(Answer, fields)


def flow(fields: Fields) -> Flow:
    return _read(Flow, {"state": fields["state"], **fields["counts"]})


def page(fields: Fields) -> Page:
    items = [_read(Member, item) for item in fields["items"]]
    return Page(items=items, cursor=fields.get("cursor"))


def accepted(fields: Fields) -> bool:
    return bool(fields["status"] == "accepted")


def nothing(_fields: Fields) -> None:
    return None


def finished(counts: Fields) -> Flow:
    return _read(Flow, {**counts, "state": "finished"})
