"""No-op jobs on BullMQ, with deduplication on. Takes their number and Redis's port."""

import asyncio
import os
import sys
import time

from bullmq import Queue, Worker


async def nothing(_job: object, _token: str) -> None:
    pass


def job(number: int) -> dict[str, object]:
    url = f"https://example.org/page/{number}"
    options = {"deduplication": {"id": url, "ttl": 86_400_000}, "removeOnComplete": True}
    return {"name": "bench", "data": {"url": url}, "opts": options}


async def main(count: int, port: int) -> None:
    options = {"connection": {"host": "127.0.0.1", "port": port}}
    began, queue = time.monotonic(), Queue("bench", options)
    worker, done = Worker("bench", nothing, options | {"concurrency": 100}), []
    worker.on("completed", lambda *_: done.append(None))
    for first in range(0, count, 1_000):
        await queue.addBulk([job(number) for number in range(first, min(count, first + 1_000))])
    while len(done) < count:
        await asyncio.sleep(0.05)
    print(count / (time.monotonic() - began), flush=True)
    os._exit(0)  # Its Redis is thrown away, so nothing waits for a clean close.


asyncio.run(asyncio.wait_for(main(int(sys.argv[1]), int(sys.argv[2])), 120))
