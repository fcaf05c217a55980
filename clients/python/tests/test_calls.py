"""Batching, resending and releasing, which need no broker."""

import asyncio
import json

import pytest

from warrener import Error, Outcome, Refused, _wire
from warrener._calls import Call, Calls


def add(calls, op="ping", **options):
    call = Call(_wire.call(op), **options)
    calls.add(call)
    return call


def sent(calls):
    return json.loads(calls.next_batch()[1])


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.fixture
def calls():
    return Calls(lambda: None)


async def test_calls_share_a_message_unless_they_must_go_alone(calls):
    add(calls), add(calls), add(calls, "members", alone=True), add(calls)
    assert [call["op"] for call in sent(calls)] == ["ping", "ping"]
    assert sent(calls)["op"] == "members"
    assert len(sent(calls)) == 1


async def test_a_batch_stays_under_the_message_limit(calls):
    for _ in range(20):
        calls.add(Call(_wire.call("submit", job="x" * 250_000)))
    sizes = [len(calls.next_batch()[1]) for _ in range(2)]
    assert max(sizes) <= 4 << 20
    assert not calls.unsent


async def test_only_unanswered_calls_are_sent_again_and_under_their_old_ids(calls):
    answered, waiting = add(calls), add(calls)
    first = sent(calls)
    answers = [
        {"status": "ok", "call_id": answered.id},
        {"status": "waiting", "call_id": waiting.id},
    ]
    calls.receive("any", answers)
    await asyncio.sleep(0)
    calls.resend()
    assert sent(calls) == first[1:]


async def grant(calls, call, token, status="run"):
    calls.receive("any", {"status": status, "key": "k", "token": token, "call_id": call.id})
    await asyncio.sleep(0)


def released(calls):
    return [(call["key"], call["token"]) for call in sent(calls) if call["op"] == "release"]


async def test_a_repeated_grant_is_kept_but_a_second_one_is_released(calls):
    call = add(calls, "start")
    sent(calls), calls.resend(), sent(calls)
    for token in (7, 7, 8):
        await grant(calls, call, token)
    assert released(calls) == [("k", 8)]


@pytest.mark.parametrize("status", ["run", "granted"])
async def test_a_grant_to_a_call_that_was_answered_long_ago_is_released(calls, status):
    call = add(calls, "start")
    sent(calls)
    calls.receive("any", {"status": "held", "key": "k", "call_id": call.id})
    await asyncio.sleep(0)
    assert not calls.pending
    await grant(calls, call, 7, status)
    assert released(calls) == [("k", 7)]


async def test_an_abandoned_call_releases_its_claim_unless_that_has_ended(calls):
    reported, unreported = add(calls, "start"), add(calls, "start")
    await grant(calls, reported, 7)
    await grant(calls, unreported, 8)
    calls.forget_claim(7)
    calls.abandon(reported), calls.abandon(unreported)
    assert released(calls) == [("k", 8)]


async def test_an_error_about_a_message_fails_only_its_calls(calls):
    refused = add(calls)
    batch, _ = calls.next_batch()
    other = add(calls)
    calls.next_batch()
    calls.receive(batch, {"status": "error", "code": "too_large", "message": "no"})
    assert refused.answer.exception().code == "too_large"
    assert not other.answer.done()


async def test_a_start_is_not_sent_again_by_a_new_caller(calls):
    start, _ = add(calls, "start", resend_on_reconnect=False), add(calls, "done")
    sent(calls)
    calls.change_caller(Error("lost"))
    await asyncio.sleep(0)
    assert str(start.answer.exception()) == "lost"
    assert [call["op"] for call in sent(calls)] == ["done"]


def test_depth_counts_brackets_outside_strings():
    _wire.call("submit", job=nested(63), text='\\"' + "[" * 100)
    with pytest.raises(Refused, match="64 levels"):
        _wire.call("submit", job=nested(64))


def test_fields_are_removed_without_a_change_to_the_others():
    text = b' { "a" : null, "b":[1.10, {"a":"\\"}"}], "c":1e400 ,"d":null } '
    assert _wire.without(text, {"a", "d"}) == b'{"b":[1.10, {"a":"\\"}"}],"c":1e400}'


def test_an_integer_of_any_length_is_read():
    assert _wire.decode(b"1" + b"0" * 5_000) == 10**5_000


@pytest.mark.parametrize("result", [nested(63), "x" * 70_000], ids=["deep", "long"])
def test_a_result_past_a_limit_is_dropped(result):
    assert Outcome.done(result)._fields == {"result_dropped": True}


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(1.5, 1.5), ("1h 30m", 5400), ("PT90M", 5400), ("2 mins 250ms", 120.25), ("1d 2:00:00", None)],
)
def test_a_jobs_duration_is_read_or_left_alone(value, seconds):
    assert _wire.seconds(value) == seconds
