"""No-op jobs, from `submit` to `done`. Prints jobs a second.

Its arguments are the number of jobs, and of slots if that is not 100.
"""

import asyncio
import sys
import time

from warrener import Client, Job, Run, Worker


async def nothing(_run: Run) -> None:
    pass


async def main(count: int, slots: int = 100) -> None:
    async with await Client.connect() as client:
        began, worker = time.monotonic(), Worker(client, concurrency=slots)
        working = asyncio.create_task(worker.run(nothing))
        await client.submit_all(Job(f"https://example.org/page/{n}") for n in range(count))
        while (await client.stats())["done"] < count:
            await asyncio.sleep(0.05)
        print(count / (time.monotonic() - began))
        worker.close()
        await working


asyncio.run(main(*map(int, sys.argv[1:])))
