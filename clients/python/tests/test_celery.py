"""`Once` on real Celery workers. The tests share one of each pool, and one namespace."""

import functools
import itertools
import os
import signal
import subprocess
import time
import uuid
from datetime import UTC, datetime

import pytest
from celery import Celery, chord, group
from celery.exceptions import Ignore

from celery_fleet import running, until, value
from warrener import Refused
from warrener.celery import Once, _connection, _queues
from warrener.celery._work import Work

POOLS = ["prefork", "threads", "solo", "gevent"]


@pytest.fixture(scope="module")
def fleet(node, tmp_path_factory):
    with running(node, tmp_path_factory, POOLS) as fleet:
        yield fleet


@pytest.fixture
def name():
    return uuid.uuid4().hex[:12]


@pytest.mark.parametrize("pool", POOLS)
def test_a_duplicate_follows_its_twin_until_that_ends(fleet, name, pool):
    first = fleet.send("plain", name, pool, until=name)
    twins = [fleet.plain.delay(name, depth=1)]
    until(lambda: fleet.runs(name))
    twins.append(fleet.plain.delay(depth=2, name=name))
    fleet.let_go(name)
    assert [(twin.id, value(twin)) for twin in twins] == [(first.id, [name, 0])] * 2
    assert fleet.deliveries(first) == len(fleet.runs(name)) == 1
    assert value(fleet.send("plain", name, pool, depth=3)) == [name, 3]
    assert value(first) == [name, 0]


def test_plain_tasks_pass_a_gate_once_each_with_their_chains(fleet, name):
    assert value(fleet.echo.apply_async(["declared"], queue=fleet.queue("solo"))) == "declared"
    where = "--amqp-url", fleet.warren.node.url, "--namespace", fleet.warren.namespace
    add = "gate", "add", "tasks", "--to-queue", fleet.queue("solo"), *where
    subprocess.run([os.environ["WARRENER_BIN"], *add], check=True, capture_output=True)
    gate = {"exchange": f"{fleet.warren.namespace}.gate.tasks", "routing_key": "any", "declare": []}

    def send(identity, text):
        first = fleet.echo.s(text).set(headers={"x-deduplication-header": identity}, **gate)
        return (first | fleet.echo.s()).delay()

    first, twin, other = send(name, {"a": [None]}), send(name, "twin"), send("other", "other")
    assert (value(first), value(other)) == ({"a": [None]}, "other")
    assert (fleet.deliveries(first.parent), fleet.deliveries(twin.parent)) == (1, 0)


def test_a_success_stays_fresh_and_a_failure_does_not(fleet, name):
    with pytest.raises(OSError, match="it went wrong"):
        value(fleet.fresh.delay(name, first="raise"))
    second = fleet.fresh.delay(name, depth=1)
    assert value(second) == [name, 1]
    third = fleet.fresh.delay(name, depth=2)
    assert (third.id, value(third)) == (second.id, [name, 1])
    # This way past `delay` is caught at the worker.
    assert value(fleet.app.send_task("fresh", [name, 3])) == [name, 1]
    fleet.client.forget(fleet.fresh.job(name)).wait()
    assert value(fleet.fresh.delay(name, depth=4)) == [name, 4]


def test_a_task_has_its_work_through_a_countdown_and_a_retry(fleet, name):
    sent = time.time()
    first = fleet.send("plain", name, options={"countdown": 1}, first=["retry", 1], until=name)
    assert fleet.plain.delay(name).id == first.id
    fleet.let_go(name)
    assert value(first) == [name, 0]
    began, retried = fleet.runs(name)
    assert (began["retries"], retried["retries"]) == (0, 1)
    assert began["at"] >= sent + 1 and retried["at"] >= began["at"] + 1


def test_no_twin_gets_in_while_a_task_hands_over_to_its_retry(fleet, name):
    first = fleet.send("plain", name, first=["retry", 3600])
    while first.state != "RETRY":
        assert fleet.plain.delay(name).id == first.id
    assert fleet.plain.delay(name).id == first.id
    assert fleet.state("plain", name) == "queued"


