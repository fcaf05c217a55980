"""What a worker does with its jobs, and with what their handlers return."""

import asyncio
import dataclasses
import inspect
import io
import json
import threading
from datetime import UTC, datetime, timedelta
from http.client import HTTPResponse
from types import SimpleNamespace

import pika
import pytest

from support import PATIENCE_SECONDS, eventually, reaches
from warrener import Closed, Denied, Job, Outcome, Refused, ResultDropped, Worker


async def test_async_handlers_run_up_to_the_concurrency(warren, client, latch, source):
    jobs = [Job(f"item:{number}", payload=[2**80, "ž"]) for number in range(30)]
    await client.submit_all(jobs)
    warren.work(client, latch, concurrency=4, **source)
    await latch.holds(4)
    assert (await client.stats())["running"] == 4
    latch.opened.set()
    results = await asyncio.gather(*map(client.result, jobs))
    assert sorted(answer.result for answer in results) == sorted(run.token for run in latch.runs)
    assert all(run.payload == [2**80, "ž"] for run in latch.runs)


async def test_blocking_handlers_run_side_by_side(warren, client):
    together = threading.Barrier(3, timeout=PATIENCE_SECONDS)
    jobs = [Job(name) for name in "abc"]
    await client.submit_all(jobs)
    warren.work(client, lambda _: together.wait(), concurrency=3)
    assert {(await client.result(job)).result for job in jobs} == {0, 1, 2}


async def test_whatever_a_handler_raises_fails_only_its_job(warren, client):
    raised = {"exit": SystemExit(3), "stop": StopIteration(), "text": OSError("\udcff" * 9_000)}
    raised["cancel"] = asyncio.CancelledError()
    attempts = []

    def handle(run):
        attempts.append(run.attempt)
        if run.url in raised:
            raise raised[run.url]
        return "fine"

    warren.work(client, handle)
    errors = {}
    for url in raised:
        await client.submit(Job(url, attempts=2, backoff=0.01))
        errors[url] = (await client.result(Job(url))).error
    assert attempts == [1, 2] * 4
    assert errors["exit"] == "SystemExit: 3"
    assert "StopIteration" in errors["stop"]
    assert errors["text"].startswith("OSError: \\udcff")
    del raised["exit"]
    await client.replay(Job("exit"))
    assert (await client.result(Job("exit"))).result == "fine"


async def test_a_handler_can_set_freshness_and_a_bad_one_fails_the_job(warren, client, source):
    warren.work(client, lambda run: Outcome.done(fresh_for=run.payload), **source)
    good = Job("HTTP://a/#b", processor="p", exact=True, payload="48h", fresh_for="1h")
    bad = Job("b", payload="soon", attempts=1)
    await client.submit_all([good, bad])
    assert "fresh_for" in (await client.result(bad)).error
    answer = await reaches(client, good, state="done")
    assert answer.fresh_until - answer.since == timedelta(hours=48)


async def test_a_throttle_pauses_the_lane_and_spends_no_attempt(warren, client):
    job = Job("a", lane="busy")
    outcomes = [Outcome.throttled("3600"), None]
    warren.work(client, lambda run: outcomes.pop(0) or run.attempt)
    await client.submit(job)
    await reaches(client, job, state="held")
    await client.resume("busy")
    assert (await client.result(job)).result == 1


async def test_a_paused_kind_waits_while_others_run(warren, client):
    for worker in "reports", "default":
        warren.work(client, lambda _: None, worker=worker)
    await client.pause(worker="reports")
    report = Job("a", worker="reports")
    await client.submit_all([report, Job("a")])
    assert (await client.result(Job("a"))).status == "done"
    await reaches(client, report, state="held", reason="paused")
    await client.resume(worker="reports")
    assert (await client.result(report)).status == "done"
    with pytest.raises(TypeError, match="one of"):
        client.pause("lane", worker="reports")


