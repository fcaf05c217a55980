"""Workers that close, halt, crash or lose their connection."""

import asyncio
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest

from campaign.rabbit import Cluster
from support import PATIENCE_SECONDS, Warren, eventually, exit_status, reaches
from warrener import Job, Worker, _consumer, _job

ACK_TIMEOUT_SECONDS = 4
WORKER_PROCESS = sys.executable, Path(__file__).with_name("worker_process.py")


@pytest.fixture
async def impatient(tmp_path):
    """A namespace on a broker with a short ack timeout."""
    config = f"consumer_timeout = {ACK_TIMEOUT_SECONDS * 1000}"
    with Cluster(tmp_path, 1, config, lambda _: "-rabbit channel_tick_interval 500") as cluster:
        warren = Warren(cluster.nodes[0], tmp_path)
        await warren.serve()
        yield warren
        await warren.close()


async def test_a_handler_that_hogs_its_loop_past_the_ack_timeout_runs_once(impatient):
    warren, client, runs = impatient, await impatient.connect(), []

    async def burn(run):
        runs.append(run)
        until = time.monotonic() + ACK_TIMEOUT_SECONDS + 6
        while time.monotonic() < until:
            pass

    queue = (await client._call("declare", dict, worker="default"))["queue"]
    warren.work(await warren.connect(heartbeat=3), burn, concurrency=2, queue=queue)
    await client.submit(Job("a"))
    assert (await client.result(Job("a"))).status == "done"
    assert len(runs) == 1


async def test_a_consumer_busy_with_a_long_job_keeps_no_other(
    warren, client, latch, own_queue, monkeypatch
):
    monkeypatch.setattr(_consumer, "_EARLY_ACK_SECONDS", 0)
    warren.work(client, latch, **own_queue)
    await client.submit(Job("long"))
    await latch.holds(1)
    await client.submit(Job("next"))

    def has_stepped_back():
        with warren.channel() as channel:
            queue = channel.queue_declare(f"{warren.namespace}.work.default", passive=True).method
        return (queue.message_count, queue.consumer_count) == (1, 0)

    await eventually(has_stepped_back)
    latch.opened.set()
    assert (await client.result(Job("next"))).status == "done"


async def test_work_that_ends_while_disconnected_is_reported(warren, client, relay, latch, source):
    worker_client = await warren.connect(relay.url)
    warren.work(worker_client, latch, **source)
    await client.submit(Job("a", lane="lane", fresh_for="48h"))
    await latch.holds(1)
    await client.pause("lane")  # So that only the first run can finish it.
    relay.cut()
    await worker_client.ping()
    latch.opened.set()
    assert (await client.result(Job("a"))).result == latch.runs[0].token
    assert latch.runs[0].revoked.is_set()
    done = await client.inspect(Job("a"))
    assert done.fresh_until - done.since == timedelta(hours=48)
    await client.submit(Job("b"))
    assert (await client.result(Job("b"))).status == "done"


async def test_a_handler_that_stops_for_a_lost_connection_is_not_done(warren, client, relay):
    runs = []

    def handle(run):
        runs.append(run)
        return "half" if len(runs) == 1 and run.revoked.wait(PATIENCE_SECONDS) else run.attempt

    warren.work(await warren.connect(relay.url), handle)
    await client.submit(Job("a"))
    await eventually(lambda: runs)
    relay.cut()
    assert (await client.result(Job("a"))).result == 1


async def test_lost_connections_are_not_crashes(warren, client, relay, latch):
    warren.work(await warren.connect(relay.url), latch, concurrency=8)
    await client.submit(Job("a"))
    for runs in range(1, 7):
        await latch.holds(runs)
        relay.cut()
    await latch.holds(7)


async def test_run_for_stops_a_handler_whose_connection_was_lost(warren, client, relay, latch):
    warren.work(await warren.connect(relay.url), latch)
    await client.submit(Job("a", run_for="1s"))
    await latch.holds(1)
    relay.cut()
    await eventually(lambda: latch.cancelled)


async def test_a_handler_that_its_loop_cancels_spends_no_attempt(warren, client):
    cancelled = []

    async def handle(run):
        if not cancelled:
            cancelled.append(asyncio.current_task().cancel())
            await asyncio.sleep(0)
        return run.attempt

    warren.work(client, handle)
    await client.submit(Job("a", attempts=1))
    assert (await client.result(Job("a"))).result == 1


