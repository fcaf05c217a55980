"""Which inbox calls go to.

The leader's fast inbox spares each message a sync of the disk, and goes when that leader does.
Calls keep their order, because a client changes over only when nothing can be overtaken: to the
fast inbox when the `ping` that names it was the last message sent, and back when a return or
another `ping` shows that it has gone.
"""

import math
from dataclasses import dataclass

INBOX = "rpc"

# A program that makes few calls is spared the `ping`.
_ANSWERS_BEFORE_PING = 8
_HOLD_SECONDS = 0.5
_SILENCE_SECONDS = 0.2
# An overloaded leader is silent too. A new one allows 2 s for what was lost to be resent.
_PING_SECONDS = 1
_LOST_PING_SECONDS = 5


@dataclass
class _Ping:
    batch: str
    checks: str
    """The routing key that was in use."""


class Routing:
    def __init__(self) -> None:
        self.key = INBOX
        """The routing key of calls."""
        self.unanswered_since = math.inf
        """When the oldest call was sent that has had no answer."""
        self._answers = 0
        self._ping: _Ping | None = None
        self._pinged_at = -math.inf

    def needs_ping(self, now: float) -> bool:
        if now < self._pinged_at + (_LOST_PING_SECONDS if self._ping else _PING_SECONDS):
            return False
        if self.key == INBOX:
            return self._answers >= _ANSWERS_BEFORE_PING
        return now >= self.unanswered_since + _SILENCE_SECONDS

    def note_ping(self, batch: str, now: float) -> None:
        self._ping, self._pinged_at, self._answers = _Ping(batch, self.key), now, 0

    def holds_calls(self, now: float) -> bool:
        """Whether calls must wait for a `ping` to name the fast inbox."""
        return self._is_asking() and now < self._pinged_at + _HOLD_SECONDS

    def note_sent(self) -> None:
        if self._is_asking():
            self._ping = None

    def on_answer(self, batch: str, body: object) -> bool:
        """Returns whether open calls must be resent."""
        self._answers += 1
        if not self._ping or self._ping.batch != batch:
            return False
        named = body.get("fast_inbox") if isinstance(body, dict) else None
        checked, self._ping = self._ping.checks, None
        if checked != INBOX:
            return named != checked and self.on_gone(checked)
        if isinstance(named, str):
            self.key, self._pinged_at, self.unanswered_since = named, -math.inf, math.inf
        return False

    def on_gone(self, key: str) -> bool:
        """The inbox with this routing key has gone. Returns whether open calls must be resent."""
        if key != self.key or key == INBOX:
            return False
        self.key, self._answers, self._ping = INBOX, 0, None
        return True

    def _is_asking(self) -> bool:
        return self._ping is not None and self._ping.checks == INBOX