async def test_a_dropped_result_is_an_error_only_for_code_that_reads_it(warren, client):
    def handle(run):
        if run.url == "large":
            return "x" * 70_000
        with pytest.raises(ResultDropped, match="64 KiB"):
            _ = run.previous
        return run.previous_dropped

    warren.work(client, handle)
    await client.chain("chain", [Job("large"), Job("next", attempts=1)])
    await eventually(lambda: has_finished(client, "chain"))
    assert (await client.result(Job("next"))).result is True
    await client.done(Job("own"), result="x" * 70_000)
    answers = await asyncio.gather(client.result(Job("large")), client.result(Job("own")))
    assert [answer.status for answer in answers] == ["done", "done"]
    for dropped in [*answers, (await client.members("chain")).items[0]]:
        assert "result_dropped=True" in repr(dropped)
        with pytest.raises(ResultDropped):
            _ = dropped.result


async def test_a_result_that_is_not_json_is_dropped_and_its_job_runs_once(warren, client, caplog):
    loop, runs = [], []
    loop.append(loop)
    response = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO()))
    results = [datetime.now(UTC), float("nan"), response, loop, {(1,): 2}, "\udcff", 10**5_000]

    def handle(run):
        runs.append(run.payload)
        return Outcome.done(results[run.payload]) if run.payload % 2 else results[run.payload]

    warren.work(client, handle)
    jobs = [Job(str(index), payload=index) for index in range(len(results))]
    await client.submit_all(jobs)
    answers = await asyncio.gather(*map(client.result, jobs))
    assert {(answer.status, answer.result_dropped) for answer in answers} == {("done", True)}
    assert len(runs) == caplog.text.count("dropping a result that is not JSON") == len(results)


async def test_a_handler_that_yields_is_refused(client):
    def handle(run):
        yield run.url

    with pytest.raises(TypeError, match="yields"):
        await Worker(client, signals=False).run(handle)


async def test_null_fields_of_a_job_on_a_queue_of_ones_own_count_as_absent(vacant):
    queue, runs = f"mail-{vacant.namespace}", []
    await vacant.serve("--allow-queue", queue)
    client = await vacant.connect()
    nulls = dict.fromkeys([*vars(Job("")), "ticket", "previous", "previous_dropped", "flow"])
    with vacant.channel() as channel:
        channel.queue_declare(queue, durable=True)
        job = nulls | {"url": "a", "backoff": 0, "payload": {'"queue":': None}}
        channel.basic_publish("", queue, json.dumps(job, indent=1))

    def handle(run):
        runs.append((run.processor, run.payload))
        return Outcome.fail("once") if run.attempt == 1 else None

    vacant.work(client, handle, queue=queue)
    await reaches(client, Job("a"), state="done")
    assert runs == [("", job["payload"])] * 2


async def has_finished(client, flow):
    return (await client.flow(flow)).state == "finished"


async def test_an_ordered_lane_keeps_its_order_through_a_retry(warren, client):
    runs = []

    async def handle(run):
        runs.append(run.url)
        return Outcome.fail("once") if runs == ["a"] else None

    await client.limit("lane", ordered=True)
    # Without `max_backoff`, the retry would wait an hour.
    jobs = [Job(url, lane="lane", backoff="1h", max_backoff=0.05) for url in "abc"]
    await client.submit_all(jobs)
    warren.work(client, handle, concurrency=3)
    assert (await client.result(jobs[-1])).status == "done"
    assert runs == ["a", "a", "b", "c"]


async def test_a_job_replaces_one_that_waits_but_not_past_max_delay(warren, client):
    first = Job("a", payload="old", delay="1h", replace=True, max_delay=timedelta(seconds=0.5))
    answers = await client.submit_all([first, dataclasses.replace(first, payload="new")])
    assert [answer.status for answer in answers] == ["accepted", "accepted"]
    warren.work(client, lambda run: run.payload)
    assert (await client.result(first)).result == "new"


async def test_a_burst_is_spent_by_the_cost_of_its_jobs(warren, client):
    await client.limit("lane", rate=0.001, burst=10, weight=2)
    jobs = [Job(url, lane="lane", cost=5) for url in "abc"]
    await client.submit_all(jobs)
    warren.work(client, lambda _: None, concurrency=3)
    assert [(await client.result(job)).status for job in jobs[:2]] == ["done", "done"]
    await reaches(client, jobs[2], state="held", reason="limit")


async def test_a_revoked_run_is_told_and_its_outcome_ignored(warren, client, latch):
    warren.work(client, latch)
    warren.work(client, lambda run: run.revoked.wait(PATIENCE_SECONDS), worker="blocking")
    await client.submit(Job("a"))
    await latch.holds(1)
    await client.cancel(Job("a"))
    await eventually(lambda: latch.cancelled)
    slow = Job("a", worker="blocking", run_for=0.2, attempts=1)
    await client.submit(slow)
    assert (await client.result(slow)).status == "dead"


