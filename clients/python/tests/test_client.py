import asyncio
import gc
import json
import logging
import signal
import sys
import traceback
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pika
import pytest

from campaign.rabbit import free_port
from support import eventually, reaches
from warrener import (
    Busy,
    Client,
    Closed,
    Denied,
    Error,
    Flow,
    Job,
    NoCoordinator,
    Outcome,
    Raw,
    Refused,
    Unreachable,
)


async def test_of_many_concurrent_submits_one_is_accepted(client):
    jobs = [Job(f"https://example.org/{number % 50}#{number}") for number in range(500)]
    answers = await asyncio.gather(*map(client.submit, jobs))
    assert [answer.status for answer in answers] == ["accepted"] * 50 + ["duplicate"] * 450
    assert len({answer.key for answer in answers}) == 50


async def test_submit_all_keeps_order_and_a_bad_job_spoils_no_other(client):
    jobs = [Job(f"item:{number}") for number in range(1_200)]
    with pytest.raises(Refused, match="`url` is empty") as refusal:
        await client.submit_all([Job(""), *jobs[1:]])
    assert refusal.value.code == "bad_request"
    first, *others = refusal.value.answers
    assert first.code == "bad_request"
    assert [answer.status for answer in others] == ["accepted"] * 1_199
    statuses = [answer.status for answer in await client.submit_all(jobs)]
    assert statuses == ["accepted"] + ["duplicate"] * 1_199


async def test_a_submit_that_a_rivals_claim_outlasts_is_busy(client):
    with await client.request(Job("claimed")):
        with pytest.raises(Busy, match="submit it again"):
            await client.submit(Job("claimed"), wait=0)
        await client.submit(Job("old"))
        with pytest.raises(Busy, match="index 1") as raised:
            await client.submit_all([Job("old"), Job("claimed"), Job(""), Job("new")], wait=0.1)
    old, claimed, bad, new = raised.value.answers
    assert (old.status, new.status) == ("duplicate", "accepted")
    assert (type(claimed), type(bad)) == (Busy, Refused)
    assert (await client.submit(Job("claimed"))).status == "accepted"


async def test_only_a_granted_claim_is_true_and_an_answer_is_neither(client):
    with await client.request(Job("a")) as claim:
        assert claim
        assert claim.until > datetime.now(UTC)
        assert claim.fresh_until is None
        assert not await client.request(Job("a"), wait=0)
        await claim.queued()
    await client.done(Job("a"))
    duplicate = await client.request(Job("a"))
    assert not duplicate
    assert duplicate.fresh_until == (await client.inspect(Job("a"))).fresh_until > claim.until
    with pytest.raises(TypeError, match=r"\.status"):
        bool(await client.submit(Job("a")))


async def test_ping_tells_one_leader_from_the_next(warren, client):
    first = await client.ping()
    warren.coordinator.end()
    await warren.serve()
    second = await client.ping()
    assert second.version == first.version
    assert second.epoch > first.epoch


async def test_closing_fails_the_calls_that_wait(client):
    await client.submit(Job("a"))
    waiting = client.result(Job("a"))
    await client.close()
    with pytest.raises(Closed):
        await waiting


async def test_a_refused_login_is_denied(node):
    with pytest.raises(Denied):
        await Client.connect(f"amqp://guest:wrong@127.0.0.1:{node.port}")


async def test_auto_close_leaves_a_group_open_until_its_members_end(warren, client):
    await client.group("group", [Job("a")], auto_close=True)
    assert (await client.flow("group")).open
    warren.work(client, lambda _: None)
    await client.result(Job("a"))
    assert await client.flow("group") == Flow(state="finished", open=False, total=1, done=1, dead=0)


async def test_every_option_is_understood(client):
    at = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    job = Job(
        "a",
        worker="w",
        processor="p",
        exact=True,
        payload=False,
        fresh_for=0,
        lane="lane",
        at=at,
        attempts=2,
        backoff=timedelta(seconds=2),
        run_for="15m",
        retry_for=200_000,
        priority=-9,
        run_again=True,
        raw=Raw(b"\xff", headers={"a": "b"}),
    )
    await client.submit(job)
    answer = await client.inspect(job)
    assert (answer.state, answer.until) == ("held", at)
    assert (await client.cancel(job)).state == "held"
    assert (await client.result(job)).status == "absent"


