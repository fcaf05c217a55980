"""What a handler is given, and what it gives back."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from . import _answers, _job, _tracing, _wire
from ._answers import Fields, Flow
from ._log import origin, redact
from ._wire import Duration, Json

if TYPE_CHECKING:
    from ._client import Client

_ERROR_CHARACTERS = 4096


class _Revoked(threading.Event):
    """Notes whether anyone has found it set."""

    was_seen = False

    def is_set(self) -> bool:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        is_set = super().wait(timeout)
        self.was_seen |= is_set
        return is_set


class Run:
    """One run of a job."""

    def __init__(self, client: "Client", job: Fields, start: Fields) -> None:
        self._arrived = time.monotonic()
        self.client = client
        """The worker's client, to submit more jobs with."""
        self.url: str = job["url"]
        """The job's `url`, as it was submitted."""
        self.processor: str = job.get("processor") or ""
        """What is to be done to it, or "" if the job does not say."""
        self.payload: Any = job.get("payload")
        """The job's payload, decoded from JSON, or None."""
        self.traceparent: str | None = job.get("traceparent")
        """The W3C trace context of the job's producer, if it gave one."""
        self.tracestate: str | None = job.get("tracestate")
        """The vendors' part of that context."""
        self._kind = job.get("worker") or "default"
        self._previous = job.get("previous")
        self.previous_dropped: bool = bool(job.get("previous_dropped"))
        """In a chain, whether the result of the step before was dropped."""
        self.key: str = start["key"]
        """The work's SHA-256, in hex."""
        self.token: int = start["token"]
        """Greater than every earlier run's, so a store can refuse the writes of an older one."""
        # A job that its producer published has no ticket, and gets a number in its place.
        self.ticket: str | None = job.get("ticket") or str(start.get("acceptance", "")) or None
        """The same for all runs of one accepted job. With `key`, it makes an idempotency key."""
        self.attempt: int = start["attempt"]
        """The number of this attempt: one more than the failures so far."""
        self.crashes: int = start.get("crashes", 0)
        """How many workers have died while they ran it."""
        self._revoked, self._is_revoked, self._is_stopped = _Revoked(), False, False
        self.revoked: threading.Event = self._revoked
        """Set when the claim is taken away or the worker halts. What the handler returns is then
        ignored. An async handler is also cancelled; a blocking one should check this.

        A lost connection sets it too, but cancels nothing, and what the handler returns is then
        ignored only if it has seen this set."""
        flow = _job.flow(job)
        self.flow_id: str | None = flow["id"] if flow else None
        """In a flow's callback, that flow."""
        self.flow: Flow | None = _answers.finished_flow(flow) if flow else None
        """In a flow's callback, how its members ended."""

    @property
    def previous(self) -> Any:
        """In a chain, the result of the step before. Raises `ResultDropped` if that was dropped."""
        return _answers.unless_dropped(self._previous, self.previous_dropped)

    def _revoke(self, *, stop: bool) -> None:
        self._is_revoked, self._is_stopped = True, self._is_stopped or stop
        self._revoked.set()

    @property
    def _may_be_unfinished(self) -> bool:
        """A handler that knows it should stop may return with its work half done."""
        return self._is_stopped or self._revoked.was_seen

    def __repr__(self) -> str:
        name = f"{origin(self.url)} key={self.key}".lstrip()
        return f"<Run {name} attempt={self.attempt} token={self.token}>"


class Outcome:
    """How a run ended. A handler that returns anything else is done, with that as its result."""

    __slots__ = ("_fields", "_fresh_for", "_op")
    _op: str
    _fields: Fields
    _fresh_for: Json | None

    def __init__(self) -> None:
        raise TypeError("use Outcome.done, Outcome.fail, Outcome.throttled or Outcome.released")

    @classmethod
    def _of(cls, op: str, fields: Fields, fresh_for: Json | None = None) -> "Outcome":
        outcome = object.__new__(cls)
        outcome._op, outcome._fields, outcome._fresh_for = op, fields, fresh_for
        return outcome

    def __eq__(self, other: object) -> bool:
        """So that a handler's test can compare what it returns."""
        if not isinstance(other, Outcome):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in Outcome.__slots__)

    def __repr__(self) -> str:
        return f"<Outcome {self._op}>"

    @classmethod
    def done(cls, result: Any = None, *, fresh_for: Duration | None = None) -> "Outcome":
        """A result is dropped unless it is JSON of up to 64 KiB. `fresh_for` replaces the job's."""
        freshness = None if fresh_for is None else _wire.encode(_wire.duration(fresh_for))
        return cls._of("done", _wire.result_fields(result), freshness)

    @classmethod
    def throttled(cls, retry_after: str | float | timedelta | None = None) -> "Outcome":
        """Pauses the job's lane for all workers, by a `Retry-After` header or for some seconds."""
        seconds = _wire.duration(retry_after)
        text = _wire.encode(_truncate(seconds) if isinstance(seconds, str) else seconds)
        return cls._of("throttled", {"retry_after": None if seconds is None else text})

    @classmethod
    def fail(cls, error: object, *, permanent: bool = False) -> "Outcome":
        """Spends an attempt, as an exception does. A permanent failure is not retried."""
        return cls._of(
            "fail", {"error": _truncate(str(error)) or "failed", "permanent": bool(permanent)}
        )

    @classmethod
    def released(cls) -> "Outcome":
        """Gives the job back, with no attempt spent."""
        return cls._of("release", {})


@contextlib.contextmanager
def traced(run: Run) -> Iterator[Callable[[Outcome], None]]:
    """The run's span, and a function that notes its outcome there. Neither shows the URL."""
    parent = {"traceparent": run.traceparent, "tracestate": run.tracestate}
    attributes: Fields = {"warrener.key": run.key, "warrener.attempt": run.attempt}
    with _tracing.span(run._kind, parent, attributes) as ended:

        def note(outcome: Outcome) -> None:
            error = outcome._fields.get("error")
            ended(outcome._op, error and redact(error, run.url))

        yield note


def failure(error: BaseException) -> Outcome:
    return Outcome.fail("".join(traceback.format_exception_only(error)).strip())


def _truncate(text: str) -> str:
    # Text from a file name or a socket can hold lone surrogates, which are not UTF-8.
    return text[:_ERROR_CHARACTERS].encode(errors="backslashreplace").decode()
