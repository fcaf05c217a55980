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
    return json.loads(calls.next_message()[1])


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
    sizes = [len(calls.next_message()[1]) for _ in range(2)]
    assert max(sizes) <= 4 << 20
    assert not calls.has_message()


def sequence(calls):
    """The next message's number and floor, and the ops of its calls."""
    correlation_id, body, header = calls.next_message()
    _, number, floor = header.split(" ")
    assert number == correlation_id
    return int(number), int(floor), [call["op"] for call in json.loads(body)]


async def answer(calls, number, *statuses):
    calls.receive(str(number), [{"status": status} for status in statuses])
    await asyncio.sleep(0)


async def test_a_resent_message_keeps_its_number_and_its_open_calls_their_places(calls):
    add(calls, "cancel"), add(calls, "submit"), add(calls, "done")
    assert sequence(calls) == (0, 0, ["cancel", "submit", "done"])
    await answer(calls, 0, "ok", "waiting", "ok")
    add(calls, "forget")
    calls.resend()
    assert [sequence(calls), sequence(calls)] == [(0, 0, ["ping", "submit"]), (1, 0, ["forget"])]


async def test_the_floor_stays_at_the_oldest_message_whose_answer_may_be_needed(calls):
    given_up = add(calls, "done")
    sequence(calls), add(calls, "take"), sequence(calls), add(calls, "submit"), sequence(calls)

    def floor():
        add(calls)
        return sequence(calls)[1]

    assert floor() == 0
    given_up.fail(Error("too late"))
    await answer(calls, 2, "waiting")
    assert floor() == 1
    await answer(calls, 1, "waiting")
    assert floor() == 2
    calls.receive("2", {"status": "accepted", "index": 0})
    await asyncio.sleep(0)
    assert floor() == 3


async def grant(calls, call, token, status="run"):
    fields = {"key": "k", "token": token}
    fields = {"runs": [fields]} if status == "ok" else fields
    calls.receive(str(call.message.number), {"status": status, "index": call.index} | fields)
    await asyncio.sleep(0)


def released(calls):
    return [(call["key"], call["token"]) for call in sent(calls) if call["op"] == "release"]


@pytest.mark.parametrize("status", ["run", "ok"])
async def test_a_repeated_grant_is_kept_but_a_second_one_is_released(calls, status):
    call = add(calls, "start")
    sent(calls), calls.resend(), sent(calls)
    for token in (7, 7, 8):
        await grant(calls, call, token, status)
    assert released(calls) == [("k", 8)]


@pytest.mark.parametrize("status", ["run", "granted", "ok"])
async def test_a_grant_to_a_call_that_was_answered_long_ago_is_released(calls, status):
    call = add(calls, "start")
    sent(calls)
    await answer(calls, 0, "held")
    assert not calls.pending
    await grant(calls, call, 7, status)
    assert released(calls) == [("k", 7)]


async def test_an_abandoned_call_releases_its_claim_unless_that_has_ended(calls):
    reported, unreported = add(calls, "start"), add(calls, "start")
    sent(calls)
    await grant(calls, reported, 7)
    await grant(calls, unreported, 8)
    calls.forget_claim(7)
    calls.abandon(reported), calls.abandon(unreported)
    assert released(calls) == [("k", 8)]


async def test_an_error_about_a_message_fails_only_its_calls(calls):
    refused = add(calls)
    batch, *_ = calls.next_message()
    other = add(calls)
    calls.next_message()
    calls.receive(batch, {"status": "error", "code": "too_large", "message": "no"})
    assert refused.answer.exception().code == "too_large"
    assert not other.answer.done()


async def test_a_start_is_not_sent_again_by_a_new_caller(calls):
    start, _ = add(calls, "start", resend_on_reconnect=False), add(calls, "done")
    sent(calls)
    calls.change_caller(Error("lost"))
    await asyncio.sleep(0)
    assert str(start.answer.exception()) == "lost"
    assert [call["op"] for call in sent(calls)] == ["ping", "done"]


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
