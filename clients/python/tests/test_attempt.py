"""Jobs that a loop of the user's own takes, or gets from a queue."""

import asyncio
import gc

import pytest

from support import eventually, reaches
from warrener import Attempt, Error, Job, Outcome, Raw, Refused, Worker


class Queue:
    def __init__(self, warren):
        self.name, self._warren = f"mail.{warren.namespace}", warren
        with warren.channel() as channel:
            channel.queue_declare(self.name, durable=True)

    async def take(self):
        with self._warren.channel() as channel:
            return await eventually(lambda: channel.basic_get(self.name, auto_ack=True)[2])


@pytest.fixture
async def queue(vacant):
    await vacant.serve("--allow-queue", "mail.*")
    return Queue(vacant)


@pytest.fixture
async def client(vacant, queue):
    return await vacant.connect()


async def test_a_delivery_is_failed_then_throttled_then_done_and_then_skipped(client, queue):
    job = Job("a", lane="lane", payload=7, queue=queue.name, backoff=0.01)
    await client.submit(job)
    with pytest.raises(ZeroDivisionError):
        async with Attempt(client, await queue.take(), queue=queue.name):
            _ = 1 / 0
    assert "ZeroDivisionError" in (await client.inspect(job)).error
    async with Attempt(client, await queue.take(), queue=queue.name) as attempt:
        attempt.outcome = Outcome.throttled(3600)
    await reaches(client, job, state="held", error="throttled")
    await client.resume("lane")
    body = await queue.take()
    async with Attempt(client, body, queue=queue.name) as attempt:
        attempt.outcome = Outcome.done([attempt.run.payload, attempt.run.attempt])
    assert (await client.result(job, wait=0)).result == [7, 2]
    async with Attempt(client, body, queue=queue.name) as attempt:
        assert attempt.run is None


async def test_blocking_code_has_a_message_of_its_own_format_retried(client, queue):
    job = Job("a", raw=Raw(b"\xffmail"), backoff=0.01)

    def consume(outcome):
        with Attempt(client, job, queue=queue.name) as attempt:
            attempt.outcome = outcome
            return attempt.run.ticket

    first = await asyncio.to_thread(consume, Outcome.fail("no"))
    assert await queue.take() == b"\xffmail"
    assert await asyncio.to_thread(consume, Outcome.done()) == first
    assert (await client.inspect(job)).state == "done"
    await client.forget(job)
    assert await asyncio.to_thread(consume, Outcome.done()) not in (first, None)


async def test_a_cancelled_block_spends_no_attempt_and_a_revoked_one_is_told(client, queue):
    with pytest.raises(asyncio.CancelledError):
        async with Attempt(client, Job("a"), queue=queue.name):
            raise asyncio.CancelledError
    async with Attempt(client, await queue.take(), queue=queue.name) as attempt:
        assert attempt.run.attempt == 1
        await client.cancel(Job("a"))
        await eventually(attempt.run.revoked.is_set)
    assert (await client.inspect(Job("a"))).state == "absent"


async def test_a_queue_that_is_not_allowed_is_refused_before_the_block(client):
    with pytest.raises(Refused, match="--allow-queue"):
        async with Attempt(client, Job("a"), queue="other"):
            pytest.fail("it ran")


async def test_a_worker_takes_jobs_from_it_if_it_exists(vacant, client, queue):
    vacant.work(client, lambda run: run.attempt > 1 or 1 / 0, queue=queue.name)
    with vacant.channel() as channel:
        channel.basic_publish("", queue.name, b'{"url": "a", "backoff": 0.01}')
    await reaches(client, Job("a"), state="done")
    assert (await client.result(Job("a"))).result is True
    with pytest.raises(Error, match="declare it"):
        await Worker(client, queue="mail.missing").run(print)


async def test_taken_jobs_are_reported_by_their_blocks_or_given_back(client):
    assert await client.take(wait=0) == []
    jobs = [Job(url, attempts=1) for url in ("done", "failed", "cancelled", "dropped", "left")]
    await client.submit_all(jobs)
    done, failed, cancelled, dropped = await client.take(count=4)
    async with done:
        done.outcome = Outcome.done(done.run.url)
    with pytest.raises(Error, match="take another"):
        async with done:
            pass
    with pytest.raises(ZeroDivisionError), failed:
        _ = 1 / 0
    await client.cancel(jobs[2])
    await eventually(cancelled.run.revoked.is_set)
    async with cancelled:
        assert cancelled.run is None
    del dropped
    gc.collect()
    assert (await client.result(jobs[0])).result == "done"
    assert (await client.result(jobs[1])).status == "dead"
    await reaches(client, jobs[3], state="queued")
    assert {attempt.run.url for attempt in await client.take(count=9)} == {"dropped", "left"}
