"""Works the kind `python`, and submits as many jobs as it is told to, of every kind."""

import asyncio
import sys

from warrener import Client, Job, Worker

COUNT, *KINDS = sys.argv[1:]


async def handle(run):
    print(run.url, flush=True)


async def produce(client):
    for number in range(int(COUNT)):
        url = f"https://{number % 5}.example/python/{number}"
        await client.submit(Job(url, worker=KINDS[number % len(KINDS)]))
        await asyncio.sleep(0.02)


async def main():
    async with await Client.connect() as client:
        worker = Worker(client, "python", concurrency=4)
        await asyncio.gather(worker.run(handle), produce(client))


asyncio.run(main())
