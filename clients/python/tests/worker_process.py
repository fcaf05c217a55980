"""A worker for tests that signal or kill one. It prints each job that it begins."""

import asyncio
import os
import signal
import time
from pathlib import Path

from warrener import Client, Worker


def handle(run):
    os.write(1, f"{run.url}\n".encode())
    if run.url == "killer":
        # A second death counts only once a probe has found the worker alive.
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    while run.payload and not Path(run.payload).exists():
        time.sleep(0.02)
    return os.getpid()


async def main():
    async with await Client.connect() as client:
        await Worker(client, concurrency=4, close_for=3_600).run(handle)


asyncio.run(main())
