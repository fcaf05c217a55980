"""`Once` on real Celery workers. The tests share one of each pool, and one namespace."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest
from celery import Celery, chord, group
from celery.exceptions import Ignore, TaskRevokedError

import celery_app
from support import PATIENCE_SECONDS, Warren
from warrener import Refused
from warrener.celery import Once, _connection
from warrener.celery._work import Work

POOLS = ["prefork", "threads", "solo"]


def until(check):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def value(result):
    return result.get(PATIENCE_SECONDS, interval=0.02)


class Fleet:
    """Each worker takes from the queue `all`, and from one that is named as it is."""

    def __init__(self, warren):
        self.warren, self.folder = warren, warren.folder
        (self.folder / "results").mkdir()
        (self.folder / "runs").touch()
        self.app = celery_app.create(warren.node.url, self.folder)
        with pytest.MonkeyPatch.context() as environment:
            environment.setenv("WARRENER_NAMESPACE", warren.namespace)
            environment.delenv("WARRENER_AMQP_URL", raising=False)
            self.client = _connection.client(self.app)

    def __getattr__(self, task):
        return self.app.tasks[task]

    def queue(self, name):
        return f"{self.folder.name}.{name}"

    def start(self, name, pool, queues=("all",)):
        queues = ",".join(map(self.queue, [name, *queues]))
        flags = f"-P {pool} -c 2 -n {name}@test -Q {queues} -l info"
        flags += " --without-gossip --without-mingle --without-heartbeat"
        command = sys.executable, Path(celery_app.__file__), self.folder, "worker", *flags.split()
        log = self.folder / f"{name}.log"
        return self.warren.spawn(*command, output=log, stderr=subprocess.STDOUT)

    def send(self, task, name, on="all", options=(), **arguments):
        return self.app.tasks[task].apply_async(
            [name], arguments, queue=self.queue(on), **dict(options)
        )

    def deliver_here(self, task, name, **request):
        """Does what a worker would, in the test's own thread. A run would return `[name, 1]`."""
        task = self.app.tasks[task]
        task.push_request(args=[name, 1], called_directly=False, **request)
        try:
            return task(name, 1)
        finally:
            task.pop_request()

    def events(self, prefix, event=None):
        lines = (self.folder / "runs").read_text().splitlines(keepends=True)
        logged = [json.loads(line) for line in lines if line.endswith("\n")]
        return [
            it for it in logged if it["name"].startswith(prefix) and event in (None, it["event"])
        ]

    def runs(self, prefix):
        return self.events(prefix, "began")

    def let_go(self, name):
        (self.folder / name).touch()

    def state(self, task, name):
        return self.client.inspect(self.app.tasks[task].job(name)).wait().state

    def deliveries(self, result):
        logs = "".join(log.read_text() for log in self.folder.glob("*.log"))
        return logs.count(f"[{result.id}] received")


@pytest.fixture(scope="module")
def fleet(node, tmp_path_factory):
    warren = Warren(node, tmp_path_factory.mktemp(f"celery-{uuid.uuid4().hex[:8]}"))
    try:
        asyncio.run(warren.serve("--allow-queue", "celery-*"))
        fleet = Fleet(warren)
        with fleet.client, fleet.app:
            for pool in POOLS:
                fleet.start(pool, pool)
            yield fleet
    finally:
        asyncio.run(warren.close())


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
    first = fleet.send("plain", name, options={"countdown": 0.5}, first=["retry", 0.5], until=name)
    assert fleet.plain.delay(name).id == first.id
    fleet.let_go(name)
    assert value(first) == [name, 0]
    began, retried = fleet.runs(name)
    assert (began["retries"], retried["retries"]) == (0, 1)
    assert began["at"] >= sent + 0.5 and retried["at"] >= began["at"] + 0.5


def test_no_twin_gets_in_while_a_task_hands_over_to_its_retry(fleet, name):
    first = fleet.send("plain", name, first=["retry", 3600])
    while first.state != "RETRY":
        assert fleet.plain.delay(name).id == first.id
    assert fleet.plain.delay(name).id == first.id
    assert fleet.state("plain", name) == "queued"


