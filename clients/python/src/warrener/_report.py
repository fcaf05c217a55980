"""Tells the coordinator how a run ended."""

import asyncio
import math
from collections.abc import Callable

from . import _wire
from ._answers import Fields
from ._caller import Caller
from ._calls import Call
from ._errors import Closed
from ._log import log
from ._outcome import Outcome
from ._refusals import Refused
from ._run import Run
from ._wire import Json

# All that `done` reads of a job, beside `fresh_for`. Encoding the rest again could change it.
_NAMES = ("url", "worker", "processor", "exact", "ticket", "sensitive")


async def report(
    caller: Caller,
    job: Fields,
    text: Json | None,
    run: Run,
    outcome: Outcome,
    deadline: float = math.inf,
) -> Fields:
    """`send_report` for code that waits. The report goes on if this is cancelled."""
    ended: asyncio.Future[asyncio.Future[Fields]] = asyncio.Future()
    send_report(caller, job, text, run, outcome, ended.set_result, deadline)
    return (await asyncio.shield(ended)).result()


def send_report(
    caller: Caller,
    job: Fields,
    text: Json | None,
    run: Run,
    outcome: Outcome,
    on_end: Callable[[asyncio.Future[Fields]], None],
    deadline: float = math.inf,
) -> None:
    """Keeps trying through reconnects and elections, until `deadline` or the client's close.

    `text` is the job as it was delivered, if it came from a queue.
    """

    def on_answer(answer: asyncio.Future[Fields]) -> None:
        if isinstance(refusal := answer.exception(), Refused):
            # Without a report that is accepted, the job would stay running for good.
            _send(caller, text, run, Outcome.fail(refusal), deadline).add_done_callback(end)
        else:
            end(answer)

    def end(answer: asyncio.Future[Fields]) -> None:
        if not answer.exception():
            caller.calls.forget_claim(run.token)
            if answer.result()["status"] == "stale" and not run._may_be_unfinished:
                log.warning("%r was taken over; its report is ignored", run, extra={"key": run.key})
            elif message := answer.result().get("message"):
                log.warning("%r: %s", run, message, extra={"key": run.key})
        on_end(answer)

    named = _job_to_report(job, text, run, outcome)
    _send(caller, named, run, outcome, deadline).add_done_callback(on_answer)


def _send(
    caller: Caller, job: Json | None, run: Run, outcome: Outcome, deadline: float
) -> asyncio.Future[Fields]:
    if job or outcome._fields or run._spent:
        key, fields = None if job else run.key, outcome._fields | {"spent": run.spent or None}
        text = _wire.call(outcome._op, job=job, key=key, token=run.token, **fields)
    else:
        values = outcome._op.encode(), run.key.encode(), run.token
        text = Json(b'{"op":"%s","key":"%s","token":%d}' % values)
    call = Call(text, deadline)
    try:
        caller.send(call)
    except Closed as error:
        call.fail(error)
    return call.answer


def _job_to_report(job: Fields, text: Json | None, run: Run, outcome: Outcome) -> Json | None:
    """None if its key will do. Once the claim has gone, the coordinator may know no more of it."""
    if outcome._fresh_for is None and run._is_kept and not run._is_revoked:
        return None
    if outcome._fresh_for is None and (text or outcome._op != "done"):
        return text
    fresh_for = outcome._fresh_for or _wire.encode(job.get("fresh_for"))
    return _wire.extend(b'{"fresh_for":%s}' % fresh_for, **{name: job.get(name) for name in _NAMES})
