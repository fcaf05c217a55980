"""The task class."""

import contextlib
import dataclasses
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta
from typing import Any

from celery import Task, signals, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import Ignore, OperationalError, Reject, Retry, WorkerLostError
from celery.result import EagerResult
from celery.utils.quorum_queues import detect_quorum_queues
from kombu.utils import json

from .._answers import Answer
from .._errors import Error, NoCoordinator, Unreachable
from .._job import Job
from .._log import log
from .._refusals import Refused
from .._run import Outcome, failure
from .._wire import Duration
from . import _connection, _identity, _work
from ._work import Twin, Work

# The work's `url`. A worker could derive another, since arguments change as they are serialized.
_URL = "warrener_url"
# Whether this task found a twin, and so takes the value of the next one that succeeds.
_FOLLOWS = "warrener_follows"
# When it was first throttled, or found its twin running, in Unix seconds.
_SINCE = "warrener_since"
# With any of these, something waits for this very task, so it is sent even if it has a twin.
_DEPENDANTS = ("task_id", "link", "link_error", "chain", "chord", "group_id")

_LONGEST_WAIT_SECONDS = 30
_OUTAGE_SECONDS = 5
_THROTTLED_FOR_SECONDS = 86_400

_running: ContextVar[Work | None] = ContextVar("warrener.celery", default=None)


@dataclasses.dataclass(frozen=True)
class _Value:
    """What a twin returned, which may be None."""

    value: Any


class Throttled(Exception):
    """Raise it in a `Once` task to pause its lane for all workers, and run again afterwards."""

    def __init__(self, retry_after: str | float | timedelta | None = None) -> None:
        """`retry_after` is a `Retry-After` header or seconds. Default: 1 s, which doubles."""
        super().__init__(retry_after)
        self.retry_after = retry_after


