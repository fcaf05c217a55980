"""A task that waits in the coordinator, as a job whose payload is the task's message.

That job is not the task's work. It has the lane and the quotas, and a kind for Celery's queue.
"""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

from celery import Task
from kombu import compression, serialization
from kombu.utils import json as kombu_json

from .. import _wire
from .._answers import Fields
from .._client import Client
from .._errors import Error
from .._job import Job
from .._outcome import Outcome
from .._thread import Reply
from .._wire import Json
from . import _queues
from ._start import Start, in_one_message
from ._times import seconds_until

# A property that the worker adds to a message: the text of the job that brought it.
_JOB = "warrener_job"

_PAYLOAD_BYTES = 256 << 10
_HIGHEST_PRIORITY = 9
# Time for the worker to end the job of a task that was stopped, before it would run again.
_BACKOFF_SECONDS = 5
_PROPERTIES = "correlation_id", "reply_to", "priority"


def job(task: Task, queue: str, task_id: str, url: str) -> Job:
    """A task that is sent again replaces its job, and so keeps its place in an ordered lane."""
    kind = _queues.kind(task.app, queue)
    return Job(f"{task.name}[{task_id}] {url}", worker=kind, exact=True, fresh_for=0)


def with_message(job: Job, body: object, options: Mapping[str, Any]) -> Job | None:
    """From the arguments of kombu's `publish`. None if a job cannot carry that message."""
    content_type, encoding, data = serialization.dumps(body, options["serializer"])
    headers = dict(options["headers"])
    if options.get("compression"):
        data, headers["compression"] = compression.compress(data, options["compression"])
    message = {"body": data, "content_type": content_type, "content_encoding": encoding}
    message |= {"headers": headers, "properties": {it: options.get(it) for it in _PROPERTIES}}
    # With quorum queues, Celery has changed a delayed task's route to one of its own.
    if not headers.get("eta"):
        exchange = getattr(options["exchange"], "name", options["exchange"])
        message["delivery_info"] = {"exchange": exchange, "routing_key": options["routing_key"]}
    try:
        text = kombu_json.dumps(message, allow_nan=False)
    except (TypeError, ValueError):
        return None
    if len(text) > _PAYLOAD_BYTES:
        return None
    priority = min(options.get("priority") or 0, _HIGHEST_PRIORITY)
    job = dataclasses.replace(job, payload=json.loads(text), priority=priority)
    return dataclasses.replace(job, replace=True, run_again=True, backoff=_BACKOFF_SECONDS)


def message(text: bytes, queue: str) -> dict[str, Any]:
    """The arguments of kombu's `Message`."""
    fields: dict[str, Any] = kombu_json.loads(text)["payload"]
    fields["properties"] |= {_JOB: text, _queues.SOURCE: queue}
    return {"delivery_info": {"exchange": "", "routing_key": queue}} | fields


def text(request: Any) -> bytes | None:
    """The job that brought a request, unless it came from Celery's queue."""
    return (request.properties or {}).get(_JOB)


def end(client: Client, text: bytes) -> Reply[Fields]:
    """By its ticket, which spares a job that has replaced this one."""
    return client._call("done", dict, job=_without_payload(text))


async def would_expire_wrongly(client: Client, text: bytes) -> bool:
    """A task that runs is delivered again if its worker stops consuming, as in a warm shutdown.
    Celery would mark that copy as revoked, over what the run stores, and discard its retry."""
    with contextlib.suppress(Error, ValueError, TypeError, KeyError):
        seconds = seconds_until(json.loads(text)["payload"]["headers"]["expires"])
        if seconds is not None:
            answer = await client._call("inspect", dict, job=_without_payload(text))
            is_spare = answer.get("stale") or answer["state"] == "running"
            # The coordinator knows a stale copy only for a time.
            return bool(is_spare or (seconds <= 0 and answer["state"] == "absent"))
    return False


def _without_payload(text: bytes) -> Json:
    return _wire.encode(json.loads(text) | {"payload": None})


class Diverter:
    """Stands in for kombu's producer, and offers one task's message to `take` first."""

    def __init__(self, producer: Any, task_id: str, take: Callable[[object, Any], bool]) -> None:
        self._producer, self._task_id, self._take = producer, task_id, take

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)

    def publish(self, body: object, **options: Any) -> Any:
        # Events use the same producer. Messages of protocol 1 have no such header either.
        is_task = (options.get("headers") or {}).get("id") == self._task_id
        if is_task and self._take(body, options):
            return None
        return self._producer.publish(body, **options)


class HeldRun:
    """The run of a held task's job, which its lane and its quotas count."""

    def __init__(self, client: Client, text: bytes) -> None:
        fields = json.loads(text)
        self.is_limited = bool(fields.get("lane") or fields.get("quotas"))
        self.outcome = Outcome.done()
        """What is reported when the run ends."""
        self.comes_again = False
        """Whether the job outlasts an outcome other than `done`."""
        self._client = client
        self._job = Job(fields["url"], worker=fields["worker"], exact=True)
        self._start = Start(client, Json(text), fields.get("quotas"), keep=True)
        self._start.wait()
        self.run = self._start.run
        """None if this delivery is a spare copy, or the coordinator will publish it again."""

    def hand_over(self, job: Job) -> None:
        """Ends the run if `job` replaces it. Call it on the client's thread, before `submit`."""
        if (job.worker, job.url) == (self._job.worker, self._job.url):
            is_done = self.outcome == Outcome.done()
            self._start.send_report(Outcome.released() if is_done else self.outcome)

    def end(self) -> None:
        def report() -> None:
            is_left = self._start.run and self.outcome != Outcome.done()
            self._start.send_report(self.outcome)
            if is_left and not self.comes_again:
                # Celery does the retrying. The report is only for the limits to hear.
                self._client.cancel(self._job)

        in_one_message(self._client, report)
        self._start.await_report()
