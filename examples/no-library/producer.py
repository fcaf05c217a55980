"""Submits the URLs on its command line, with pika (1.5 or later) alone."""

import contextlib
import json
import os
import queue
import sys
import uuid

import pika

namespace = os.environ.get("WARRENER_NAMESPACE", "warrener")
broker = pika.URLParameters(os.environ.get("WARRENER_AMQP_URL", "amqp://localhost"))
with pika.Connection(broker) as connection:
    channel, answers = connection.channel(), queue.SimpleQueue()
    inbox = channel.queue_declare(f"{namespace}.reply.{uuid.uuid4()}", exclusive=True).method.queue
    channel.basic_consume(inbox, lambda _c, _m, *message: answers.put(message), auto_ack=True)

    def call(**fields):
        asked = pika.BasicProperties(reply_to=inbox, correlation_id=str(uuid.uuid4()))
        for _ in range(20):  # Sending the same call again is safe, and outlasts an election.
            channel.basic_publish(namespace, "rpc", json.dumps(fields), asked)
            with contextlib.suppress(queue.Empty):
                for got, body in iter(lambda: answers.get(timeout=5), None):
                    if got.correlation_id == asked.correlation_id:
                        return json.loads(body)
        sys.exit("no coordinator answers; start one with `warrener serve`")

    for url in sys.argv[1:]:
        answer = call(op="submit", job={"worker": "example", "url": url})
        print(answer["status"], answer.get("message", url))