async def test_blocking_code_needs_no_event_loop(warren):
    def produce():
        with Client.connect(warren.node.url, namespace=warren.namespace).wait() as client:
            with client.request(Job("a")).wait() as claim:
                assert claim.granted
                claim.queued().wait()
            assert client.inspect(Job("a")).wait().state == "queued"
            client.done(Job("a"), result=[1]).wait()
            assert client.result(Job("a")).wait().result == [1]
            client.forget(Job("a")).wait()
            assert client.inspect(Job("a")).wait().state == "absent"
        with pytest.raises(Closed, match="closed"):
            client.ping()

    await asyncio.to_thread(produce)


async def test_a_claim_passes_on_when_its_block_ends_or_it_is_dropped(client):
    with await client.request(Job("a")) as first:
        assert first.granted
        assert (await client.request(Job("a"), wait=0)).status == "timeout"
        waiting = client.request(Job("a"), wait=20)
    second = await waiting
    assert second.token > first.token
    del second, waiting
    # The client's thread holds the reply until it turns to the next call.
    await client.ping()
    gc.collect()
    assert (await client.request(Job("a"), wait=20)).granted


async def test_the_end_of_a_block_does_not_overtake_queued(client):
    with await client.request(Job("a")) as claim:
        reply = claim.queued()
    await reply
    assert (await client.inspect(Job("a"))).state == "queued"


async def test_a_grant_to_a_cancelled_request_is_released(client):
    with await client.request(Job("a")):
        abandoned = asyncio.ensure_future(client.request(Job("a")))
        await reaches(client, Job("a"), waiters=1)
        abandoned.cancel()
        await asyncio.wait([abandoned])
    # Unreleased, it would last 30 s.
    assert (await client.request(Job("a"), wait=20)).granted


async def test_a_grant_to_a_call_that_has_ended_is_released(warren, client):
    await client.take(wait=0)
    await client.submit(Job("a"))
    # What a new leader does with a `take` that was answered long ago.
    reply_to = client._caller._session.reply_queue
    with warren.channel() as channel:
        spy = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(spy, f"{warren.namespace}.work.default", reply_to)
        properties = pika.BasicProperties(reply_to=reply_to, correlation_id="old")
        channel.basic_publish(
            warren.namespace, "rpc", json.dumps([{"op": "take", "worker": "default"}]), properties
        )
        await overhear(channel, spy, b"token")
    await reaches(client, Job("a"), state="queued")


async def overhear(channel, queue, word):
    """The properties and body of the next message that has this word in it."""

    def get():
        _, properties, body = channel.basic_get(queue, auto_ack=True)
        return body and word in body and (properties, body)

    return await eventually(get)


async def test_a_submit_whose_answer_was_lost_is_accepted_and_runs_once(warren, client, relay):
    flaky, runs = await warren.connect(relay.url), []
    warren.work(client, runs.append)
    with warren.channel() as channel:
        spy = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(spy, warren.namespace, "rpc")
        warren.coordinator.send_signal(signal.SIGSTOP)
        reply = flaky.submit(Job("a", fresh_for=0))
        await overhear(channel, spy, b"submit")
        relay.cut()
        await overhear(channel, spy, b"submit")
        warren.coordinator.send_signal(signal.SIGCONT)
    assert (await reply).status == "accepted"
    await client.submit(Job("last", priority=-9))
    await client.result(Job("last"))
    assert [run.url for run in runs] == ["a", "last"]


