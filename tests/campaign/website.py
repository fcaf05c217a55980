"""The site that every job fetches. It answers by the plan, and records who asked and when."""

import asyncio
import contextlib
import json
import random
import time
from collections.abc import Callable
from pathlib import Path

from .plan import QUICK, Page
from .record import Visit

_FIRST_ANSWERS = {"flaky": 500, "throttled": 429}
_LONGEST_SECONDS = 0.08


class Site:
    def __init__(self, pages: dict[str, Page], pids: Callable[[], dict[int, str]]) -> None:
        self.visits: list[Visit] = []
        self.ended: set[str] = set()
        self._pages, self._pids = pages, pids
        self._seen: set[str] = set()

    async def open(self) -> str:
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=1024)
        return f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ending = (OSError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ending):
            worker = None
            while True:
                request, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().splitlines()
                headers = dict(line.split(": ", 1) for line in lines if line)
                run = json.loads(headers.get("X-Run", "{}"))
                worker = worker or run.get("worker") or self._owner(writer)
                name, began = request.split()[1].lstrip("/"), time.monotonic()
                status = self._status(name)
                if not name.startswith(QUICK):
                    await asyncio.sleep(random.uniform(0, _LONGEST_SECONDS))
                counts = tuple(run["counts"]) if run.get("counts") else None
                visit = Visit(
                    name, worker, began, time.monotonic(), status, run.get("ticket"), counts
                )
                self.visits.append(visit)
                if visit.is_final:
                    self.ended.add(name)
                writer.write(
                    b"HTTP/1.1 %d -\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n" % status
                )

    def _status(self, name: str) -> int:
        script = self._pages[name].script if name in self._pages else "plain"
        is_first = name not in self._seen
        self._seen.add(name)
        if script == "doomed":
            return 404
        return _FIRST_ANSWERS.get(script, 200) if is_first else 200

    def _owner(self, writer: asyncio.StreamWriter) -> str | None:
        """`warrener work --http` does not say who it is, but Linux knows whose socket this is."""
        ends = [f"0100007F:{writer.get_extra_info(end)[1]:04X}" for end in ("peername", "sockname")]
        table = Path("/proc/net/tcp").read_text().splitlines()
        sockets = {f"socket:[{row.split()[9]}]" for row in table if " ".join(ends) in row}
        for pid, name in self._pids().items():
            with contextlib.suppress(OSError):
                for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                    with contextlib.suppress(OSError):
                        if str(descriptor.readlink()) in sockets:
                            return name
        return None