@pytest.mark.parametrize("lane", [None, "unlimited"])
def test_a_killed_child_leaves_no_lock_and_a_late_ack_runs_it_again(fleet, name, lane):
    early = fleet.send("plain", f"{name}-early", "prefork", until=name, lane=lane)
    late = fleet.send("late", f"{name}-late", "prefork", until=name, lane=lane)
    for run in until(lambda: len(runs := fleet.runs(name)) == 2 and runs):
        os.kill(run["pid"], signal.SIGKILL)
    until(lambda: fleet.state("plain", f"{name}-early") == "absent")
    fleet.let_go(name)
    again = fleet.plain.delay(f"{name}-early")
    assert again.id != early.id and value(again)
    assert value(late) == [f"{name}-late", 0]
    until(lambda: fleet.held("plain", f"{name}-early", early, "prefork") == "absent")
    assert len(fleet.runs(name)) == 4


@pytest.mark.parametrize("lane", [None, "unlimited"])
def test_a_killed_worker_leaves_no_lock_and_a_late_ack_runs_it_again(fleet, name, lane):
    doomed = fleet.start(name, "threads", queues=[])
    fleet.send("plain", f"{name}-early", name, until=name, lane=lane)
    late = fleet.send("late", f"{name}-late", name, until=name, lane=lane)
    until(lambda: len(fleet.runs(name)) == 2)
    fleet.add_consumer(name, "solo")
    doomed.end()
    fleet.let_go(name)
    assert value(late) == [f"{name}-late", 0]
    # Its ack may not have been sent yet, and then it runs again too.
    until(lambda: fleet.state("plain", f"{name}-early") == "absent")
    again = fleet.plain.delay(f"{name}-early")
    assert value(again) == [f"{name}-early", 0]


def test_a_killed_childs_held_task_that_celery_fails_leaves_no_lock(fleet, name):
    lost = fleet.send("late_only", name, "prefork", until=name, lane="unlimited")
    os.kill(until(lambda: fleet.runs(name))[0]["pid"], signal.SIGKILL)
    until(lambda: lost.state == "FAILURE")
    fleet.let_go(name)
    until(lambda: fleet.held("late_only", name, lost, "prefork") == "absent")
    # It has run again if the coordinator noticed the death before Celery did.
    until(lambda: fleet.state("late_only", name) == "absent")
    assert value(fleet.late_only.delay(name, depth=1)) == [name, 1]


def test_a_task_that_outlives_its_claim_does_not_stay_fresh(fleet, name, monkeypatch):
    task = fleet.plain
    run = task.run

    async def disconnect():
        await (await fleet.client._caller.connection()).close()

    @functools.wraps(run)
    def lose_the_claim(*args):
        fleet.client._thread.start(disconnect()).wait()
        until(lambda: fleet.state("plain", name) == "absent")
        return run(*args)

    with monkeypatch.context() as patch:
        patch.setattr(task, "run", lose_the_claim)
        assert fleet.deliver_here("plain", name, id=name, hostname="here") == [name, 1]
    assert value(task.delay(name, depth=2)) == [name, 2]


def run_past_its_expiry(fleet, name, **arguments):
    """A held task that began in time, and still runs. A slow machine needs a longer expiry."""
    assert value(fleet.send("plain", f"first-{name}", name, lane="unlimited"))

    def try_with(seconds):
        options = {"expires": seconds, "task_id": f"{name}-{seconds}"}
        sent = fleet.send("plain", name, name, options, until=name, lane="unlimited", **arguments)
        ends = time.time() + seconds
        until(lambda: time.time() > ends and (fleet.runs(name) or sent.state == "REVOKED"))
        return fleet.runs(name) and sent

    return next(filter(None, map(try_with, [1, 5, 25])))