async def test_a_worker_outlasts_its_coordinator_and_its_queue(warren, client, latch, source):
    warren.work(client, latch, **source)
    await client.submit(Job("a"))
    await latch.holds(1)
    warren.coordinator.end()
    latch.opened.set()
    with warren.channel() as channel:
        channel.queue_delete(f"{warren.namespace}.work.default")
        channel.exchange_delete(f"{warren.namespace}.work.default")
    await warren.serve()
    await client.submit(Job("b"))
    assert (await client.result(Job("b"))).status == "done"
    assert (await client.result(Job("a"))).result == latch.runs[0].token


async def test_an_idle_worker_that_has_closed_is_given_no_job(warren, client):
    worker, task = warren.work(client, lambda _: None)
    await client.submit(Job("a"))
    await client.result(Job("a"))
    worker.close()
    await task
    await client.submit(Job("b"))
    [attempt] = await client.take()
    assert attempt.run.url == "b"
    assert "attempts" not in await client._call("inspect", dict, job=_job.encode(Job("b")))


async def test_a_worker_closes_though_no_coordinator_answers(vacant):
    worker, task = vacant.work(client := await vacant.connect(), print)
    await eventually(lambda: client._caller.calls.pending)
    worker.close()
    await task


async def test_close_finishes_the_running_jobs_and_takes_no_more(warren, client, latch, source):
    await client.submit_all([Job("a"), Job("b")])
    worker, task = warren.work(client, latch, **source)
    await latch.holds(1)
    worker.close()
    latch.opened.set()
    await task
    assert {(await client.inspect(Job(url))).state for url in "ab"} == {"done", "queued"}


@pytest.mark.parametrize("stop", ["halt", "deadline", "cancel"])
async def test_halting_gives_jobs_back_at_no_cost(warren, client, latch, stop, source):
    await client.submit(Job("a"))
    worker = Worker(client, signals=False, close_for=0.1, **source)
    task = asyncio.create_task(worker.run(latch))
    await latch.holds(1)
    {"halt": worker.halt, "deadline": worker.close, "cancel": task.cancel}[stop]()
    await asyncio.wait([task])
    assert latch.cancelled == latch.runs
    assert task.cancelled() == (stop == "cancel")
    warren.work(client, lambda run: [run.attempt, run.crashes])
    assert (await client.result(Job("a"))).result == [1, 0]


async def test_the_first_signal_closes_and_the_second_halts(warren, client, tmp_path):
    output, go = tmp_path / "output", tmp_path / "go"
    await client.submit(Job("quick", payload=str(go)))
    await client.submit(Job("stuck", payload=str(tmp_path / "never")))
    process = warren.spawn(*WORKER_PROCESS, output=output)
    await eventually(lambda: len(output.read_text().split()) == 2)
    process.send_signal(signal.SIGTERM)
    go.touch()
    assert (await client.result(Job("quick"))).result == process.pid
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert await exit_status(process) == 0
    warren.work(client, lambda run: [run.attempt, run.crashes])
    assert (await client.result(Job("stuck"))).result == [1, 0]


async def outlive_two_workers(warren, client, job):
    async def has_lost_its_worker():
        found = await client._call("inspect", dict, job=_job.encode(job))
        return found["state"] != "running" and found

    # A death may go uncounted, if it comes before a probe has found the worker alive.
    while (await eventually(has_lost_its_worker)).get("crashes", 0) < 2:
        assert await exit_status(warren.spawn(*WORKER_PROCESS)) == -signal.SIGKILL


async def test_a_job_that_has_outlived_two_workers_runs_alone(warren, client, source):
    killer = Job("killer")
    await client.submit(killer)
    await outlive_two_workers(warren, client, killer)
    running, company = set(), []
    enough = asyncio.Event()

    async def handle(run):
        running.add(run)
        await asyncio.sleep(0.1)
        if run.url == "killer":
            company.extend(running - {run})
            enough.set()
        running.remove(run)
        if not enough.is_set():
            await client.submit(Job(f"{run.url}+"))

    await client.submit_all([Job("a"), Job("b"), Job("c")])
    warren.work(client, handle, concurrency=8, **source)
    assert (await client.result(killer)).status == "done"
    assert company == []


async def test_waiting_to_run_alone_does_not_use_up_run_for(warren, client, latch):
    killer = Job("killer", run_for=4, attempts=1, lane="lane")
    await client.submit(killer)
    await outlive_two_workers(warren, client, killer)
    await client.pause("lane")
    await client.submit(Job("long"))
    warren.work(client, latch, concurrency=8)
    await latch.holds(1)
    await reaches(client, killer, state="held")
    await client.resume("lane")
    await reaches(client, killer, state="running")
    assert (await client.result(killer, wait=5)).status == "timeout"
    latch.opened.set()
    assert (await client.result(killer)).status == "done"
    assert [run.url for run in latch.runs] == ["long", "killer"]
