"""What a job can have around it: no name, an expiry, quotas, a checkpoint and progress."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from support import reaches
from warrener import Attempt, Job, Outcome, Raw, Refused, Stale
from warrener._report import _job_to_report


def test_a_sensitive_job_shows_no_payload():
    job = Job("a", payload="hunter2", raw=Raw(b"hunter2"), sensitive=True)
    assert "hunter2" not in repr(job) and "hunter2" in repr(Job("a", payload="hunter2"))
    assert json.loads(job.to_json())["payload"] == "hunter2"


def test_a_late_done_says_that_its_job_is_sensitive():
    revoked = SimpleNamespace(_is_revoked=True, _is_kept=True)
    job = {"url": "a", "sensitive": True}
    assert json.loads(_job_to_report(job, None, revoked, Outcome.done("token")))["sensitive"]


async def test_a_job_with_no_name_is_never_a_duplicate(client):
    mail = Job(worker="mail", payload=1)
    answers = [await client.submit(mail), *await client.submit_all([mail] * 20)]
    assert {answer.status for answer in answers} == {"accepted"}
    for answer in answers[0], answers[-1]:
        assert (await client.inspect(Job(answer.url, worker="mail"))).key == answer.key
    await client.group("g", [mail, mail], then=mail)
    assert (await client.flow("g")).total == 2
    assert mail.to_json() != mail.to_json() and json.loads(mail.to_json())["fresh_for"] == 0

    with pytest.raises(ValueError, match="`url`"):
        client.result(mail)
    for mistake in "", None:
        with pytest.raises(Refused):
            await client.submit(Job(mistake))


async def test_quotas_and_the_limits_of_a_kind_hold_until_they_are_removed(client):
    job = Job("a", quotas={"api": 1})
    with pytest.raises(Refused) as refusal:
        await client.submit(job)
    assert refusal.value.code == "not_found"
    await client.quota("api", allow=1, per=timedelta(hours=1))
    await client.limit(worker="default", concurrency=2)
    await client.pause(quota="api")
    await client.submit_all(Job(url, quotas={"api": 1}) for url in "abc")
    assert await client.take(wait=0) == []

    await client.resume(quota="api")
    taken = await client.take(count=3)
    assert len(taken) == 1
    await client.remove_quota("api")
    taken += await client.take(count=3)
    assert len(taken) == 2
    await client.limit(worker="default", concurrency=None)
    assert len(await client.take(count=3)) == 1
    with pytest.raises(TypeError):
        client.limit("a", worker="default")


async def test_jobs_expire_and_are_hurried(client):
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).replace(microsecond=0)
    code = Job("code", expires_in=timedelta(seconds=0.2))
    later = Job("later", delay="1h", expires_at=tomorrow)
    await client.submit_all([code, later, *(Job(url, lane="a", delay="1h") for url in "ab")])
    await reaches(client, code, state="absent")
    assert (await client.inspect(later)).expires_at == tomorrow

    await client.schedule("tick", Job("tick"), every="1h")
    assert await client.run_now(later) == 1
    assert await client.run_now(lane="a") == 2
    assert await client.run_now(schedule="tick") == 1
    assert (await client.stats())["queued"] == 4


async def test_a_flow_is_awaited_and_retried(warren, client):
    await client.group("g", [Job("a"), Job("b")])
    assert (await client.flow("g", wait=0.05)).state == "running"
    broken = {"b"}
    warren.work(client, lambda run: run.url in broken and Outcome.fail("no", permanent=True))
    flow = await client.flow("g", wait=60)
    assert (flow.state, flow.done, flow.dead) == ("finished", 1, 1)
    broken.clear()
    assert await client.retry_flow("g") == 1
    assert (await client.flow("g", wait=60)).done == 2


async def test_a_checkpoint_reaches_a_start_and_a_bad_one_is_refused(client):
    job = Job("a", backoff=0)
    await client.submit(job)
    [attempt] = await client.take()
    async with attempt:
        run = attempt.run
        await run.save_checkpoint({"row": 2**63})
        for bad in None, float("nan"), "x" * 70_000:
            with pytest.raises(ValueError, match="checkpoint"):
                run.save_checkpoint(bad)
        assert run.checkpoint == {"row": 2**63}
        attempt.outcome = Outcome.released()
    with pytest.raises(Stale):
        await run.save_checkpoint("old")

    queue = f"{client._caller.namespace}.work.default"
    async with Attempt(client, job, queue=queue) as again:
        assert again.run.checkpoint == {"row": 2**63}


async def test_progress_in_a_tight_loop_makes_few_calls(client, caplog, monkeypatch):
    await client.submit(Job("a"))
    [attempt] = await client.take()
    sent, send = [], client._caller.send
    monkeypatch.setattr(client._caller, "send", lambda call: sent.append(call.text) or send(call))
    async with attempt:
        began = asyncio.get_running_loop().time()
        for number in range(100_000):
            attempt.run.report_progress(number)
        for bad in object(), "x" * 2_000:
            attempt.run.report_progress(bad)
        await reaches(client, Job("a"), progress=99_999)
        seconds = asyncio.get_running_loop().time() - began
    assert sum(b"progress" in text for text in sent) <= 10 * seconds + 1
    assert caplog.text.count("progress is dropped") == 1


async def test_a_checkpoint_waits_out_the_loss_of_the_coordinator(warren, client):
    await client.submit(Job("a"))
    [attempt] = await client.take()
    async with attempt:
        warren.coordinator.end()
        saving = attempt.run.save_checkpoint(1)
        await warren.serve()
        await saving
        attempt.outcome = Outcome.released()
    [attempt] = await client.take()
    assert attempt.run.checkpoint == 1