@pytest.mark.parametrize("state", ["running", "absent"])
def test_a_warm_shutdown_does_not_expire_a_held_task_that_has_begun(fleet, name, state):
    leaving = fleet.start(name, "prefork", queues=[])
    running = run_past_its_expiry(fleet, name)
    leaving.send_signal(signal.SIGTERM)
    queue = f"work.{_queues.kind(fleet.app, fleet.queue(name))}"
    until(lambda: fleet.warren.ready(queue) == 1)
    if state == "absent":
        fleet.let_go(name)
        until(lambda: fleet.held("plain", name, running, name) == state)
    fleet.add_consumer(name, "solo")
    assert value(fleet.send("plain", f"next-{name}", name, lane="unlimited"))
    assert fleet.held("plain", name, running, name) == state
    fleet.let_go(name)
    assert value(running) == [name, 0]
    assert fleet.deliveries(running) == 1


def test_a_spare_copy_that_has_expired_does_not_revoke_its_tasks_retry(fleet, name):
    leaving = fleet.start(name, "prefork", queues=[])
    running = run_past_its_expiry(fleet, name, first=["retry_within", 3600])
    leaving.send_signal(signal.SIGTERM)
    queue = f"work.{_queues.kind(fleet.app, fleet.queue(name))}"
    until(lambda: fleet.warren.ready(queue) == 1)
    fleet.let_go(name)
    until(lambda: running.state == "RETRY")
    fleet.add_consumer(name, "solo")
    assert value(running) == [name, 0]


def test_a_rate_holds_over_all_workers(fleet, name):
    fleet.client.limit(name, rate=4).wait()
    sent = time.time()
    results = [fleet.send("plain", f"{name}-{n}", POOLS[n % 4], lane=name) for n in range(9)]
    for result in results:
        value(result)
    # A run can be logged late, but never before its start.
    runs = sorted(fleet.runs(name), key=lambda run: run["at"])
    assert all(run["at"] - sent > n / 4 - 0.05 for n, run in enumerate(runs))
    assert [run["retries"] for run in runs] == [0] * 9


def test_a_concurrency_holds_over_all_workers(fleet, name):
    fleet.client.limit(name, concurrency=1).wait()
    results = [fleet.send("plain", f"{name}-{pool}", pool, lane=name, until=name) for pool in POOLS]
    until(lambda: fleet.runs(name))
    for pool in POOLS:
        if pool != fleet.runs(name)[0]["worker"]:
            assert value(fleet.send("plain", f"{pool}-{name}", pool, lane="unlimited"))
    fleet.let_go(name)
    for result in results:
        value(result)
    assert [it["event"] for it in fleet.events(name)] == ["began", "ended"] * 4


def test_a_paused_task_keeps_its_work_and_headers_but_no_slot(fleet, name):
    fleet.client.pause(name).wait()
    options = {"headers": {"tag": "mine"}}
    paused = [fleet.send("plain", f"{name}-{pool}", pool, options, lane=name) for pool in POOLS]
    assert value(fleet.send("plain", f"other-{name}", "solo"))
    assert fleet.plain.delay(f"{name}-gevent").id == paused[-1].id
    assert not any(map(fleet.deliveries, paused))
    fleet.client.resume(name).wait()
    for result in paused:
        value(result)
    assert [(run["retries"], run["tag"]) for run in fleet.runs(name)] == [(0, "mine")] * 4


def test_a_task_that_must_wait_and_cannot_be_sent_again_leaves_no_lock(fleet, name):
    fleet.client.pause(name).wait()
    with pytest.raises(OSError, match="cannot be sent again"):
        value(fleet.app.send_task("unsendable", [name], {"lane": name}))
    until(lambda: fleet.state("unsendable", name) == "absent")
    fleet.client.resume(name).wait()
    assert value(fleet.unsendable.delay(name, depth=1, lane=name)) == [name, 1]


def test_a_throttle_pauses_the_lane_and_spends_no_retry(fleet, name):
    throttled = fleet.automatic.delay(name, lane=name, first=["throttle", 1])
    alone = fleet.automatic.delay(f"alone-{name}", first=["throttle", 1])
    until(lambda: fleet.deliveries(throttled) > 1)
    other = fleet.plain.delay(f"{name}-other", lane=name)
    assert value(throttled) and value(other) and value(alone)
    for prefix in name, f"alone-{name}":
        first, *rest = fleet.runs(prefix)
        assert all(run["at"] > first["at"] + 0.95 and run["retries"] == 0 for run in rest)


