"""The task class."""

import contextlib
import dataclasses
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from celery import Task, signals, states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend
from celery.exceptions import Ignore, OperationalError, Reject, Retry, WorkerLostError
from celery.result import EagerResult
from celery.utils.imports import symbol_by_name
from kombu.utils import json

from .._answers import Answer
from .._errors import Error, NoCoordinator, Unreachable
from .._job import Job
from .._log import log
from .._outcome import Outcome, failure
from .._wire import Duration
from . import _connection, _held, _identity, _intake, _purges, _work
from ._held import HeldRun
from ._sending import Sending, countdown, is_full
from ._times import seconds_until
from ._work import Twin, Work

# The work's `url`. A worker could derive another, since arguments change as they are serialized.
_URL = "warrener_url"
# Whether this task found a twin, and so takes the value of the next one that succeeds.
_FOLLOWS = "warrener_follows"
# When it was first throttled, or found its twin running, in Unix seconds.
_SINCE = "warrener_since"
# When a task that waits may start, in Unix seconds. It counts only in Celery's queue.
_DUE = "warrener_due"
# With any of these, something waits for this very task, so it is sent even if it has a twin.
_DEPENDANTS = ("task_id", "link", "link_error", "chain", "chord", "group_id")

_LONGEST_WAIT_SECONDS = 30
_OUTAGE_SECONDS = 5
# A task that the coordinator cannot hold goes round its queue, and pauses this long each time.
_PAUSE_SECONDS = 0.5
_THROTTLED_FOR_SECONDS = 86_400

_running: ContextVar[Work | None] = ContextVar("warrener.celery", default=None)


@dataclasses.dataclass(frozen=True)
class _Value:
    """What a twin returned, which may be None."""

    value: Any


class Throttled(Exception):
    """Raise it in a `Once` task to pause its lane for all workers, and run again afterwards."""

    def __init__(
        self, retry_after: str | float | timedelta | None = None, quota: str | None = None
    ) -> None:
        """`retry_after` is a `Retry-After` header or seconds. Default: 1 s, which doubles.

        With `quota`, that quota of the task pauses, and the lane does not.
        """
        super().__init__(retry_after)
        self.retry_after, self.quota = retry_after, quota


