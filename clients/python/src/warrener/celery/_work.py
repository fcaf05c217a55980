"""What is said to the coordinator about one task, from its sending to its end.

A `duplicate` does not say which task has the work. So while a work is under way a second one, its
note, is kept `done`, with that task's id as its result. Afterwards the work's own result has it.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from .. import _answers, _job, _wire
from .._answers import Answer, Fields
from .._claim import Claim
from .._client import Client
from .._errors import Error
from .._job import Job
from .._log import log
from .._report import report
from .._run import Outcome, Run
from .._thread import Reply

T = TypeVar("T")

_NOTES_KIND = "celery.ids"
# A note is forgotten when its task ends. This is for those whose tasks were lost.
_NOTE_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class Twin:
    """The task that has a work, or that last finished it."""

    id: str
    value: str | None = None
    """What it returned, as JSON, if it has finished and that could be kept."""


class Work:
    def __init__(self, client: Client, job: Job, task_id: str) -> None:
        self.job, self.task_id = job, task_id
        self.outcome = Outcome.released()
        """What is reported when the run ends."""
        self.is_own = False
        """Whether `start` found that this task has the work, and not a twin."""
        self._client = client
        self._note = Job(
            job.url, worker=_NOTES_KIND, processor=job.worker + job.processor, exact=True
        )
        self._run: Run | None = None
        self._ending: Reply[Fields] | None = None

    @contextlib.contextmanager
    def sending(
        self, *, expires_in: float | None, always: bool, after: "Work | None"
    ) -> Iterator[Twin | None]:
        """Publish the task in this block, which is given its twin if it has one.

        With `always`, the block runs even if the coordinator fails. The run of `after` ends in the
        same message as this work is requested, so that no rival comes between them.
        """
        with contextlib.ExitStack() as stack:
            claim, twin = None, None
            try:
                claim, twin = self._request(after)
                stack.enter_context(claim)
                if not twin:
                    # The broker drops an expired message and tells nobody, so its note expires too.
                    self._write_note(_NOTE_SECONDS if expires_in is None else expires_in).wait()
            except Error as error:
                if not always:
                    raise
                log.warning("sending task %s unchecked: %s", self.task_id, error)
            try:
                yield None if twin and twin.id == self.task_id else twin
            except BaseException:
                self.abandon()
                raise
            try:
                if claim:
                    claim.queued().wait()
            except Error as error:
                log.warning("task %s is sent, but its twins may be too: %s", self.task_id, error)

    def start(self, *, expires: bool) -> Answer:
        """Asks to run the task now. Whatever comes of it, call `end` afterwards."""

        def ask() -> tuple[Reply[Answer], Reply[Fields]]:
            note = self._client.result(self._note, wait=0)
            return note, self._client._call("start", dict, job=_job.encode(self.job), keep=False)

        note, asked = self._in_one_message(ask)
        start = asked.wait()
        if start["status"] == "run":
            self._run = Run(self._client, {"url": self.job.url}, start)
        self.is_own = _twin(note.wait()) == Twin(self.task_id)
        if self._run and (expires or not self.is_own):
            self._write_note(_NOTE_SECONDS)
        return _answers.answer(start)

    @property
    def is_running(self) -> bool:
        return self._run is not None

    def end(self) -> Answer | None:
        """Reports `outcome`, once. If that is not answered in time, it is sent on unattended."""
        try:
            if self._run:
                self._in_one_message(self._send_report)
            ending, self._ending = self._ending, None
            return _answers.answer(ending.wait()) if ending else None
        except (TimeoutError, Error) as error:
            log.warning("the end of task %s is not yet reported: %r", self.task_id, error)
            return None

    def look(self) -> tuple[Answer, Twin | None]:
        """Where the work stands, and the task that finished it."""
        answer = self._client.result(self.job, wait=0).wait()
        return answer, _twin(answer)

    def forget(self) -> None:
        self._client.forget(self.job).wait()

    def abandon(self) -> None:
        """Frees the work, if this task is the one that has it. It does not block."""

        async def abandon() -> None:
            if _twin(await self._client.result(self._note, wait=0)) == Twin(self.task_id):
                await asyncio.gather(self._client.forget(self._note), self._client.cancel(self.job))

        self._client._thread.start(abandon())

    def _request(self, after: "Work | None") -> tuple[Claim, Twin | None]:
        """Gives neither a grant nor a twin if the work's task has expired, or cannot be named."""

        def ask() -> Reply[Claim]:
            if after:
                after._send_report()
            return self._client.request(self.job)

        # A second time, since the twin may have ended before it was looked up.
        for _ in range(2):
            if claim := self._in_one_message(ask).wait():
                break
            named_by = self.job if claim.state == "done" else self._note
            if twin := _twin(self._client.result(named_by, wait=0).wait()):
                return claim, twin
        return claim, None

    def _write_note(self, seconds: float) -> Reply[Answer]:
        # `result` answers for a minute however short `fresh_for` is, so the note has its own end.
        note = dataclasses.replace(self._note, fresh_for=max(seconds, 0))
        return self._client.done(note, result={"id": self.task_id, "until": time.time() + seconds})

    def _send_report(self) -> None:
        run, self._run = self._run, None
        if run:
            self._client.forget(self._note)
            self._ending = self._client._thread.start(self._report(run))

    async def _report(self, run: Run) -> Fields:
        caller = self._client._caller
        async with asyncio.timeout(caller.timeout):
            return await report(caller, {}, _job.encode(self.job), run, self.outcome)

    def _in_one_message(self, make_calls: Callable[[], T]) -> T:
        """The client's thread sends nothing while it is itself making the calls."""

        async def call() -> T:
            return make_calls()

        return self._client._thread.start(call()).wait()


def done(task_id: str, value: str | None) -> Outcome:
    """Keeps the task's id for its twins and, if it fits, its value."""
    whole = {"id": task_id, "value": value}
    fits = len(_wire.encode(whole)) <= _wire.RESULT_BYTES
    return Outcome.done(whole if fits else {"id": task_id})


def _twin(answer: Answer) -> Twin | None:
    kept = None if answer.result_dropped else answer.result
    if isinstance(kept, dict) and "id" in kept and time.time() < kept.get("until", math.inf):
        return Twin(kept["id"], kept.get("value"))
    return None
