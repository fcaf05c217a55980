"""One `start` of a job, and the report that ends its run."""

import asyncio
from collections.abc import Callable, Mapping
from typing import TypeVar

from .. import _answers
from .._answers import Answer, Fields
from .._client import Client
from .._errors import Error
from .._log import log
from .._outcome import Outcome
from .._report import report
from .._run import Run
from .._thread import Reply
from .._wire import Json

T = TypeVar("T")


class Start:
    def __init__(
        self, client: Client, job: Json, quotas: Mapping[str, float] | None, *, keep: bool
    ) -> None:
        """Sends the call, and does not wait for its answer. `quotas` are the job's."""
        self.run: Run | None = None
        """Set from the answer `run` until the report."""
        self._client, self._job, self._quotas, self._keep = client, job, quotas, keep
        self._asked = client._call("start", dict, job=job, keep=keep)
        self._reported: Reply[Fields] | None = None

    def wait(self) -> Answer:
        answer = self._asked.wait()
        if answer["status"] == "run":
            self.run = Run(self._client, {"url": "", "quotas": self._quotas}, answer)
            self.run._is_kept = self._keep
        return _answers.answer(answer)

    def send_report(self, outcome: Outcome) -> None:
        """Does nothing unless the job is running."""
        run, self.run = self.run, None
        if run:
            self._reported = self._client._thread.start(self._report(run, outcome))

    def await_report(self) -> Answer | None:
        """A report that is not answered in time is sent on unattended."""
        reported, self._reported = self._reported, None
        try:
            return _answers.answer(reported.wait()) if reported else None
        except (TimeoutError, Error) as error:
            log.warning("the end of a task is not yet reported: %r", error)
            return None

    async def _report(self, run: Run, outcome: Outcome) -> Fields:
        caller = self._client._caller
        async with asyncio.timeout(caller.timeout):
            return await report(caller, {}, self._job, run, outcome)


def in_one_message(client: Client, make_calls: Callable[[], T]) -> T:
    """The client's thread sends nothing while it is itself making the calls."""

    async def call() -> T:
        return make_calls()

    return client._thread.start(call()).wait()
