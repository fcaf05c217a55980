"""The Python workers: pages with an async handler, and callbacks with a blocking one."""

import asyncio
import json
import logging
import socket
import sys
from urllib.parse import urlsplit

from warrener import Client, Outcome, Run, Worker

_idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []


def _request(run: Run) -> bytes:
    counts = run.flow and [run.flow.total, run.flow.done, run.flow.dead]
    about = json.dumps({"worker": sys.argv[1], "ticket": run.ticket, "counts": counts})
    return f"GET {urlsplit(run.url).path} HTTP/1.1\r\nX-Run: {about}\r\n\r\n".encode()


def _outcome(response: bytes) -> Outcome:
    status = int(response.split()[1])
    if status == 429:
        return Outcome.throttled(1)
    return Outcome.done() if status == 200 else Outcome.fail(status, permanent=status == 404)


async def fetch(run: Run) -> Outcome:
    port = urlsplit(run.url).port
    reader, writer = _idle.pop() if _idle else await asyncio.open_connection("127.0.0.1", port)
    writer.write(_request(run))
    response = await reader.readuntil(b"\r\n\r\n")
    _idle.append((reader, writer))
    return _outcome(response)


def call_back(run: Run) -> Outcome:
    with socket.create_connection(("127.0.0.1", urlsplit(run.url).port)) as site:
        site.sendall(_request(run))
        return _outcome(site.makefile("rb").readline())


async def main(kind: str, concurrency: int) -> None:
    async with await Client.connect(name=sys.argv[1]) as client:
        await asyncio.gather(
            Worker(client, kind, concurrency=concurrency - 1).run(fetch),
            Worker(client, "callback").run(call_back),
        )


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    asyncio.run(main(sys.argv[2], int(sys.argv[3])))
