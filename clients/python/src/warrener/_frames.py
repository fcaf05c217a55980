"""Reads the broker's frames before aiormq does, and takes the messages out of them.

aiormq spends a task on each message, and lets only three arrive at a time, which keeps calls from
sharing a batch and slows a worker on a queue of the user's own by a third. It drops the connection
at properties that it cannot read, such as a binary correlation id, and logs the bodies of returned
messages. Nor does it tell of the broker's alarms.
"""

import asyncio
import contextlib
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import pamqp.frame
from pamqp import commands, heartbeat

_METHOD, _CONTENT_HEADER, _CONTENT_BODY = 1, 2, 3
_DELIVER = struct.pack(">I", commands.Basic.Deliver.index)
_RETURN = struct.pack(">I", commands.Basic.Return.index)
_BLOCKED = struct.pack(">I", commands.Connection.Blocked.index)
_UNBLOCKED = struct.pack(">I", commands.Connection.Unblocked.index)
_NOT_ALLOWED = struct.pack(">IH", commands.Connection.Close.index, 530)
# A broker that is sending messages sends no heartbeats, and aiormq must still hear something.
_SILENT_SECONDS = 0.25


@dataclass
class Message:
    tag: int
    header: bytes = b""
    parts: list[bytes] = field(default_factory=list)
    missing_bytes: int = 0

    def correlation_id(self) -> str | None:
        with contextlib.suppress(Exception):
            properties = cast(Any, pamqp.frame.unmarshal(self.header)[2]).properties
            return cast(str | None, properties.correlation_id)
        return None


class Frames:
    """Stands in for the `StreamReader` that it wraps."""

    def __init__(self, reader: asyncio.StreamReader, on_return: Callable[[str], None]) -> None:
        self.is_blocked = False
        self.refusal = ""
        """Why the broker has refused the virtual host."""
        self.consumers: dict[int, Callable[[Message], None]] = {}
        """By channel."""
        self._reader, self._on_return = reader, on_return
        self._arriving: dict[int, Message] = {}
        self._passed, self._passed_at = b"", time.monotonic()

    def at_eof(self) -> bool:
        return not self._passed and self._reader.at_eof()

    async def readexactly(self, count: int) -> bytes:
        while len(self._passed) < count:
            head = await self._reader.readexactly(7)
            kind, channel, size = struct.unpack(">BHI", head)
            rest = await self._reader.readexactly(size + 1)
            if not self._take(kind, channel, head, rest):
                self._pass(head + rest)
            elif time.monotonic() - self._passed_at > _SILENT_SECONDS:
                self._pass(heartbeat.Heartbeat.marshal())
        taken, self._passed = self._passed[:count], self._passed[count:]
        return taken

    def _pass(self, frame: bytes) -> None:
        self._passed, self._passed_at = self._passed + frame, time.monotonic()

    def _take(self, kind: int, channel: int, head: bytes, rest: bytes) -> bool:
        """Whether the frame is part of a message."""
        if kind in (_CONTENT_HEADER, _CONTENT_BODY):
            self._add_content(kind, channel, head, rest)
            return True
        if kind == _METHOD and rest.startswith(_DELIVER):
            # The delivery's tag follows the consumer's, which is text with a length.
            self._arriving[channel] = Message(struct.unpack_from(">Q", rest, 5 + rest[4])[0])
            return True
        if kind == _METHOD and rest.startswith(_RETURN):
            self._on_return(cast(Any, pamqp.frame.unmarshal(head + rest)[2]).routing_key)
            return True
        if kind == _METHOD and rest.startswith((_BLOCKED, _UNBLOCKED)):
            self.is_blocked = rest.startswith(_BLOCKED)
        if kind == _METHOD and rest.startswith(_NOT_ALLOWED):
            self.refusal = rest[7 : 7 + rest[6]].decode(errors="replace")
        return False

    def _add_content(self, kind: int, channel: int, head: bytes, rest: bytes) -> None:
        if not (message := self._arriving.get(channel)):
            return
        if kind == _CONTENT_HEADER:
            message.header, (message.missing_bytes,) = (
                head + rest,
                struct.unpack_from(">Q", rest, 4),
            )
        else:
            message.parts.append(rest[:-1])
            message.missing_bytes -= len(rest) - 1
        if not message.missing_bytes:
            del self._arriving[channel]
            # Not called from here, where an exception would end the connection.
            asyncio.get_running_loop().call_soon(self.consumers[channel], message)