def test_a_quota_holds_tasks_and_hears_what_they_spend_and_their_throttles(fleet, name):
    with pytest.raises(Refused, match=name):
        fleet.costly.delay(f"{name}-0", lane=name)
    fleet.client.quota(name, allow=13, per="1h").wait()
    # Each is estimated at 10 and spends 1, so four runs fit. The throttled task has two of them.
    results = [fleet.costly.delay(f"{name}-0", lane=name, first=["throttle", 1])]
    until(lambda: fleet.runs(name))
    results += [fleet.costly.delay(f"{name}-{number}", lane=name) for number in (1, 2)]
    assert all(map(value, results))
    first, *rest = fleet.runs(name)
    assert len(rest) == 3 and all(run["at"] > first["at"] + 0.95 for run in rest)

    last = fleet.costly.delay(f"{name}-3", lane=name)
    assert fleet.held("costly", f"{name}-3", last) == "held"
    fleet.client.remove_quota(name).wait()
    assert value(last)


def test_a_chain_and_a_chord_go_on_with_the_value_of_a_twin(fleet, name):
    twin = fleet.send("plain", name, "threads", until=name)
    until(lambda: fleet.runs(name))
    chained = (fleet.plain.s(name, 1) | fleet.echo.s()).delay()
    members = [fleet.plain.s(name, 2), *(fleet.fresh.s(f"new-{name}") for _ in range(3))]
    gathered = chord(members, app=fleet.app)(fleet.echo.s())
    waiting = chained.parent, gathered.parent.results[0]
    until(lambda: all(fleet.deliveries(result) > 1 for result in waiting))
    fleet.let_go(name)
    assert value(chained) == value(twin) == [name, 0]
    assert value(gathered) == [[name, 0]] + [[f"new-{name}", 0]] * 3
    assert len(fleet.runs(name)) == len(fleet.runs(f"new-{name}")) == 1


@pytest.mark.parametrize(("step", "follows"), [("look", True), ("start", False)])
def test_a_twin_that_succeeds_just_after_it_was_found_running_gives_its_value(
    fleet, name, monkeypatch, step, follows
):
    twin = fleet.send("plain", name, "threads", until=name)
    until(lambda: fleet.runs(name))
    ask = getattr(Work, step)

    def ask_and_let_the_twin_end(work, **options):
        answer = ask(work, **options)
        fleet.let_go(name)
        value(twin)
        return answer

    monkeypatch.setattr(Work, step, ask_and_let_the_twin_end)
    with pytest.raises(Ignore):
        fleet.deliver_here("plain", name, id=name, warrener_follows=follows)
    assert value(fleet.app.AsyncResult(name)) == [name, 0]


def test_a_task_that_finds_no_value_does_not_cancel_a_twin_that_has_begun_since(
    fleet, name, monkeypatch
):
    job = fleet.fresh.job(name)
    fleet.client.done(job).wait()
    look, twins = Work.look, []

    def let_a_twin_begin_and_look(work):
        fleet.client.forget(job).wait()
        twins.append(fleet.send("fresh", name, "threads", until=name))
        until(lambda: fleet.runs(name))
        return look(work)

    monkeypatch.setattr(Work, "look", let_a_twin_begin_and_look)
    with pytest.raises(Ignore):
        fleet.deliver_here("fresh", name, id=name)
    fleet.let_go(name)
    assert value(fleet.app.AsyncResult(name)) == value(*twins) == [name, 0]


def test_a_step_of_a_chain_gets_the_value_before_it_and_obeys_its_lane(fleet, name):
    fleet.client.pause(name, 0.5).wait()
    steps = fleet.echo.s(name) | fleet.plain.s(lane=name) | fleet.echo.s()
    assert value(steps.delay()) == [name, 0]


