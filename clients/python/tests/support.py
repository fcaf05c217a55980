"""A namespace, with every process, client and worker that a test opens in it."""

import asyncio
import contextlib
import inspect
import json
import os
import subprocess
import uuid

import pika

from campaign.process import Tethered
from warrener import Client, Worker

PATIENCE_SECONDS = 60


async def eventually(check):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while True:
            found = check()
            if found := (await found if inspect.isawaitable(found) else found):
                return found
            await asyncio.sleep(0.02)


async def exit_status(process):
    await eventually(lambda: process.poll() is not None)
    return process.returncode


async def reaches(client, job, **wanted):
    """Waits until `inspect` gives these fields."""

    async def matches():
        answer = await client.inspect(job)
        return all(getattr(answer, name) == value for name, value in wanted.items()) and [answer]

    return (await eventually(matches))[0]


class Latch:
    """An async handler that keeps its runs until it is opened."""

    def __init__(self):
        self.runs, self.cancelled, self.opened = [], [], asyncio.Event()

    async def __call__(self, run):
        self.runs.append(run)
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.cancelled.append(run)
            raise
        return run.token

    async def holds(self, count):
        await eventually(lambda: len(self.runs) >= count)


class Warren:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        self.namespace = f"test-{uuid.uuid4().hex[:12]}"
        self._stack = contextlib.AsyncExitStack()

    def spawn(self, *command, output=None, **options):
        env = {name: value for name, value in os.environ.items() if "WARRENER_" not in name}
        env |= {"WARRENER_AMQP_URL": self.node.url, "WARRENER_NAMESPACE": self.namespace}
        with output.open("a") if output else contextlib.nullcontext() as stdout:
            process = Tethered(command, env=env, stdout=stdout, **options)
        self._stack.callback(process.end)
        return process

    async def serve(self, *flags):
        log = self.folder / f"coordinator-{uuid.uuid4().hex}.log"
        command = os.environ["WARRENER_BIN"], "serve", *flags
        self.coordinator = self.spawn(*command, output=log, stderr=subprocess.STDOUT)
        await eventually(lambda: "leading" in log.read_text())

    def listed(self, *command):
        where = "--amqp-url", self.node.url, "--namespace", self.namespace
        output = subprocess.check_output([os.environ["WARRENER_BIN"], *command, "--json", *where])
        return [json.loads(line) for line in output.splitlines()]

    async def connect(self, url=None, **options):
        client = await Client.connect(url or self.node.url, namespace=self.namespace, **options)
        return await self._stack.enter_async_context(client)

    def work(self, client, handler, **options):
        """A worker, and the task that runs it."""
        worker = Worker(client, signals=False, **options)
        task = asyncio.create_task(worker.run(handler))
        self._stack.push_async_callback(asyncio.wait_for, task, PATIENCE_SECONDS)
        self._stack.callback(worker.halt)
        return worker, task

    @contextlib.contextmanager
    def channel(self):
        with pika.Connection(pika.URLParameters(self.node.url)) as connection:
            yield connection.channel()

    def ready(self, queue):
        return self._declared(queue).message_count

    def consumers(self, queue):
        return self._declared(queue).consumer_count

    def _declared(self, queue):
        with self.channel() as channel:
            return channel.queue_declare(f"{self.namespace}.{queue}", passive=True).method

    async def close(self):
        # pytest shows this if the test has failed.
        for log in self.folder.glob("coordinator-*.log"):
            print(log.read_text()[-4_000:])
        await self._stack.aclose()
