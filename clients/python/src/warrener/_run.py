"""What a handler is given."""

import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from . import _answers, _job, _wire
from ._answers import Fields, Flow
from ._calls import Call
from ._errors import Stale
from ._log import log, origin, redact
from ._progress import ProgressSender
from ._thread import Reply
from ._wire import Json

if TYPE_CHECKING:
    from ._client import Client

_MOST_SPENT = 1e12
# A handler may call `spend` from several threads.
_spending = threading.Lock()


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
        # A job that is replayed, or that its producer published, has an `acceptance` in its place.
        self.ticket: str | None = str(start.get("acceptance") or job.get("ticket") or "") or None
        """The same for all runs of one accepted job. With `key`, it makes an idempotency key."""
        self.attempt: int = start["attempt"]
        """The number of this attempt: one more than the failures so far."""
        self.crashes: int = start.get("crashes", 0)
        """How many workers have died while they ran it."""
        # Whether the coordinator would still know the job, if the claim were lost.
        self._is_kept = True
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
        self.checkpoint: Any = start.get("checkpoint")
        """What this run or an earlier run of the job last saved, or None."""
        self._quotas, self._is_sensitive = job.get("quotas") or (), bool(job.get("sensitive"))
        self._spent: dict[str, float] = {}
        self._progress: Json | None = None
        self._progress_sender: ProgressSender | None = None
        self._warnings: set[str] = set()

    @property
    def previous(self) -> Any:
        """In a chain, the result of the step before. Raises `ResultDropped` if that was dropped."""
        return _answers.unless_dropped(self._previous, self.previous_dropped)

    @property
    def progress(self) -> Any:
        """What this run last gave to `report_progress`, or None."""
        return self._progress and _wire.decode(self._progress)

    @property
    def spent(self) -> Mapping[str, float]:
        """What this run has given to `spend`, in all, by quota."""
        with _spending:
            return dict(self._spent)

    def save_checkpoint(self, state: Any) -> Reply[None]:
        """Stores up to 64 KiB of JSON, which the job's later runs get as `checkpoint`.

        `await` it, or `wait()` for it. It waits out any outage, and raises `Stale` if this run has
        lost its claim. A new state clears the job's count of crashes.
        """
        if state is None:
            raise ValueError("None stands for no checkpoint; save another value")
        try:
            text = _wire.encode_within(state, _wire.RESULT_BYTES)
        except ValueError as error:
            raise ValueError(f"the checkpoint is {error}") from None
        return self._send_checkpoint(text)

    def report_progress(self, progress: Any) -> None:
        """Shows up to 1 KiB of JSON to `inspect`. Any other value is dropped with a warning.

        It never blocks, so call it as often as you like. The newest is sent ten times a second.
        """
        try:
            self._progress = _wire.encode_within(progress, _wire.PROGRESS_BYTES)
        except ValueError as error:
            self._warn_once("its progress is dropped", f"it is {error}")
        else:
            self._send_progress(self._progress)

    def spend(self, quota: str, amount: float) -> None:
        """Adds to what this run has really spent of one of its job's quotas.

        However the run ends, the sum takes the place of the job's estimate. A wrong name or amount
        is dropped with a warning, since a failure would repeat the work.
        """
        if quota not in self._quotas:
            self._warn_once("a `spend` is dropped", f"its job does not name the quota {quota!r}")
        elif not (isinstance(amount, int | float) and 0 <= amount <= _MOST_SPENT):
            self._warn_once("a `spend` is dropped", "an amount is a number from 0 to a trillion")
        else:
            with _spending:
                self._spent[quota] = self._spent.get(quota, 0) + amount

    def _send_checkpoint(self, state: Json) -> Reply[None]:
        text = _wire.call("checkpoint", key=self.key, token=self.token, state=state)

        async def save() -> None:
            if (await self.client._send(Call(text)))["status"] == "stale":
                self._revoke(stop=False)
                self._revoked.was_seen = True
                raise Stale("the checkpoint is not saved, since this run has lost its claim")
            self.checkpoint = _wire.decode(state)

        return self.client._thread.start(save())

    def _send_progress(self, progress: Json) -> None:
        if not self._progress_sender:
            self._progress_sender = ProgressSender(*self.client._connection(), self.key, self.token)
        self._progress_sender.offer(progress)

    def _warn_once(self, what: str, why: str) -> None:
        if what not in self._warnings:
            self._warnings.add(what)
            log.warning("%r: %s: %s", self, what, why, extra={"key": self.key})

    def _redact(self, error: str) -> str:
        """As a log or a span may show it. An error can quote a URL, or any part of a payload."""
        return (
            "(hidden, as the job is sensitive)" if self._is_sensitive else redact(error, self.url)
        )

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