async def test_the_log_shows_only_the_origin_and_the_key_of_a_failed_job(warren, client, caplog):
    target = "/hook/s3cret?token=s3cret"
    job = Job(f"https://s3cret:s3cret@example.org{target}", attempts=1)

    def handle(run):
        raise OSError(f"{run.url} failed, as did https://example.net{target} and url: {target}")

    warren.work(client, handle)
    key = (await client.submit(job)).key
    await client.result(job)
    assert f"<Run https://example.org key={key} " in caplog.text
    assert "OSError: https://example.org failed, as did https://example.net and" in caplog.text
    assert "s3cret" not in caplog.text


async def test_a_job_whose_queue_is_not_allowed_is_given_back_and_stops_the_worker(
    warren, client, own_queue
):
    await client.submit(Job("first"))
    await eventually(lambda: warren.ready("work.default") == 1)
    with warren.channel() as channel:
        body = json.dumps({"url": "own", "queue": "mail"})
        channel.basic_publish("", f"{warren.namespace}.work.default", body)
    with pytest.raises(Refused, match="--allow-queue"):
        await Worker(client, signals=False, **own_queue).run(lambda _: None)
    await eventually(lambda: warren.ready("work.default") == 1)
    assert warren.ready("rejected") == 0
    assert (await client.inspect(Job("first"))).state == "done"


async def test_an_unreadable_delivery_is_set_aside(warren, client, source):
    warren.work(client, lambda run: run.url, **source)
    await client.submit(Job("first"))
    await client.result(Job("first"))
    deep = b'{"url":"a","payload":%s}' % (b"[" * 70 + b"]" * 70)
    bodies = [b"", b"\xff", b"[]", b'{"url":""}', b'{"url":"a","payload":NaN}', b"[" * 99_999]
    bodies += [deep]
    with warren.channel() as channel:
        queue = f"{warren.namespace}.work.default"
        for body in bodies:
            channel.basic_publish("", queue, body)
        # The coordinator's own library cannot read such a property.
        binary = pika.BasicProperties(correlation_id=b"\xff\xfe" if source else None)
        channel.basic_publish("", queue, json.dumps({"url": "own"}), binary)
    await reaches(client, Job("own"), state="done")
    await eventually(lambda: warren.ready("rejected") == len(bodies))


async def test_a_forged_flow_does_not_stop_a_worker(warren, client, own_queue):
    with warren.channel() as channel:
        for job in {"url": "a", "flow": 3}, {"url": "b", "flow": {"id": "b"}}, {"url": "last"}:
            channel.basic_publish("", own_queue["queue"], json.dumps(job))
    flows = []
    warren.work(client, lambda run: flows.append(run.flow))
    await reaches(client, Job("last"), state="done")
    assert set(flows) == {None}


async def test_a_user_who_may_not_read_a_kind_is_denied_its_jobs(warren, client):
    user = warren.namespace
    await asyncio.to_thread(warren.node.control, "add_user", user, "password")
    await asyncio.to_thread(warren.node.control, "set_permissions", user, ".*", ".*", r"\.reply\.")
    producer = await warren.connect(f"amqp://{user}:password@127.0.0.1:{warren.node.port}")
    await producer.submit(Job("a"))
    with pytest.raises(Denied, match="permissions"):
        await Worker(producer, signals=False).run(print)
    assert (await client.inspect(Job("a"))).state == "queued"


async def test_a_bad_worker_name_is_raised(client):
    with pytest.raises(Refused, match="A-Z a-z"):
        await Worker(client, "no spaces", signals=False).run(print)


async def test_a_workers_bounds_are_those_of_the_command(client):
    assert inspect.signature(Worker).parameters["close_for"].default == 25
    Worker(client, concurrency=10_000)
    for concurrency in (0, 10_001):
        with pytest.raises(ValueError, match="1 to 10,000"):
            Worker(client, concurrency=concurrency)


async def test_a_worker_cannot_run_on_a_closed_client(client):
    await client.close()
    with pytest.raises(Closed):
        await Worker(client, signals=False).run(print)