@pytest.mark.parametrize("fails_over", [False, True])
async def test_an_old_copy_of_a_submit_does_not_undo_a_cancel(warren, client, relay, fails_over):
    flaky = await warren.connect(relay.url)
    with warren.channel() as channel:
        spy = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(spy, warren.namespace, "rpc")
        await flaky.submit(Job("a"))
        properties, body = await overhear(channel, spy, b"submit")
    relay.cut()
    assert (await flaky.cancel(Job("a"))).state == "queued"
    if fails_over:
        warren.coordinator.end()
        await warren.serve()
    with warren.channel() as channel:
        channel.basic_publish(warren.namespace, "rpc", body, properties)
        behind = json.dumps({"op": "submit", "job": {"url": "behind"}})
        channel.basic_publish(warren.namespace, "rpc", behind)
    await reaches(client, Job("behind"), state="queued")
    assert (await client.inspect(Job("a"))).state == "absent"


async def test_a_reply_queue_that_is_deleted_without_notice_is_replaced(warren, client):
    queue = client._caller._session.reply_queue
    # Only the record goes, so the queue's consumer is not cancelled.
    delete = f"""Name = rabbit_misc:r(<<"/">>, queue, <<"{queue}">>),
        {{ok, Queue}} = rabbit_amqqueue:lookup(Name),
        Which = case code:which(rabbit_khepri) of non_existing -> Name; _ -> Queue end,
        ok = rabbit_amqqueue:internal_delete(Which, <<"test">>)."""
    await asyncio.to_thread(warren.node.control, "eval", delete)
    assert client._caller._session.reply_queue == queue
    await client.submit(Job("a"))
    assert client._caller._session.reply_queue != queue


async def test_a_forked_child_connects_anew_and_leaves_its_parent_alone(warren, client):
    output = warren.folder / "output"
    parent = warren.spawn(sys.executable, Path(__file__).with_name("fork.py"), output=output)
    await eventually(lambda: "parent claims" in output.read_text())
    assert output.read_text().splitlines() == [
        "child accepted",
        "parent duplicate",
        "parent claims",
    ]
    parent.kill()
    # The second child still lives. Had it kept the socket open, the claim would last 30 s.
    assert (await client.request(Job("claimed"), wait=20)).granted


async def test_a_wait_outlasts_the_timeout(warren, client):
    impatient = await warren.connect(timeout=6)
    await client.submit(Job("a"))
    assert (await impatient.result(Job("a"), wait=6.5)).status == "timeout"


async def test_a_reconnect_is_a_new_caller_and_its_calls_go_on(warren, client, relay):
    flaky = await warren.connect(f"amqp://127.0.0.1:{free_port()},{relay.url}")
    await client.submit(Job("awaited"))
    result = flaky.result(Job("awaited"))
    claim = await flaky.request(Job("claimed"))
    relay.cut()
    assert (await client.request(Job("claimed"), wait=20)).granted
    with pytest.raises(Refused, match=r".") as refusal:
        await claim.queued()
    assert refusal.value.code == "not_holder"
    await client.done(Job("awaited"), result="late")
    assert (await result).result == "late"


async def test_a_call_that_is_lost_is_sent_again(warren, client):
    await client.ping()
    with warren.channel() as channel:
        route = f"{warren.namespace}.rpc", warren.namespace, "rpc"
        warren.coordinator.send_signal(signal.SIGSTOP)
        channel.queue_unbind(*route)
        trap = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(trap, *route[1:])
        reply = client.submit(Job("a"))
        await eventually(lambda: b"submit" in (channel.basic_get(trap, auto_ack=True)[2] or b""))
        channel.queue_bind(*route)
        warren.coordinator.send_signal(signal.SIGCONT)
    assert (await reply).status == "accepted"


async def test_no_coordinator_is_said_plainly_and_a_late_one_is_found(vacant, caplog):
    hasty, patient = await vacant.connect(timeout=0.5), await vacant.connect()
    reply = patient.ping()
    with pytest.raises(NoCoordinator, match="warrener serve"):
        await hasty.ping()
    await eventually(lambda: "still waiting: no coordinator" in caplog.text)
    await vacant.serve()
    assert (await reply).version
    vacant.coordinator.end()
    with pytest.raises(NoCoordinator, match="warrener serve"):
        await hasty.ping()


