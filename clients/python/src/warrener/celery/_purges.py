"""Finds out that a twin's message is gone, which the broker tells nobody.

A mark is a work that is kept `done`, with a time as its result. The tasks that were sent to its
queue, or under its name, before that time are no longer in a queue.
"""

import time
from typing import Any

from celery import Task
from kombu.exceptions import ChannelError

from .._client import Client
from .._job import Job
from . import _held
from ._work import NOTE_SECONDS, NOTES_KIND, Twin, Work

_NOT_FOUND = 404


def mark_task(client: Client, task_name: str) -> None:
    client.done(_mark("task", task_name), result=time.time()).wait()


def is_lost(task: Task, work: Work, twin: Twin, producer: Any) -> bool:
    """For a twin that has yet to start."""
    client, queue = work.client, twin.queue
    if queue and twin.is_held:
        job = _held.job(task, queue, twin.id, work.job.url)
        return client.inspect(job).wait().state in ("absent", "dead")
    marks = [_mark("task", task.name), *([_mark("queue", queue)] if queue else [])]
    for reply in [client.result(mark, wait=0) for mark in marks]:
        answer = reply.wait()
        if not answer.result_dropped and answer.result and twin.sent < answer.result:
            return True
    now = time.time()
    if not queue or not _is_empty(task, queue, producer):
        return False
    # The queue is about to get a task, which would hide the purge from the twins of the others.
    client.done(_mark("queue", queue), result=now).wait()
    return True


def _mark(what: str, name: str) -> Job:
    return Job(name, worker=NOTES_KIND, processor=f"{what} mark", fresh_for=NOTE_SECONDS)


def _is_empty(task: Task, queue: str, given_producer: Any) -> bool:
    """The broker does not count what it has delivered, so this is known only with no consumer."""
    with task.app.producer_or_acquire(given_producer) as producer:
        if producer.connection.transport.driver_type != "amqp":
            return False

        def measure() -> bool:
            try:
                _, messages, consumers = producer.channel.queue_declare(queue, passive=True)
            except ChannelError as error:
                return bool(error.code == _NOT_FOUND)
            return not messages and not consumers

        return bool(producer.connection.ensure(producer, measure, max_retries=1)())
