"""Real Celery workers, and a namespace that they share."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

import celery_app
from support import PATIENCE_SECONDS, Warren
from warrener.celery import _connection, _held


def until(check):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def value(result):
    return result.get(PATIENCE_SECONDS, interval=0.02)


class Fleet:
    """Each worker takes from the queue `all`, and from one that is named as it is."""

    def __init__(self, warren, queues):
        self.warren, self.folder, self.queues = warren, warren.folder, queues
        (self.folder / "results").mkdir()
        (self.folder / "runs").touch()
        self.app = celery_app.create(warren.node.url, self.folder, queues)
        with pytest.MonkeyPatch.context() as environment:
            environment.setenv("WARRENER_NAMESPACE", warren.namespace)
            environment.delenv("WARRENER_AMQP_URL", raising=False)
            self.client = _connection.client(self.app)

    def __getattr__(self, task):
        return self.app.tasks[task]

    def queue(self, name):
        return f"{self.folder.name}.{name}"

    def start(self, name, pool, queues=("all",)):
        queues = ",".join(map(self.queue, [name, *queues]))
        flags = f"-P {pool} -c 2 -n {name}@test -Q {queues} -l info"
        flags += " --without-gossip --without-mingle --without-heartbeat"
        return self.celery(name, "worker", *flags.split())

    def add_consumer(self, name, worker):
        queue = self.app.amqp.queues[self.queue(name)]
        self.app.control.add_consumer(
            queue.name,
            exchange_type=queue.exchange.type,
            options={"queue_arguments": queue.queue_arguments},
            destination=[f"{worker}@test"],
        )

    def celery(self, log, *arguments):
        app = f"FLEET_FOLDER={self.folder}", f"FLEET_QUEUES={self.queues}"
        command = "env", *app, sys.executable, "-m", "celery", "-A", "celery_app", *arguments
        output, here = self.folder / f"{log}.log", Path(__file__).parent
        return self.warren.spawn(*command, output=output, stderr=subprocess.STDOUT, cwd=here)

    def send(self, task, name, on="all", options=(), **arguments):
        return self.app.tasks[task].apply_async(
            [name], arguments, queue=self.queue(on), **dict(options)
        )

    def deliver_here(self, task, name, **request):
        """Does what a worker would, in the test's own thread. A run would return `[name, 1]`."""
        task = self.app.tasks[task]
        task.push_request(args=[name, 1], called_directly=False, **request)
        try:
            return task(name, 1)
        finally:
            task.pop_request()

    def events(self, prefix, event=None):
        lines = (self.folder / "runs").read_text().splitlines(keepends=True)
        logged = [json.loads(line) for line in lines if line.endswith("\n")]
        return [
            it for it in logged if it["name"].startswith(prefix) and event in (None, it["event"])
        ]

    def runs(self, prefix):
        return self.events(prefix, "began")

    def let_go(self, name):
        (self.folder / name).touch()

    def state(self, task, name):
        return self.client.inspect(self.app.tasks[task].job(name)).wait().state

    def held(self, task, name, result, on="all"):
        """Where the job that holds a task stands."""
        task = self.app.tasks[task]
        job = _held.job(task, self.queue(on), result.id, task.job(name).url)
        return self.client.inspect(job).wait().state

    def deliveries(self, result):
        logs = "".join(log.read_text() for log in self.folder.glob("*.log"))
        return logs.count(f"[{result.id}] received")


@contextlib.contextmanager
def running(node, tmp_path_factory, pools, queues="classic"):
    """One worker of each pool, which is named as that is."""
    warren = Warren(node, tmp_path_factory.mktemp(f"celery-{uuid.uuid4().hex[:8]}"))
    try:
        # Only for a gate. `Once` needs no flag.
        asyncio.run(warren.serve("--allow-queue", "celery-*.solo"))
        fleet = Fleet(warren, queues)
        with fleet.client, fleet.app:
            for pool in pools:
                fleet.start(pool, pool)
            yield fleet
    finally:
        asyncio.run(warren.close())
