"""A worker's slots, and how many jobs it claims before there are slots for them."""

import asyncio
import math
import time
from typing import Self

# The jobs that are claimed early would keep the slots busy for about this long.
_AHEAD_SECONDS = 0.02
_MOST_AHEAD = 256
# How long none is claimed early, after one could not be or had to go back.
_REST_SECONDS = 1
_SLOW_RUN_SECONDS = 1.0


class Slots:
    def __init__(self, count: int, may_claim_early: bool) -> None:
        self.count = count
        self.paused_at = -math.inf
        """When a run here last paused its lane."""
        self._free = asyncio.Semaphore(count)
        self._mean_run = _SLOW_RUN_SECONDS
        self._resting_until = -math.inf if may_claim_early else math.inf

    def ahead(self) -> int:
        """Zero unless jobs are shorter than a round trip. A power of two, so it seldom changes."""
        per_slot = int(_AHEAD_SECONDS / max(self._mean_run, 1e-6))
        if not per_slot or time.monotonic() < self._resting_until:
            return 0
        return min(_MOST_AHEAD, 1 << (self.count * per_slot).bit_length())

    def note_run(self, seconds: float) -> None:
        self._mean_run = (7 * self._mean_run + seconds) / 8

    def note_stuck(self) -> None:
        self._mean_run = _SLOW_RUN_SECONDS

    def note_pause(self) -> None:
        self.paused_at = time.monotonic()
        self.rest()

    def rest(self) -> None:
        self._resting_until = max(self._resting_until, time.monotonic() + _REST_SECONDS)


class Slot:
    """One job's hold on a slot. Jobs get them in the order in which they ask."""

    def __init__(self, slots: Slots) -> None:
        self._free, self.is_taken = slots._free, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.free()

    async def take(self, within: float) -> bool:
        if not self.is_taken:
            try:
                async with asyncio.timeout(within if self._free.locked() else None):
                    self.is_taken = await self._free.acquire()
            except TimeoutError:
                pass
        return self.is_taken

    def free(self) -> None:
        if self.is_taken:
            self.is_taken = False
            self._free.release()
