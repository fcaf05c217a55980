"""Takes a kind's jobs from the coordinator, with one `take` open at a time."""

import asyncio
import time

from . import _wire
from ._amqp import Lost
from ._answers import Fields
from ._calls import Call
from ._client import Client
from ._refusals import Refused
from ._run import Run
from ._slots import Claimed, Slots

_MOST_RUNS = 1_000
# The jobs that are claimed early would keep the slots busy for about this long.
_AHEAD_SECONDS = 0.02
_MOST_AHEAD = 512
# An early claim goes back if its job has not begun by then.
_BEGIN_SECONDS = 0.2
# How long none is claimed early, after some had to go back.
_REST_SECONDS = 1
_RETRY_SECONDS = 1
_WITHDRAW_SECONDS = 1


class Taker:
    def __init__(self, client: Client, worker: str, slots: Slots) -> None:
        self.limit: int | None = None
        """If set, the most jobs to have in hand for now. None is then claimed early."""
        self._client, self._caller, self._worker = client, client._caller, worker
        self._slots, self._was_unbound = slots, False
        # How many jobs had ended when the coordinator last had none to give early.
        self._refused_early_at = -1

    async def open(self) -> None:
        await self._caller.bind(self._worker)

    async def run(self) -> None:
        """Until the worker closes, or it must be opened again: after a pause, if it raises."""
        slots = self._slots
        while True:
            await slots.changed.until(lambda: not slots.is_open or any(self._wanted()))
            if not slots.is_open:
                return
            try:
                await self._take(*self._wanted())
                self._was_unbound = False
            except Refused as refusal:
                if refusal.code == "not_bound":
                    if not self._was_unbound:
                        self._was_unbound = True
                        return
                    raise Lost("its reply queue is not bound to its kind's exchange") from None
                if refusal.code != "full":
                    raise
                await slots.changed.until(lambda: not slots.is_open, _RETRY_SECONDS)

    def _wanted(self) -> tuple[int, int]:
        """How many jobs to take for free slots, and how many more to claim early."""
        slots = self._slots
        if not slots.takes_jobs():
            return 0, 0
        room = slots.count if self.limit is None else min(self.limit, slots.count)
        free, ahead = min(max(room - len(slots), 0), _MOST_RUNS), self._ahead()
        early = min(max(room + ahead - len(slots) - free, 0), _MOST_RUNS - free)
        if not free and (2 * early < ahead or self._refused_early_at == slots.ended):
            return 0, 0
        return free, early

    def _ahead(self) -> int:
        """Zero unless jobs are about as short as a round trip."""
        slots = self._slots
        if self.limit is not None or time.monotonic() < slots.recalled_at + _REST_SECONDS:
            return 0
        per_slot = int(_AHEAD_SECONDS / max(slots.mean_run_seconds, 1e-6))
        return min(slots.count * per_slot, _MOST_AHEAD)

    async def _take(self, free: int, early: int) -> None:
        slots, asked_at = self._slots, time.monotonic()
        text = _wire.call("take", worker=self._worker, count=free + early, early=early or None)
        answer = self._caller.send(Call(text, resend_on_reconnect=False))
        answer.add_done_callback(lambda _: slots.changed.notify())
        try:
            await slots.changed.until(lambda: answer.done() or not slots.is_open)
            if not answer.done():
                withdraw = _wire.call("take", worker=self._worker, count=0)
                self._caller.send(Call(withdraw, self._caller.deadline()))
                await slots.changed.until(answer.done, _WITHDRAW_SECONDS)
        finally:
            answer.cancel()  # Runs that come later are released.
        if answer.cancelled():
            return
        runs = answer.result().get("runs", [])
        if not runs and not free:
            self._refused_early_at = slots.ended
        for run in runs:
            self._add(run, is_recalled=slots.recalled_at > asked_at)
        if runs and runs[-1].get("early"):
            token = max(run["token"] for run in runs)
            asyncio.get_running_loop().call_later(_BEGIN_SECONDS, slots.recall, token)

    def _add(self, run: Fields, *, is_recalled: bool) -> None:
        job, is_early = run["job"], run.get("early", False)
        if is_early and is_recalled:
            self._caller.calls.release(run["key"], run["token"])
        else:
            self._slots.add(Claimed(Run(self._client, job, run), job, None, is_early))