def test_a_value_that_is_too_large_to_keep_comes_from_the_backend_or_a_new_run(fleet, name):
    first = fleet.large.delay(name)
    assert value(first) == value(fleet.large.delay(name))
    assert value(group([fleet.large.s(name)], app=fleet.app).delay()) == [value(first)]
    assert len(fleet.runs(name)) == 1
    first.forget()
    assert value(fleet.app.send_task("large", [name])) == "x" * 100_000
    assert len(fleet.runs(name)) == 2


def test_a_task_that_is_revoked_or_expires_leaves_no_lock(fleet, name):
    revoked = fleet.send("plain", name, "prefork", {"countdown": 1})
    fleet.app.control.revoke(revoked.id, destination=["prefork@test"])
    expired = fleet.send("plain", f"{name}-expired", "nobody", {"expires": 0.3})
    until(lambda: fleet.state("plain", name) == "absent")
    again = until(lambda: (it := fleet.plain.delay(f"{name}-expired")).id != expired.id and it)
    assert value(again) and value(fleet.plain.delay(name))


def test_cancelling_a_lane_drops_its_tasks_and_leaves_no_lock(fleet, name):
    fleet.client.pause(name).wait()
    cancelled = fleet.plain.delay(name, lane=name)
    assert fleet.client.cancel_lane(name).wait() == 1
    until(lambda: fleet.held("plain", name, cancelled) == "absent")
    fleet.client.resume(name).wait()
    assert value(fleet.plain.delay(name, depth=1, lane=name)) == [name, 1]
    assert len(fleet.runs(name)) == 1


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_held_task_that_passes_its_time_limit_is_over(fleet, name, pool):
    fleet.client.limit(name, ordered=True).wait()
    slow = fleet.send("limited", name, pool, lane=name, until=name)
    assert value(fleet.send("plain", f"next-{name}", pool, lane=name))
    assert (slow.state, len(fleet.runs(name)) <= 1) == ("FAILURE", True)


def test_a_held_task_that_is_terminated_revoked_or_expired_frees_its_lane(fleet, name):
    fleet.client.limit(name, ordered=True).wait()
    terminated = fleet.send("late", name, "prefork", lane=name, until=name)
    revoked = fleet.send("plain", f"{name}-revoked", "prefork", lane=name)
    expired = fleet.send("plain", f"{name}-expired", "prefork", {"expires": 0.001}, lane=name)
    until(lambda: fleet.runs(name))
    fleet.app.control.revoke([terminated.id, revoked.id], ["prefork@test"], terminate=True)
    assert value(fleet.send("plain", f"next-{name}", "prefork", lane=name))
    until(lambda: {it.state for it in (terminated, revoked, expired)} == {"REVOKED"})
    assert len(fleet.runs(name)) == 1


def test_a_lanes_budget_refuses_a_task_but_not_a_step_of_a_chain(fleet, name):
    fleet.client.limit(name, budget=1).wait()
    assert value(fleet.plain.delay(name, lane=name))
    with pytest.raises(Refused, match="budget"):
        fleet.plain.delay(f"{name}-2", lane=name)
    assert value((fleet.plain.s(f"{name}-2", 1, name) | fleet.echo.s()).delay()) == [f"{name}-2", 1]


def test_a_held_task_has_its_priority_and_may_be_compressed(fleet, name):
    fleet.client.limit(name, concurrency=1).wait()
    fleet.client.pause(name).wait()
    options = [{}, {"priority": 200, "compression": "zlib"}, {"priority": 1}]
    results = [
        fleet.send("plain", f"{name}-{n}", "solo", it, lane=name) for n, it in enumerate(options)
    ]
    fleet.client.resume(name).wait()
    assert all(map(value, results))
    assert [run["name"][-1] for run in fleet.runs(name)] == ["1", "2", "0"]


def test_a_held_task_obeys_a_pause_of_its_own_kind(fleet, name):
    fleet.client.pause(worker="automatic").wait()
    result = fleet.automatic.delay(name, lane=name)
    until(lambda: fleet.deliveries(result) > 1)
    assert not fleet.runs(name)
    fleet.client.resume(worker="automatic").wait()
    assert value(result) == [name, 0]