async def test_a_broker_that_goes_away_is_named(vacant, relay):
    client = await vacant.connect(relay.url, timeout=1)
    relay.close()
    await eventually(lambda: not client._caller._session)
    with pytest.raises(Unreachable, match=r"RabbitMQ at 127\.0\.0\.1"):
        await client.ping()


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("amqp://guest:s3cret@127.0.0.1:{port}", "check the user, password"),
        ("amqp://127.0.0.1:{port}/nowhere", "vhost nowhere not found"),
        ("amqp://guest:s3cret@127.0.0.1:{unused}", "is it running"),
        ("amqp://guest:s3cret@127.0.0.1:port", "cannot be read"),
        ("amqp://127.0.0.1:{unused}/s3cret@127.0.0.1", "cannot be read"),
        ("amqp://127.0.0.1:{unused}?s3cret@127.0.0.1", "cannot be read"),
        ("guest:s3cret@127.0.0.1", "cannot be read"),
    ],
)
async def test_a_bad_url_is_explained_without_its_password(node, caplog, url, complaint):
    caplog.set_level(logging.DEBUG)
    with pytest.raises((Error, ValueError), match=complaint) as raised:
        await Client.connect(url.format(port=node.port, unused=free_port()))
    assert "s3cret" not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_flows_hand_on_results_and_counts(warren, client):
    def handle(run):
        if run.flow:
            page = run.client.members(run.flow_id).wait()
            return [run.flow.dead, sorted((item.url, item.outcome) for item in page.items)]
        return Outcome.fail("no", permanent=True) if run.url == "bad" else (run.previous or 0) + 1

    warren.work(client, handle)
    assert (await client.chain("chain", [Job("one"), Job("two")])).status == "accepted"
    assert (await client.chain("chain", [Job("late")])).status == "duplicate"
    assert (await client.group("group", [Job("good")], open=True)).status == "accepted"
    assert (await client.group("group", [Job("bad")], then=Job("callback"))).status == "accepted"
    assert (await client.group("group", [Job("late")])).status == "duplicate"
    await reaches(client, Job("two"), state="done")
    assert (await client.result(Job("two"))).result == 2
    await reaches(client, Job("callback"), state="done")
    assert (await client.result(Job("callback"))).result == [1, [["bad", "dead"], ["good", "done"]]]
    assert await client.flow("group") == Flow(state="finished", open=False, total=2, done=1, dead=1)


async def test_lanes_schedules_and_flows_are_managed(client):
    await client.limit("lane", rate=5, concurrency=2)
    await client.limit("lane", rate=None)
    await client.pause("lane", timedelta(hours=1))
    await client.group("group", [Job("a", lane="lane")])
    assert (await client.stats())["held"] == 1
    await client.resume("lane")
    await reaches(client, Job("a"), state="queued")
    await client.cancel_flow("group")
    assert (await client.flow("group")).state == "cancelled"
    await client.forget_flow("group")
    assert (await client.group("group", [Job("b")])).status == "accepted"
    tick = await client.schedule("yearly", Job("c"), cron="0 0 1 1 *", zone="Asia/Tokyo")
    assert (tick.month, tick.day, tick.hour) == (12, 31, 15)
    await client.unschedule("yearly")


async def test_a_budget_refuses_a_submit_and_is_counted_by_a_group(client):
    await client.limit("trap", budget=2, budget_for=timedelta(hours=1))
    jobs = [Job(f"page:{number}", lane="trap") for number in range(5)]
    assert (await client.group("group", [*jobs, Job("other")])).over_budget == 3
    with pytest.raises(Refused) as refusal:
        await client.submit(jobs[-1])
    assert refusal.value.code == "over_budget"
    answers = await client.submit_all(jobs, skip_over_budget=True)
    assert [answer.status for answer in answers] == ["duplicate", "duplicate"]
    with pytest.raises(Refused) as refusal:
        await client.submit_all([*jobs, Job("a", queue="foreign")], skip_over_budget=True)
    assert refusal.value.code == "queue_not_allowed"
    await client.limit("trap", budget=None)
    assert (await client.submit(jobs[-1])).status == "accepted"
    assert await client.cancel_lane("trap") == 3
    assert [(await client.inspect(job)).state for job in (jobs[0], Job("other"))] == [
        "absent",
        "queued",
    ]