class Once(Task):  # type: ignore[misc]
    """A task that is not sent while its twin is unfinished or fresh, and obeys its lane.

    Among several base classes, it must come first.
    """

    unique_on: Sequence[str] | None = None
    """The names of the arguments that make two calls twins. Default: all of them."""
    fresh_for: Duration = 0
    """For how long after a success its twins get its value, and do not run."""
    lane: str | Callable[..., str | None] | None = None
    """What it shares limits and pauses with. A function is given every argument, by name."""

    @classmethod
    def on_bound(cls, app: Any) -> None:
        super().on_bound(app)
        if cls.unique_on is not None:
            _identity.check_unique_on(cls.run, cls.unique_on)

    def job(self, /, *args: Any, **kwargs: Any) -> Job:
        """The work of a call with these arguments, for `Client.inspect`, `forget` and the like."""
        return self._job(args, kwargs, None)

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        """For a duplicate, sends nothing and returns its twin's result."""
        options |= dict(zip(("producer", "link", "link_error", "shadow"), others, strict=False))
        options["task_id"] = task_id
        if self.app.conf.task_always_eager:
            return super().apply_async(args, kwargs, **options)
        work = self._work(self._job(args or (), kwargs or {}, None), task_id or str(uuid.uuid4()))
        # A retry, or a replacement, takes over from the run that sends it.
        after = _running.get()
        if after and after.task_id != task_id:
            after = None
        elif after and options.get("retries"):
            after.outcome = Outcome.fail("the task asked to be retried")
        always = any(map(options.get, _DEPENDANTS))
        expires_in = _seconds_until(options.get("expires", self.expires))
        with work.sending(expires_in=expires_in, always=always, after=after) as twin:
            if twin and not always:
                return self._result_of(twin, bool(options.get("ignore_result", self.ignore_result)))
            ours = {_URL: work.job.url, _FOLLOWS: bool(twin), _SINCE: None}
            return self._publish(args, kwargs, options | {"task_id": work.task_id}, ours)

    def retry(self, *args: Any, **options: Any) -> Any:
        # `autoretry_for` would otherwise spend a retry on a throttle.
        if isinstance(options.get("exc"), Throttled):
            raise options["exc"]
        return super().retry(*args, **options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request, outer = self.request, _running.get()
        if request.called_directly or request.is_eager or (outer and outer.task_id == request.id):
            return super().__call__(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            try:
                work = self._work(self._job(args, kwargs, request.get(_URL)), request.id)
                stack.callback(_running.reset, _running.set(work))
                stack.callback(work.end)
                found = self._start(work)
            except Exception as error:
                if not _may_pass(error):
                    _abandon(self, request)
                    raise
                log.warning("task %s cannot start yet: %s", request.id, error)
                self._send_again(_OUTAGE_SECONDS, {})
                raise Ignore from None
            match found:
                case _Value(value):
                    return value
                case _ if work.is_running:
                    return self._run(work, args, kwargs)
                case Answer(state="absent"):
                    self.backend.mark_as_revoked(request.id, "its lane was cancelled", request)
                case _:
                    self._wait(work, found)
            raise Ignore

    def _start(self, work: Work) -> _Value | Answer:
        """A twin's value if this task can take one, and otherwise where its work stands."""
        follows, expires = self.request.get(_FOLLOWS), bool(self.request.expires)
        if follows:
            answer, twin = work.look()
            # Were the twin to end before a `start` arrived, that would run the work again.
            if answer.state == "running":
                return answer
            if twin and (value := self._value_of(twin)):
                return value
        answer = work.start(expires=expires)
        if answer.state != "done":
            return answer
        answer, twin = work.look()
        if twin and (value := self._value_of(twin)):
            return value
        if answer.status == "done":
            # Something may wait for a value, and only a run can give one now.
            work.forget()
        return work.start(expires=expires)

    def _run(self, work: Work, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            value = super().__call__(*args, **kwargs)
        except Throttled as throttled:
            work.outcome = Outcome.throttled(throttled.retry_after)
            if self._waited() > _THROTTLED_FOR_SECONDS:
                raise
            self._wait(work, None)
            raise Ignore from None
        except (Ignore, Reject, Retry):
            raise
        except Exception as error:
            work.outcome = failure(error)
            raise
        work.outcome = _work.done(work.task_id, self._encode(value))
        return value

    def _wait(self, work: Work, start: Answer | None) -> None:
        """Has the task come back when `start` says, or else when its throttle ends."""
        expires_in = _seconds_until(self.request.expires)
        sending = work.sending(expires_in=expires_in, always=True, after=work)
        state = None if start is None else start.state
        twin_runs, is_queued = state == "running", state in ("requested", "queued") and work.is_own
        # A request would bring the work back, if it has ended or been cancelled since `start`.
        with contextlib.nullcontext() if twin_runs or is_queued else sending as twin:
            ours: dict[str, object] = {_URL: work.job.url, _FOLLOWS: twin_runs or bool(twin)}
            if start is None or twin_runs:
                ours[_SINCE] = self.request.get(_SINCE) or int(time.time())
            answer = work.end() if start is None else start
            seconds = _seconds_until(None if answer is None else answer.until)
            if seconds is None:
                # Nobody knows when a twin will end. The longer it runs, the less often this asks.
                seconds = min(max(1, self._waited() / 8), _LONGEST_WAIT_SECONDS)
            elif work.job.lane:
                # The lane may be resumed meanwhile. If it is not, the task is held again.
                seconds = min(seconds, _LONGEST_WAIT_SECONDS)
            self._send_again(seconds, ours)

    def _waited(self) -> float:
        now = time.time()
        return now - float(self.request.get(_SINCE) or now)

    def _send_again(self, seconds: float, ours: Mapping[str, object]) -> None:
        """With a countdown, and the same id and count of retries."""
        # With quorum queues the broker keeps a countdown, and Celery refuses less than a second.
        shortest = 1 if detect_quorum_queues(self.app, "amqp")[0] else 0.001
        again = self.signature_from_request(countdown=max(seconds, shortest), add_to_parent=False)
        try:
            self._publish(again.args, again.kwargs, again.options, ours)
        except Exception as error:
            if self.acks_late and isinstance(error, OperationalError):
                raise Reject(error, requeue=True) from error
            _abandon(self, self.request)
            raise

    def _publish(
        self,
        args: Sequence[Any] | None,
        kwargs: Mapping[str, Any] | None,
        options: dict[str, Any],
        ours: Mapping[str, object],
    ) -> Any:
        headers = {**(options.get("headers") or {}), **ours}
        return super().apply_async(args, kwargs, **options | {"headers": headers})

    def _work(self, job: Job, task_id: str) -> Work:
        return Work(_connection.client(self.app), job, task_id)

    def _job(self, args: Sequence[Any], kwargs: Mapping[str, Any], url: str | None) -> Job:
        named = _identity.arguments(self.run, args, kwargs)
        # From the class, since a function would otherwise be bound as a method.
        lane = vars(self).get("lane", type(self).lane)
        job = _identity.job(self.name, url or _identity.url(named, self.unique_on))
        lane = lane(**named) if callable(lane) else lane
        return dataclasses.replace(job, fresh_for=self.fresh_for, lane=lane)

    def _encode(self, value: object) -> str | None:
        """None unless the next step of a chain would get the value as JSON anyway."""
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            if self.serializer == self.app.conf.result_serializer == "json":
                return str(json.dumps(value))
        return None

    def _value_of(self, twin: Twin) -> _Value | None:
        if twin.value is not None:
            return _Value(json.loads(twin.value))
        if isinstance(self.backend, DisabledBackend | RPCBackend):
            return None
        result = self.AsyncResult(twin.id)
        return _Value(result.result) if result.successful() else None

    def _result_of(self, twin: Twin, is_ignored: bool) -> Any:
        if twin.value is not None:
            return EagerResult(twin.id, json.loads(twin.value), states.SUCCESS, name=self.name)
        result = self.AsyncResult(twin.id)
        result.ignored = is_ignored
        return result


def _seconds_until(when: float | str | datetime | None) -> float | None:
    """Reads a time as Celery's `expires` may be written."""
    if isinstance(when, str):
        when = datetime.fromisoformat(when)
    if isinstance(when, datetime):
        return (when.replace(tzinfo=when.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return when


def _may_pass(error: Exception) -> bool:
    is_full = isinstance(error, Refused) and error.code == "full"
    return is_full or isinstance(error, Unreachable | NoCoordinator)


def _abandon(sender: object, request: Any, **_: object) -> None:
    """A task that will never run must not keep its twins out."""
    if isinstance(sender, Once) and (url := request.get(_URL)):
        with contextlib.suppress(Error):
            sender._work(_identity.job(sender.name, url), request.id).abandon()


def _on_failure(
    sender: object, exception: object, task_id: str, args: Any, kwargs: Any, **_: object
) -> None:
    """A child can die after its task is acked, and before it has said `start`."""
    if isinstance(sender, Once) and isinstance(exception, WorkerLostError):
        sender._work(sender.job(*args, **kwargs), task_id).abandon()


signals.task_revoked.connect(_abandon)
signals.task_failure.connect(_on_failure)
