"""Runs jobs one at a time, with pika (1.5 or later) alone. It exits with its connection."""

import contextlib
import json
import os
import queue
import uuid

import pika

namespace = os.environ.get("WARRENER_NAMESPACE", "warrener")
broker = pika.URLParameters(os.environ.get("WARRENER_AMQP_URL", "amqp://localhost"))
broker.heartbeat = 5  # If this process freezes, its job soon passes to another.
channel, answers = pika.Connection(broker).channel(), queue.SimpleQueue()
inbox = channel.queue_declare(f"{namespace}.reply.{uuid.uuid4()}", exclusive=True).method.queue
channel.basic_consume(inbox, lambda _c, _m, *message: answers.put(message), auto_ack=True)


def call(**fields):
    asked = pika.BasicProperties(reply_to=inbox, correlation_id=str(uuid.uuid4()))
    while True:  # Sending the same call again is safe, and outlasts an election.
        channel.basic_publish(namespace, "rpc", json.dumps(fields), asked)
        with contextlib.suppress(queue.Empty):
            for got, body in iter(lambda: answers.get(timeout=5), None):
                if got.correlation_id == asked.correlation_id:
                    return json.loads(body)


kind = call(op="declare", worker="example")["queue"]
channel.queue_bind(inbox, kind, routing_key=inbox)
while True:
    answer = call(op="take", worker="example")
    if answer["status"] == "error":
        raise SystemExit(answer["message"])
    for run in answer.get("runs", []):  # There are none after a minute with no job.
        url = run["job"]["url"]
        print("working on", url, flush=True)
        call(op="done", key=run["key"], token=run["token"], result=len(url))
