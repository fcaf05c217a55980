"""Which of Celery's queues a task goes to, or came from."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from celery import Celery, Task, signals
from kombu.entity import Queue

from . import _identity

# A property that the worker adds to a message, which Celery passes on to the pool.
SOURCE = "warrener_queue"


def is_lasting(queue: Queue) -> bool:
    """A queue that goes with its worker, as a broadcast's does, would leave held tasks behind."""
    return not (queue.auto_delete or queue.exclusive)


@functools.lru_cache
def kind(app: Celery, queue: str) -> str:
    """The kind of a queue's held tasks. Apps in several virtual hosts can share a namespace."""
    vhost = app.connection_for_write().virtual_host or "/"
    return _identity.kind(f"celery.queue.{queue}" + ("" if vhost == "/" else f"@{vhost}"))


def destination(
    task: Task, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, options: Any
) -> str | None:
    """None if the queue is not lasting, or if only the broker knows where the route leads."""
    request, names = task.request, ("queue", "exchange", "routing_key")
    came_by = request.delivery_info or {}
    # A retry repeats its delivery's route, which need not be the one that its queue declares.
    if source(request) and all(options.get(name) == came_by.get(name) for name in names):
        return source(request)
    given = {name: getattr(task, name, None) for name in names} | options
    router = options.get("router") or task.app.amqp.router
    route = router.route(given, options.get("route_name") or task.name, args, kwargs, task)
    queue, exchange, key = map(route.get, names)
    if not queue or not is_lasting(queue):
        return None
    own_exchange = queue.exchange.name if queue.exchange else ""
    is_own_exchange = getattr(exchange, "name", exchange) in (None, own_exchange)
    return queue.name if is_own_exchange and key in (None, queue.routing_key) else None


def source(request: Any) -> str | None:
    return (request.properties or {}).get(SOURCE)


def _note_source(sender: Any, request: Any, **_: object) -> None:
    """A delivery names its exchange and its routing key, but only its consumer has the queue."""
    consumer, tag = sender.task_consumer, request.message.delivery_info.get("consumer_tag")
    for queue in consumer.queues if tag else ():
        if consumer._active_tags.get(queue.name) == tag and is_lasting(queue):
            request.request_dict["properties"][SOURCE] = queue.name


signals.task_received.connect(_note_source)
