"""Sends a task: to the coordinator if it may have to wait, and otherwise to Celery's queue."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from celery import Task

from .._errors import Error
from .._job import Job
from .._log import log
from .._refusals import Refused
from . import _held, _queues
from ._held import HeldRun
from ._start import in_one_message
from ._times import seconds_until
from ._work import Work


@dataclasses.dataclass
class Sending:
    task: Task
    work: Work
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    options: dict[str, Any]
    always: bool
    """Whether the task is sent even if the coordinator fails, or refuses it."""
    replaces: HeldRun | None = None
    """The run that sends its own task again."""

    def send(self, publish: Callable[..., Any], is_limited: bool, delay: float | None) -> Any:
        """`publish` is Celery's `apply_async`, which makes the message in either case.

        If it `is_limited`, the task waits for its work's lane and quotas.
        """
        app, options = self.task.app, self.options
        queue = _queues.destination(self.task, self.args, self.kwargs, options)
        may_wait = (is_limited or delay) and self.work.is_checked
        if not (may_wait and queue and app.conf.task_protocol == 2) or options.get("connection"):
            self._note_queued(queue)
            return publish(self.args, self.kwargs, **options)
        job = _held.job(self.task, queue, self.work.task_id, self.work.job.url)
        job = dataclasses.replace(job, delay=delay)
        if is_limited:
            job = dataclasses.replace(job, lane=self.work.job.lane, quotas=self.work.job.quotas)

        def take(body: object, publishing: Mapping[str, Any]) -> bool:
            whole = _held.with_message(job, body, publishing)
            if whole and self._hold(whole, queue):
                return True
            self._note_queued(queue)
            return False

        with app.producer_or_acquire(options.get("producer")) as producer:
            diverter = _held.Diverter(producer, self.work.task_id, take)
            return publish(self.args, self.kwargs, **options | {"producer": diverter})

    def _hold(self, job: Job, queue: str) -> bool:
        client = self.work.client

        def submit() -> Any:
            if self.replaces:
                self.replaces.hand_over(job)
            if self.work.is_own:
                self.work.write_note(self._expires_in(), queue, is_held=True)
            return client.submit(job)

        try:
            in_one_message(client, submit).wait()
        except Error as error:
            # The call may yet arrive, and a job that it was to replace is still there.
            client.cancel(job)
            if not self.always and not is_full(error):
                raise
            log.warning("task %s goes to Celery's queue: %s", self.work.task_id, error)
            return False
        return True

    def _note_queued(self, queue: str | None) -> None:
        # With quorum queues, a countdown is spent in other queues than the task's.
        known = None if countdown(self.options) else queue
        if self.work.is_own:
            with self._logging_if_always():
                self.work.write_note(self._expires_in(), known).wait()

    @contextlib.contextmanager
    def _logging_if_always(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if not self.always:
                raise
            log.warning("the twins of task %s may be sent too: %s", self.work.task_id, error)

    def _expires_in(self) -> float | None:
        return seconds_until(self.options.get("expires", self.task.expires))


def is_full(error: Exception) -> bool:
    return isinstance(error, Refused) and error.code == "full"


def countdown(options: Mapping[str, Any]) -> float | None:
    seconds = seconds_until(options.get("countdown") or options.get("eta"))
    return seconds if seconds and seconds > 0 else None
