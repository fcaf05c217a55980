"""Tells the coordinator how a run ended."""

import asyncio
import math

from . import _wire
from ._answers import Fields
from ._caller import Caller
from ._calls import Call
from ._log import log
from ._refusals import Refused
from ._run import Outcome, Run
from ._wire import Json


async def report(
    caller: Caller, job: Fields, text: Json, run: Run, outcome: Outcome, deadline: float = math.inf
) -> Fields:
    """Keeps trying through reconnects and elections, until `deadline` or the client's close."""
    try:
        answer = await _send(
            caller, _job_to_report(job, text, run, outcome), run, outcome, deadline
        )
    except Refused as refusal:
        # Without a report that is accepted, the job would stay running for good.
        answer = await _send(caller, text, run, Outcome.fail(refusal), deadline)
    caller.calls.forget_claim(run.token)
    if answer["status"] == "stale" and not run._may_be_unfinished:
        log.warning("%r was taken over; its report is ignored", run, extra={"key": run.key})
    return answer


async def _send(
    caller: Caller, job: Json | None, run: Run, outcome: Outcome, deadline: float
) -> Fields:
    key = None if job else run.key
    text = _wire.call(outcome._op, job=job, key=key, token=run.token, **outcome._fields)
    return await asyncio.shield(caller.send(Call(text, deadline)))


def _job_to_report(job: Fields, text: Json, run: Run, outcome: Outcome) -> Json | None:
    """None if its key will do. Once the claim has gone, the coordinator may know no more of it."""
    if outcome._fresh_for is None:
        return text if run._is_revoked else None
    # Only what `done` reads of a job, since encoding the rest again could change it.
    names = {name: job.get(name) for name in ("url", "worker", "processor", "exact", "ticket")}
    return _wire.extend(b'{"fresh_for":%s}' % outcome._fresh_for, **names)
