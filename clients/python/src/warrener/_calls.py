"""The calls that await an answer: what to send next, what to send again, and what to release."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _wire
from ._answers import Fields
from ._errors import Error
from ._refusals import Refused
from ._wire import Json

RESEND_SECONDS = 5
_MOST_PENDING = 100_000


@dataclass(eq=False)
class Call:
    text: Json
    deadline: float = math.inf
    wait: float = 0
    """What is added to the deadline once the coordinator says that the call is waiting."""
    alone: bool = False
    """Whether it needs a message to itself."""
    resend_on_reconnect: bool = True
    """Whether it is sent again after a reconnect, although the client is then a new caller."""

    answer: asyncio.Future[Fields] = field(init=False, default_factory=asyncio.Future)
    id: str = field(init=False, default="")
    batch: str = field(init=False, default="")
    sent_at: float = field(init=False, default=math.inf)
    is_waiting: bool = field(init=False, default=False)

    def fail(self, error: Error) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)
            self.answer.exception()  # Or asyncio logs it, if nobody waits for the call any more.


class Calls:
    def __init__(self, on_unsent: Callable[[], None]) -> None:
        self.pending: dict[str, Call] = {}
        self.unsent: dict[str, Call] = {}
        # The tokens of the claims that a run or a `Claim` holds.
        self._held_tokens: set[int] = set()
        self._ids = map(str, itertools.count())
        self._on_unsent = on_unsent

    def check_room(self) -> None:
        """Not for a worker's own calls: its concurrency bounds those, and they must get through."""
        if len(self.pending) >= _MOST_PENDING:
            raise Error(f"{_MOST_PENDING:,} calls await an answer; await some, or use submit_all")

    def add(self, call: Call) -> None:
        call.id = next(self._ids)
        self.pending[call.id] = call
        call.answer.add_done_callback(lambda _: self._remove(call))
        self._queue(call)

    def release(self, key: str, token: int) -> None:
        """Gives a claim back, without waiting for the answer."""
        self.forget_claim(token)
        self.add(Call(_wire.call("release", key=key, token=token), resend_on_reconnect=False))

    def forget_claim(self, token: int) -> None:
        """For a claim whose end the coordinator has confirmed."""
        self._held_tokens.discard(token)

    def abandon(self, call: Call) -> None:
        """For a call that nobody needs any more. Releases its claim, if that is still held."""
        call.answer.cancel()
        if not call.answer.cancelled() and not call.answer.exception():
            answer = call.answer.result()
            if _is_grant(answer) and answer["token"] in self._held_tokens:
                self.release(answer["key"], answer["token"])

    def next_batch(self) -> tuple[str, bytes]:
        """A correlation id and a body. Even one call goes in an array, to be told `waiting`."""
        batch, now, size = next(self._ids), time.monotonic(), 0
        texts: list[bytes] = []
        for call in list(itertools.islice(self.unsent.values(), _wire.BATCH_CALLS)):
            size += len(call.text)
            if texts and (call.alone or size > _wire.BATCH_BYTES):
                break
            del self.unsent[call.id]
            call.batch, call.sent_at = batch, now
            texts.append(b'%s,"call_id":"%s"}' % (call.text[:-1], call.id.encode()))
            if call.alone:
                return batch, texts[0]
        return batch, _wire.array(texts)

    def resend(self, sent_before: float = math.inf) -> None:
        """They go ahead of the calls that have never been sent."""
        if due := [call for call in self.pending.values() if call.sent_at < sent_before]:
            later, self.unsent = self.unsent, {}
            for call in [*due, *later.values()]:
                self._queue(call)

    def unanswered_since(self) -> float:
        sent = (call.sent_at for call in self.pending.values() if not call.is_waiting)
        return min(sent, default=math.inf)

    def change_caller(self, cause: Error) -> None:
        for call in self.pending.values():
            if not call.resend_on_reconnect:
                call.fail(cause)
        self.resend()

    def receive(self, batch: str, body: Any) -> None:
        for answer in body if isinstance(body, list) else [body]:
            if not isinstance(answer, dict) or "status" not in answer:
                continue
            if (call_id := answer.get("call_id")) is None:
                # An error about the message as a whole.
                for refused in [call for call in self.pending.values() if call.batch == batch]:
                    self._answer(refused, answer)
            elif (call := self.pending.get(call_id)) and not call.answer.done():
                self._answer(call, answer)
            elif _is_grant(answer) and answer["token"] not in self._held_tokens:
                # A new leader can grant a claim to a call that was answered long ago.
                self.release(answer["key"], answer["token"])

    def _answer(self, call: Call, answer: Fields) -> None:
        if call.answer.done():
            return
        if answer["status"] == "waiting":
            call.deadline, call.wait, call.is_waiting = call.deadline + call.wait, 0, True
        elif answer["status"] == "error":
            call.fail(Refused(answer["code"], answer["message"]))
        else:
            if _is_grant(answer):
                self._held_tokens.add(answer["token"])
            call.answer.set_result(answer)

    def _queue(self, call: Call) -> None:
        call.sent_at, call.is_waiting = math.inf, False
        self.unsent[call.id] = call
        self._on_unsent()

    def _remove(self, call: Call) -> None:
        del self.pending[call.id]
        self.unsent.pop(call.id, None)


def _is_grant(answer: Fields) -> bool:
    return answer["status"] in ("run", "granted")
