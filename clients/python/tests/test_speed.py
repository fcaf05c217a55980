"""The fast inbox, early claims and compact calls. How fast they are is for the benchmarks."""

import asyncio

import pytest

from support import eventually
from warrener import Job, Outcome, Refused
from warrener._routing import INBOX, Routing


def asking():
    routing = Routing()
    for number in range(8):
        assert not routing.needs_ping(0)
        routing.on_answer(str(number), [])
    assert routing.needs_ping(0)
    routing.note_ping("ping", 0)
    return routing


def test_a_fast_inbox_is_not_used_if_a_call_was_sent_behind_the_ping_that_names_it():
    routing = asking()
    assert routing.holds_calls(0.4) and not routing.holds_calls(0.5)
    routing.note_sent()
    routing.on_answer("ping", {"fast_inbox": "one"})
    assert routing.key == INBOX


def test_silence_ends_the_use_of_a_fast_inbox_only_when_the_leader_names_another():
    routing = asking()
    routing.on_answer("ping", {"fast_inbox": "one"})
    routing.unanswered_since = 1
    assert not routing.on_gone("an older one") and not routing.needs_ping(1.1)
    for now, named in [(1.25, "one"), (2.25, "two")]:
        assert routing.key == "one" and routing.needs_ping(now)
        routing.note_ping("ping", now)
        assert routing.on_answer("ping", {"fast_inbox": named}) == (named == "two")
    assert routing.key == INBOX


async def test_calls_go_back_to_the_durable_inbox_when_their_leader_has_gone(warren, client):
    async def is_fast():
        await client.ping()
        return client._caller._routing.key.startswith("fast.")

    await eventually(is_fast)
    warren.coordinator.end()
    await eventually(lambda: warren.consumers("rpc") == 0)
    reply = client.submit(Job("a"))
    await eventually(lambda: client._caller._routing.key == INBOX and warren.ready("rpc"))
    await warren.serve()
    assert (await reply).status == "accepted"


async def test_a_list_of_alike_jobs_is_answered_as_each_would_be_alone(client):
    jobs = [Job(f'https://A.test/é"{number}', payload={"depth": 1}) for number in range(1_100)]
    await client.done(jobs[0])
    statuses = [answer.status for answer in await client.submit_all(jobs)]
    assert statuses == ["duplicate"] + ["accepted"] * 1_099
    assert await client.submit_all(jobs) == await asyncio.gather(*map(client.submit, jobs))
    with pytest.raises(Refused, match="index 20") as refused:
        await client.submit_all([*jobs[:20], Job("", payload={"depth": 1})])
    assert len(refused.value.answers) == 21


async def test_jobs_claimed_behind_a_long_one_go_to_an_idle_worker_unblamed(warren, client):
    ran, most_claimed = [], 0

    async def quick(run):
        ran.append(run.url)
        if len(ran) == 600:
            await asyncio.Event().wait()

    async def is_at(state, count):
        nonlocal most_claimed
        states = await client.stats()
        most_claimed = max(most_claimed, states["running"])
        return states[state] >= count

    async def has_stuck():
        return await is_at("running", 1) and len(ran) == 600

    urls = [*map(str, range(701))]
    await client.submit_all(map(Job, urls))
    warren.work(client, quick)
    await eventually(has_stuck)
    warren.work(await warren.connect(), lambda run: [run.attempt, run.crashes])
    await eventually(lambda: is_at("done", 700))
    rest = await asyncio.gather(*(client.result(Job(url)) for url in {*urls} - {*ran}))
    assert most_claimed > 2 and [answer.result for answer in rest] == [[1, 0]] * 101


async def test_no_job_that_was_claimed_early_begins_after_a_throttle(warren, client):
    ran = []

    async def quick(run):
        ran.append(run.url)
        return Outcome.throttled(3_600) if len(ran) == 500 else None

    await client.submit_all(Job(str(number), lane="host") for number in range(1_000))
    warren.work(client, quick)

    async def is_all_held():
        return (await client.stats())["held"] == 501

    await eventually(is_all_held)
    assert len(ran) == 500