class Once(Task):  # type: ignore[misc]
    """A task that is not sent while its twin is unfinished or fresh, and obeys its limits.

    Among several base classes, it must come first.
    """

    unique_on: Sequence[str] | None = None
    """The names of the arguments that make two calls twins. Default: all of them."""
    fresh_for: Duration = 0
    """For how long after a success its twins get its value, and do not run."""
    lane: str | Callable[..., str | None] | None = None
    """What it shares limits and pauses with. A function is given every argument, by name."""
    quotas: Mapping[str, float] | Callable[..., Mapping[str, float] | None] | None = None
    """What a start spends of each quota. A function is given every argument, by name."""

    @classmethod
    def on_bound(cls, app: Any) -> None:
        super().on_bound(app)
        if cls.unique_on is not None:
            _identity.check_unique_on(cls.run, cls.unique_on)
        app.steps["consumer"].add(_intake.Step)
        # Celery gives these only to the tasks that name no base.
        if "django" in sys.modules and not hasattr(cls, "delay_on_commit"):
            django_task = symbol_by_name("celery.contrib.django.task:DjangoTask")
            cls.delay_on_commit = django_task.delay_on_commit
            cls.apply_async_on_commit = django_task.apply_async_on_commit

    def job(self, /, *args: Any, **kwargs: Any) -> Job:
        """The work of a call with these arguments, for `Client.inspect`, `forget` and the like."""
        return self._job(args, kwargs, None)

    def spend(self, quota: str, amount: float) -> None:
        """As `Run.spend`, from the running task. It does nothing in a direct or eager call."""
        if work := _running.get():
            work.spend(quota, amount)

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
            after.fail(Outcome.fail("the task asked to be retried"))
        always = any(map(options.get, _DEPENDANTS))
        with self._sending(work, always, after, options.get("producer")) as twin:
            if twin and not always:
                return self._result_of(twin, bool(options.get("ignore_result", self.ignore_result)))
            ours = {_URL: work.job.url, _FOLLOWS: work.found_twin, _SINCE: None, _DUE: None}
            options = _with_headers(options | {"task_id": work.task_id}, ours)
            replaces = after.held if after else None
            sending = Sending(self, work, args, kwargs, options, always, replaces)
            # A task that may only have to take its twin's value does not wait for any limit.
            is_limited = work.is_limited and not twin
            return sending.send(super().apply_async, is_limited, countdown(options))

    def retry(self, *args: Any, **options: Any) -> Any:
        # `autoretry_for` would otherwise spend a retry on a throttle.
        if isinstance(options.get("exc"), Throttled):
            raise options["exc"]
        return super().retry(*args, **options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request, outer = self.request, _running.get()
        if request.called_directly or request.is_eager or (outer and outer.task_id == request.id):
            return super().__call__(*args, **kwargs)
        held = _held.text(request)
        if not held and not self._pause_until_due():
            self._requeue({})
            raise Ignore
        with contextlib.ExitStack() as stack:
            try:
                work = self._work(self._job(args, kwargs, request.get(_URL)), request.id)
                if held:
                    work.held = HeldRun(work.client, held)
                    stack.enter_context(self._ending(work.held))
                    if not self._may_run(work, work.held):
                        raise Ignore
                stack.callback(_running.reset, _running.set(work))
                stack.callback(work.end)
                found = self._start(work)
            except Ignore:
                raise
            except Exception as error:
                if not _may_pass(error):
                    _abandon(self, request)
                    raise
                log.warning("task %s cannot start yet: %s", request.id, error)
                if held:
                    time.sleep(_PAUSE_SECONDS)
                    raise _intake.NotStarted(error, requeue=True) from None
                self._requeue({_DUE: time.time() + _OUTAGE_SECONDS})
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

    def _pause_until_due(self) -> bool:
        left = (self.request.get(_DUE) or 0) - time.time()
        if left > 0:
            time.sleep(min(left, _PAUSE_SECONDS))
        return left <= _PAUSE_SECONDS

    @contextlib.contextmanager
    def _ending(self, held: HeldRun) -> Iterator[None]:
        """Keeps the held job if Celery would requeue a message."""
        try:
            yield
        except Reject as error:
            if error.requeue and (self.acks_late or isinstance(error, _intake.NotStarted)):
                held.outcome, held.comes_again = Outcome.released(), True
            raise
        except BaseException as error:
            # The backoff lets the worker end the job first, if this is a time limit or a revoke.
            if self.acks_late and not isinstance(error, Exception):
                held.outcome, held.comes_again = failure(error), True
            raise
        finally:
            held.end()

    def _may_run(self, work: Work, held: HeldRun) -> bool:
        """The coordinator brings back the task of a worker that died. Celery may not want that."""
        if held.run and held.run.crashes and not self.acks_late:
            return work.is_unstarted()
        return held.run is not None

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
            work.throttle(throttled.retry_after, throttled.quota)
            if self._waited() > _THROTTLED_FOR_SECONDS:
                raise
            self._wait(work, None)
            raise Ignore from None
        except (Ignore, Reject, Retry):
            raise
        except Exception as error:
            work.fail(failure(error))
            raise
        work.outcome = _work.done(work.task_id, self._encode(value))
        return value

    def _wait(self, work: Work, start: Answer | None) -> None:
        """Has the task come back when `start` allows, or else when its throttle ends."""
        state = None if start is None else start.state
        twin_runs, is_queued = state == "running", state in ("requested", "queued") and work.is_own
        work.is_own = is_queued
        # A request would bring the work back, if it has ended or been cancelled since `start`.
        sending = self._sending(work, always=True, after=work)
        with contextlib.nullcontext() if twin_runs or is_queued else sending:
            answer = work.end() if start is None else start
            seconds = seconds_until(None if answer is None else answer.until)
            is_limited = work.is_limited and not twin_runs
            if seconds is None:
                # Nobody knows when a twin will end. The longer it runs, the less often this asks.
                seconds = min(max(1, self._waited() / 8), _LONGEST_WAIT_SECONDS)
            elif is_limited:
                # The lane or the quota may be resumed meanwhile.
                seconds = min(seconds, _LONGEST_WAIT_SECONDS)
            ours: dict[str, object] = {_URL: work.job.url, _DUE: time.time() + seconds}
            ours[_FOLLOWS] = twin_runs or work.found_twin
            if start is None or twin_runs:
                ours[_SINCE] = self.request.get(_SINCE) or int(time.time())
            # If its limits have let it start, what stops it is something else, such as its kind.
            waits_for_limits = is_limited and (start is None or not work.is_admitted)
            delay = None if waits_for_limits else max(seconds, 0.001)
            with self._again(ours) as again:
                Sending(self, work, again.args, again.kwargs, again.options, True, work.held).send(
                    super().apply_async, is_limited, delay
                )

    def _waited(self) -> float:
        now = time.time()
        return now - float(self.request.get(_SINCE) or now)

    def _requeue(self, ours: Mapping[str, object]) -> None:
        """To the tail of its queue. With a countdown it would fill the worker's prefetch."""
        with self._again(ours) as again:
            super().apply_async(again.args, again.kwargs, **again.options)

    @contextlib.contextmanager
    def _again(self, ours: Mapping[str, object]) -> Iterator[Any]:
        """Send the signature in this block. It has the same id, route and count of retries."""
        again = self.signature_from_request(add_to_parent=False)
        again.options = _with_headers(again.options, ours)
        try:
            yield again
        except Exception as error:
            if self.acks_late and isinstance(error, OperationalError):
                raise Reject(error, requeue=True) from error
            _abandon(self, self.request)
            raise

    def _sending(
        self, work: Work, always: bool, after: Work | None, producer: Any = None
    ) -> contextlib.AbstractContextManager[Twin | None]:
        def is_lost(twin: Twin) -> bool:
            return _purges.is_lost(self, work, twin, producer)

        return work.sending(always=always, after=after, is_lost=is_lost)

    def _work(self, job: Job, task_id: str) -> Work:
        return Work(_connection.client(self.app), job, task_id)

    def _job(self, args: Sequence[Any], kwargs: Mapping[str, Any], url: str | None) -> Job:
        named = _identity.arguments(self.run, args, kwargs)

        def option(name: str) -> Any:
            # From the class, since a function would otherwise be bound as a method.
            given = vars(self).get(name, getattr(type(self), name))
            return given(**named) if callable(given) else given

        job = _identity.job(self.name, url or _identity.url(named, self.unique_on))
        lane, quotas = option("lane"), option("quotas") or None
        return dataclasses.replace(job, fresh_for=self.fresh_for, lane=lane, quotas=quotas)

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


def _with_headers(options: dict[str, Any], ours: Mapping[str, object]) -> dict[str, Any]:
    return options | {"headers": {**(options.get("headers") or {}), **ours}}


def _may_pass(error: Exception) -> bool:
    return is_full(error) or isinstance(error, Unreachable | NoCoordinator)


def _abandon(sender: object, request: Any, **_: object) -> None:
    """A task that will never run must not keep its twins out."""
    if isinstance(sender, Once) and (url := request.get(_URL)):
        with contextlib.suppress(Error):
            sender._work(_identity.job(sender.name, url), request.id).abandon()


def _on_revoked(sender: Any, request: Any, **_: object) -> None:
    """The coordinator would bring back a held task that was terminated."""
    _abandon(sender, request)
    if held := _held.text(request):
        _held.end(_connection.client(sender.app), held)


def _on_failure(
    sender: object, exception: object, task_id: str, args: Any, kwargs: Any, **_: object
) -> None:
    """A child can die after its task is acked, and before it has said `start`."""
    if isinstance(sender, Once) and isinstance(exception, WorkerLostError):
        sender._work(sender.job(*args, **kwargs), task_id).abandon()


signals.task_revoked.connect(_on_revoked)
signals.task_failure.connect(_on_failure)
