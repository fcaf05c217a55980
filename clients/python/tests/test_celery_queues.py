"""Where a `Once` task waits, and what a purge does to it, on both types of queue."""

import uuid

import pytest

from celery_fleet import running, until, value

TOO_LARGE_TO_HOLD = "x" * 300_000


@pytest.fixture(scope="module", params=["classic", "quorum"])
def fleet(node, tmp_path_factory, request):
    with running(node, tmp_path_factory, ["prefork", "threads"], request.param) as fleet:
        yield fleet


@pytest.fixture
def name():
    return uuid.uuid4().hex[:12]


def send_unchecked(fleet, name, on, **arguments):
    return fleet.app.send_task("plain", [name], arguments, queue=fleet.queue(on))


def test_tasks_that_wait_do_not_keep_another_from_a_worker(fleet, name):
    """Ten of each sort, which is more than the worker's prefetch."""
    fleet.client.pause(name).wait()
    waiting = []
    for n in range(10):
        waiting.append(fleet.send("plain", f"{name}-{n}", "prefork", lane=name))
        waiting.append(send_unchecked(fleet, f"{name}-unchecked-{n}", "prefork", lane=name))
        fleet.send("plain", f"later-{name}-{n}", "prefork", {"countdown": 3600})
    assert value(fleet.send("plain", f"other-{name}", "prefork", lane="other"))
    assert value(fleet.send("plain", f"none-{name}", "prefork"))
    assert fleet.app.control.inspect(["prefork@test"], 60).scheduled() == {"prefork@test": []}
    assert not fleet.runs(name)
    assert [fleet.deliveries(it) for it in waiting] == [0, 1] * 10
    fleet.client.resume(name).wait()
    assert all(map(value, waiting))
    assert not fleet.runs(f"later-{name}")


def test_a_task_that_waits_stays_in_its_queue(fleet, name):
    fleet.client.pause(name).wait()
    held = fleet.send("plain", f"{name}-held", "threads", lane=name)
    unchecked = send_unchecked(fleet, f"{name}-unchecked", "threads", lane=name)
    large = fleet.send("plain", f"{name}-large", "threads", lane=name, ballast=TOO_LARGE_TO_HOLD)
    retried = fleet.send("plain", f"{name}-retried", "threads", first=["retry", 1])
    throttled = fleet.send("plain", f"{name}-throttled", "threads", first=["throttle", 1])
    until(lambda: len(fleet.runs(name)) >= 2 and fleet.deliveries(large) > 1)
    assert fleet.held("plain", f"{name}-held", held, "threads") == "held"
    until(lambda: fleet.held("plain", f"{name}-unchecked", unchecked, "threads") == "held")
    fleet.client.resume(name).wait()
    assert all(map(value, [held, unchecked, large, retried, throttled]))
    assert [run["worker"] for run in fleet.runs(name)] == ["threads"] * 7


def test_an_ordered_lane_keeps_its_order_through_a_retry_and_a_throttle(fleet, name):
    fleet.client.limit(name, ordered=True).wait()
    troubles = [None, ["retry", 1], None, ["throttle", 0.2], "raise", None]
    for n, first in enumerate(troubles):
        last = fleet.send("plain", f"{name}-{n}", ["all", "threads"][n % 2], lane=name, first=first)
    assert value(last)
    assert [int(run["name"][-1]) for run in fleet.runs(name)] == [0, 1, 1, 2, 3, 3, 4, 5]


def test_lanes_take_turns(fleet, name):
    fleet.client.pause("*").wait()
    for n in range(10):
        fleet.send("plain", f"{name}-{n}", name, lane=name)
    one = fleet.send("plain", f"{name}-one", name, lane=f"other-{name}")
    fleet.client.resume("*").wait()
    fleet.start(name, "solo", queues=[])
    assert value(one)
    assert one.id in [run["id"] for run in fleet.runs(name)[:5]]


def test_a_task_runs_if_it_is_sent_again_after_a_purge(fleet, name):
    def send_all(depth):
        return [fleet.send(task, name, name, depth=depth) for task in ("plain", "fresh")]

    purged = send_all(0)
    assert send_all(1) == purged
    assert fleet.celery("purge", "purge", "-f", "-Q", fleet.queue(name)).wait() == 0
    again = send_all(2)
    assert send_all(3) == again
    fleet.start(name, "solo", queues=[])
    assert [value(it) for it in again] == [[name, 2]] * 2
    assert len(fleet.runs(name)) == 2


def test_one_command_frees_the_works_of_a_purge_that_is_hidden(fleet, name):
    purged = fleet.send("plain", name, name)
    with fleet.app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge(fleet.queue(name)) == 1
    other = fleet.send("fresh", name, name)
    assert fleet.send("plain", name, name) == purged
    assert fleet.celery("free", "free", "plain").wait() == 0
    again = fleet.send("plain", name, name, depth=1)
    assert (fleet.send("plain", name, name), fleet.send("fresh", name, name)) == (again, other)
    fleet.start(name, "solo", queues=[])
    assert value(again) == [name, 1]