def test_a_task_that_cannot_be_sent_leaves_no_lock(fleet, name):
    with pytest.raises(Exception, match="not JSON serializable"):
        fleet.plain.delay(name, depth=object())
    with pytest.raises(Refused, match="lane"):
        fleet.plain.delay(name, lane=7)
    assert value(fleet.plain.delay(name))


def test_a_direct_or_an_eager_call_needs_no_broker():
    app = Celery(broker="memory://", task_always_eager=True, set_as_current=False)

    @app.task(base=Once, shared=False)
    def double(n):
        return 2 * n

    assert [double(1), double.apply([2]).get(), double.delay(3).get()] == [2, 4, 6]


def test_calls_are_twins_however_their_arguments_are_written():
    app = Celery(set_as_current=False)

    @app.task(base=Once, name="tasks:fetch", lane="api", shared=False)
    def fetch(url, depth=0, **headers):
        pass

    when = datetime(2030, 1, 1, tzinfo=UTC)
    job = fetch.job(("a", {1: when, "b": 2}), x=1, y=2)
    assert job == fetch.job(y=2, x=1, depth=0, url=["a", {"b": 2, "1": when}])
    assert (job.worker, job.lane) == ("tasks_fetch", "api") and job.processor
    others = [fetch.job(1), fetch.job("1"), fetch.job(1, 1), fetch.job(1, x=1)]
    others += [fetch.job("x" * 20_000), fetch.job("x" * 20_001)]
    assert all(a.url != b.url and len(a.url) < 100 for a, b in itertools.permutations(others, 2))
    with pytest.raises(TypeError, match="unique_on"):
        fetch.job(object())


@pytest.mark.parametrize("unique_on", ["url", ["uri"]])
def test_a_wrong_unique_on_is_refused_when_the_task_is_made(unique_on):
    app = Celery(set_as_current=False)

    def fetch(url):
        pass

    with pytest.raises((TypeError, ValueError), match="unique_on"):
        app.task(fetch, base=Once, unique_on=unique_on, shared=False, lazy=False)


def test_a_unique_on_that_a_call_lacks_is_refused_by_its_name():
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(base=Once, unique_on=["userid"], shared=False)
    def mail(user_id, **extra):
        pass

    @app.task(base=Once, unique_on=["user_id"], shared=False)
    def unwrapped(*args, **kwargs):
        return mail(*args, **kwargs)

    with pytest.raises(TypeError, match="names `userid`"):
        mail.delay(1)
    with pytest.raises(TypeError, match=r"names `user_id`.*wraps"):
        unwrapped.delay(1)
    assert mail.job(1, userid=7) == mail.job(2, userid=7) != mail.job(2, userid=8)


def test_a_keyword_does_not_hide_the_argument_whose_name_it_has():
    @Celery(set_as_current=False).task(base=Once, shared=False)
    def call(*args, **kwargs):
        pass

    assert call.job(1, args=0) != call.job(2, args=0) != call.job(2, args=1)


@pytest.mark.parametrize(
    ("broker_url", "url"),
    [
        (None, "amqp://guest:guest@localhost/%2F"),
        ("pyamqp://me@mq//", "amqp://me:guest@mq/%2F"),
        ("amqps://me:p%40ss@[::1]:1/shop", "amqps://me:p%40ss@[::1]:1/shop"),
        ("amqp://a;amqp://b:2/x", "amqp://guest:guest@a/%2F,amqp://guest:guest@b:2/x"),
    ],
)
def test_the_apps_broker_is_the_default(broker_url, url):
    assert _connection.broker(Celery(broker=broker_url, set_as_current=False)) == (url, None)


def test_a_broker_that_is_not_rabbitmq_is_refused():
    with pytest.raises(ValueError, match="WARRENER_AMQP_URL"):
        _connection.broker(Celery(broker="memory://", set_as_current=False))
