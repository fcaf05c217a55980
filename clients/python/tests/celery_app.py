"""The Celery app of the tests. Its tasks log their runs, and wait for files to appear."""

import json
import os
import time
import uuid
from pathlib import Path

from celery import Celery, Task
from celery.backends.filesystem import FilesystemBackend

from warrener.celery import Once, Throttled


class WholeFiles(FilesystemBackend):
    """Celery's own lets a reader see half of a result."""

    def set(self, key, value):
        draft = key + uuid.uuid4().hex.encode()
        super().set(draft, value)
        Path(os.fsdecode(self._filename(draft))).replace(os.fsdecode(self._filename(key)))


class OnlyOnce(Task):
    def apply_async(self, *args, **options):
        if self.request.id:
            raise OSError("it cannot be sent again")
        return super().apply_async(*args, **options)


class Unsendable(Once, OnlyOnce):
    pass


def create(url, folder, queues):
    backend = f"celery_app:WholeFiles+file://{folder}/results"
    app = Celery("fleet", broker=url, backend=backend, set_as_current=False)
    app.conf.update(
        task_default_queue=f"{folder.name}.all",
        # With quorum queues, Celery refuses a countdown of less than a second.
        result_chord_retry_interval=1 if queues == "quorum" else 0.1,
        broker_transport_options={"confirm_publish": True},
        # RabbitMQ 4.3 refuses Celery's default kind of queue for these.
        control_queue_exclusive=True,
    )
    if queues == "quorum":
        app.conf.update(
            task_default_queue_type="quorum",
            task_default_exchange_type="topic",
            task_create_missing_queue_type="quorum",
            task_create_missing_queue_exchange_type="topic",
        )

    def note(task, name, event):
        request = task.request
        line = {"name": name, "event": event, "at": time.time(), "pid": os.getpid()}
        line |= {"id": request.id, "retries": request.retries, "tag": request.get("tag")}
        line |= {"worker": request.hostname.split("@")[0]}
        with (folder / "runs").open("a") as runs:
            runs.write(json.dumps(line) + "\n")

    def perform(task, name, depth=0, lane=None, until=None, first=None, ballast=None):
        """`until` names a file that it waits for. `first` is what goes wrong in its first run."""
        note(task, name, "began")
        if task.quotas:
            task.spend(lane, 1)
        while until and not (folder / until).exists():
            time.sleep(0.01)
        if first and not (mark := folder / f"{name}.ran").exists():
            mark.touch()
            match first:
                case ["retry", seconds]:
                    raise task.retry(countdown=seconds)
                case ["retry_within", seconds]:
                    raise task.retry(countdown=0, expires=seconds)
                case ["throttle", seconds]:
                    raise Throttled(seconds, quota=lane if task.quotas else None)
            raise OSError("it went wrong")
        note(task, name, "ended")
        return [name, depth]

    def task(name, **options):
        once = {"base": Once, "unique_on": ["name"], "lane": lambda lane, **_: lane}
        app.task(perform, name=name, bind=True, shared=False, lazy=False, **once | options)

    task("plain")
    task("costly", lane=None, quotas=lambda lane, **_: {lane: 10})
    task("unsendable", base=Unsendable)
    task("fresh", fresh_for="1h")
    task("late", acks_late=True, reject_on_worker_lost=True)
    task("late_only", acks_late=True)
    task("limited", acks_late=True, time_limit=1)
    task("automatic", autoretry_for=[Exception], max_retries=0)

    @app.task(name="large", base=Once, bind=True, fresh_for="1h", shared=False)
    def large(task, name):
        note(task, name, "began")
        return "x" * 100_000

    @app.task(name="echo", shared=False)
    def echo(value):
        return value

    return app


# For `celery -A`.
if "FLEET_FOLDER" in os.environ:
    url, folder = os.environ["WARRENER_AMQP_URL"], Path(os.environ["FLEET_FOLDER"])
    app = create(url, folder, os.environ["FLEET_QUEUES"])