def test_a_killed_child_leaves_no_lock_and_a_late_ack_runs_it_again(fleet, name):
    early = fleet.send("plain", f"{name}-early", "prefork", until=name)
    late = fleet.send("late", f"{name}-late", "prefork", until=name)
    for run in until(lambda: len(runs := fleet.runs(name)) == 2 and runs):
        os.kill(run["pid"], signal.SIGKILL)
    until(lambda: fleet.state("plain", f"{name}-early") == "absent")
    fleet.let_go(name)
    again = fleet.plain.delay(f"{name}-early")
    assert again.id != early.id and value(again)
    assert value(late) == [f"{name}-late", 0]
    assert len(fleet.runs(name)) == 4


def test_a_killed_worker_leaves_no_lock_and_a_late_ack_runs_it_again(fleet, name):
    doomed = fleet.start(name, "threads", queues=[])
    fleet.send("plain", f"{name}-early", name, until=name)
    late = fleet.send("late", f"{name}-late", name, until=name)
    until(lambda: len(fleet.runs(name)) == 2)
    fleet.app.control.add_consumer(fleet.queue(name), destination=["solo@test"])
    doomed.end()
    fleet.let_go(name)
    assert value(late) == [f"{name}-late", 0]
    # Its ack may not have been sent yet, and then it runs again too.
    until(lambda: fleet.state("plain", f"{name}-early") == "absent")
    again = fleet.plain.delay(f"{name}-early")
    assert value(again) == [f"{name}-early", 0]


def test_a_rate_holds_over_all_workers(fleet, name):
    fleet.client.limit(name, rate=4).wait()
    sent = time.time()
    results = [fleet.send("plain", f"{name}-{n}", POOLS[n % 3], lane=name) for n in range(9)]
    for result in results:
        value(result)
    # A run can be logged late, but never before its start.
    runs = sorted(fleet.runs(name), key=lambda run: run["at"])
    assert all(run["at"] - sent > n / 4 - 0.05 for n, run in enumerate(runs))
    assert [run["retries"] for run in runs] == [0] * 9


def test_a_concurrency_holds_over_all_workers(fleet, name):
    fleet.client.limit(name, concurrency=1).wait()
    results = [fleet.send("plain", f"{name}-{pool}", pool, lane=name, until=name) for pool in POOLS]
    until(lambda: sum(fleet.deliveries(result) > 1 for result in results) == 2)
    fleet.let_go(name)
    for result in results:
        value(result)
    assert [it["event"] for it in fleet.events(name)] == ["began", "ended"] * 3


def test_a_paused_task_keeps_its_work_and_headers_but_no_slot(fleet, name):
    fleet.client.pause(name).wait()
    options = {"headers": {"tag": "mine"}}
    paused = [fleet.send("plain", f"{name}-{pool}", pool, options, lane=name) for pool in POOLS]
    until(lambda: all(fleet.deliveries(result) > 1 for result in paused))
    assert value(fleet.send("plain", f"other-{name}", "solo"))
    assert fleet.plain.delay(f"{name}-solo").id == paused[-1].id
    assert not fleet.runs(name)
    fleet.client.resume(name).wait()
    for result in paused:
        value(result)
    assert [(run["retries"], run["tag"]) for run in fleet.runs(name)] == [(0, "mine")] * 3


def test_a_task_that_must_wait_and_cannot_be_sent_again_leaves_no_lock(fleet, name):
    fleet.client.pause(name).wait()
    with pytest.raises(OSError, match="cannot be sent again"):
        value(fleet.unsendable.delay(name, lane=name))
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


def test_cancelling_a_lane_revokes_its_tasks(fleet, name):
    fleet.client.pause(name).wait()
    result = fleet.plain.delay(name, lane=name)
    fleet.client.cancel_lane(name).wait()
    with pytest.raises(TaskRevokedError):
        value(result)
    assert not fleet.runs(name)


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
