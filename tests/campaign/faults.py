"""The faults: which come when follows from the seed. One target suffers one fault at a time."""

import asyncio
import contextlib
import dataclasses
import random
import signal
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiormq

from . import network
from .actor import NAMESPACE, Actor
from .rabbit import Node, restart
from .record import Answered, Fault
from .witness import Witness

# Of each hundred faults.
_SHARES = {
    "kill worker": 24,
    "freeze worker": 12,
    "cut worker": 14,
    "kill producer": 8,
    "freeze producer": 5,
    "cut producer": 5,
    "kill coordinator": 11,
    "freeze coordinator": 5,
    "cut coordinator": 6,
    "clock coordinator": 2,
    "kill node": 2,
    "freeze node": 1,
    "alarm node": 2,
    "minority node": 1,
    "majority node": 1,
    "one-way node": 1,
}
_PARTITIONS = ("minority", "majority", "one-way")
# A freeze or a partition is on either side of the time in which silence ends a connection.
_SECONDS = {"kill": (0, 2), "freeze": (1, 12), "cut": (0, 0), "alarm": (2, 8), "clock": (4, 8)}
_SECONDS |= dict.fromkeys(_PARTITIONS, (2, 14))
# On both sides of the minute past which a coordinator takes a clock to be wrong.
_CLOCK_AHEAD_SECONDS = (-90, -30, 30, 90)
_REJOIN_SECONDS = 45
_CONNECT_SECONDS = 3
# They take turns, since a coordinator that lives through a cut knows more than the stream does.
_POWER_CUTS = ("power cut of nodes and coordinators", "power cut of nodes")
# A cut leaves a hole between two segments, or the newest with no index, or only a shorter stream.
_TEARS = ("hole", "newest_index", "")
_LOSS = "lose node"
# How much of its streams a node loses, at least.
_UNSYNCED_SECONDS = (4, 8)


@dataclass(frozen=True)
class Blow:
    kind: str
    after: float
    seconds: float
    pick: float
    """From 0 to 1: which of the possible targets."""
    tear: str = ""


def schedule(seed: int, count: int, seconds: float) -> list[Blow]:
    dice = random.Random(seed)
    # Every kind comes once before any comes again, so that a short campaign has them all.
    rest = [kind for kind, share in _SHARES.items() for _ in range(share - 1)]
    dice.shuffle(rest)
    kinds = ([*_SHARES, *rest] * (count // 100 + 1))[:count]
    dice.shuffle(kinds)
    return [
        Blow(
            kind,
            after=seconds * (number + dice.random()) / count,
            seconds=dice.uniform(*_SECONDS[kind.split()[0]]),
            pick=dice.random(),
        )
        for number, kind in enumerate(kinds)
    ]


def power_cuts(seed: int, count: int, seconds: float) -> list[Blow]:
    """Each is early in its share of the time, so that jobs are still offered if it is held up."""
    dice = random.Random(seed)
    return [
        Blow(
            _POWER_CUTS[number % len(_POWER_CUTS)],
            after=seconds * (number + dice.uniform(0.1, 0.3)) / count,
            seconds=dice.uniform(*_UNSYNCED_SECONDS),
            pick=0,
            tear=_TEARS[(number + seed - 1) % len(_TEARS)],
        )
        for number in range(count)
    ]


def node_loss(cuts: list[Blow], seconds: float) -> Blow:
    """It comes late, since afterwards the cluster has no node to spare."""
    return Blow(
        _LOSS, after=max([0.8 * seconds, *(cut.after + 1 for cut in cuts)]), seconds=0, pick=0
    )


class Saboteur:
    def __init__(self, actors: dict[str, list[Actor]], nodes: list[Node]) -> None:
        self.faults: list[Fault] = []
        self.mishaps: list[str] = []
        self._actors, self._nodes = actors, list(nodes)
        self._has_lost_a_node = False
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def strike(self, blow: Blow) -> None:
        await asyncio.sleep(blow.after)
        action, role = blow.kind.split()
        if role == "node":
            # One node at a time, so that the others keep a majority and go on.
            async with self._turns["nodes"]:
                if self._has_lost_a_node:
                    blow, action = dataclasses.replace(blow, kind="alarm node"), "alarm"
                await self._hit_node(blow, action, self._nodes[int(blow.pick * len(self._nodes))])
            return
        actors = self._actors[role]
        if action == "clock":
            await self._lead_by_a_wrong_clock(blow, actors)
            return
        if role == "coordinator":
            leader_first = sorted(actors, key=lambda actor: not actor.is_leading())
            actor = leader_first[0 if blow.pick < 0.8 else -1]
        else:
            actor = actors[int(blow.pick * len(actors))]
        async with self._turns[actor.name]:
            if action == "cut":
                # A process exits if its first connection fails.
                await asyncio.sleep(actor.started + _CONNECT_SECONDS - time.monotonic())
            began = time.monotonic()
            await _hit_actor(actor, action, blow.seconds)
            victims = (actor.name,) if role == "worker" else ()
            self._note(blow, actor.name, began, victims, stalls=role == "coordinator")

    async def cut_power(
        self, blow: Blow, witness: Witness, recover: Callable[[], Awaitable[None]]
    ) -> Answered:
        """Of all nodes at once. Their streams lose all that the witness sees answered."""
        await asyncio.sleep(blow.after)
        async with self._turns["nodes"], contextlib.AsyncExitStack() as turns:
            synced = time.monotonic()
            for node in self._nodes:
                await asyncio.to_thread(node.mark_streams_synced)
            # No process may be restarted during the outage: its first connection must succeed.
            for actors in self._actors.values():
                for actor in actors:
                    await turns.enter_async_context(self._turns[actor.name])
            answered = await witness.watch(synced, blow.seconds)

            began = time.monotonic()
            coordinators = self._actors["coordinator"] if "coordinators" in blow.kind else []
            running = [actor for actor in coordinators if not actor.has_ended()]
            for node in self._nodes:
                node.kill()
            for actor in running:
                actor.kill()
            await asyncio.to_thread(
                restart,
                self._nodes,
                lambda node: node.tear_streams(blow.tear) if blow.tear else node.cut_power(),
            )
            for actor in running:
                actor.start()
            if blow.tear:
                await recover()
            victims = tuple(worker.name for worker in self._actors["worker"])
            self._note(blow, f"all nodes {blow.tear}".strip(), began, victims, stalls=True)
        return answered

    async def lose_node(self, blow: Blow) -> None:
        """For good, while the tail is read through it. Then a new coordinator has to read that."""
        await asyncio.sleep(blow.after)
        async with self._turns["nodes"], contextlib.AsyncExitStack() as turns:
            coordinators = self._actors["coordinator"]
            for actor in coordinators:
                await turns.enter_async_context(self._turns[actor.name])
            began, node = time.monotonic(), self._nodes.pop(1)
            reader = await aiormq.connect(node.url)
            channel = await reader.channel()
            await channel.basic_qos(prefetch_count=512)
            for queue in "ab":
                await channel.basic_consume(f"{NAMESPACE}.tail.{queue}", lambda _: asyncio.sleep(0))
            node.kill()
            self._has_lost_a_node = True
            await reader.close(timeout=1)
            running = [actor for actor in coordinators if not actor.has_ended()]
            for step in (Actor.kill, Actor.start):
                for actor in running:
                    step(actor)
            victims = tuple(worker.name for worker in self._actors["worker"])
            self._note(blow, node.name, began, victims, stalls=True)

    async def _lead_by_a_wrong_clock(self, blow: Blow, coordinators: list[Actor]) -> None:
        """One starts again with a wrong clock, and the other starts again so that it leads."""
        async with contextlib.AsyncExitStack() as turns:
            for actor in coordinators:
                await turns.enter_async_context(self._turns[actor.name])
            began, (wrong, other) = time.monotonic(), coordinators
            ahead = _CLOCK_AHEAD_SECONDS[int(blow.pick * len(_CLOCK_AHEAD_SECONDS))]
            for actor, clock, seconds in [
                (wrong, ahead, 1),
                (other, 0, blow.seconds),
                (wrong, 0, 0),
            ]:
                if not actor.has_ended():
                    actor.kill()
                    actor.start(clock)
                await asyncio.sleep(seconds)
            self._note(blow, wrong.name, began, (), stalls=True)

    async def _hit_node(self, blow: Blow, action: str, node: Node) -> None:
        began, workers = time.monotonic(), self._actors["worker"]
        victims = tuple(worker.name for worker in workers if worker.relays[node.name].is_used)
        if action == "alarm":
            victims = ()
            await asyncio.to_thread(node.control, "set_vm_memory_high_watermark", "0.0001")
            await asyncio.sleep(blow.seconds)
            await asyncio.to_thread(node.control, "set_vm_memory_high_watermark", "0.4")
        elif action == "kill":
            node.kill()
            await asyncio.sleep(blow.seconds)
            node.start()
            await asyncio.to_thread(node.await_start)
        else:
            # Any node may pause, and any worker may come to the one that is hit.
            victims = tuple(worker.name for worker in workers)
            await self._silence(action, node, blow.seconds)
            await asyncio.to_thread(_await_whole_cluster, self._nodes)
        self._note(blow, node.name, began, victims, stalls=True)

    async def _silence(self, action: str, node: Node, seconds: float) -> None:
        if action == "freeze":
            node.freeze(True)
            await asyncio.sleep(seconds)
            node.freeze(False)
            return
        network.cut(network.links_cut(action, node, self._nodes))
        await asyncio.sleep(seconds)
        if not network.mend():
            self.mishaps.append(f"no effect: a {action} partition dropped no packet")

    def _note(
        self, blow: Blow, target: str, began: float, victims: tuple[str, ...], stalls: bool
    ) -> None:
        self.faults.append(Fault(blow.kind, target, began, time.monotonic(), victims, stalls))


def _await_whole_cluster(nodes: list[Node]) -> None:
    """RabbitMQ 3 can stay split for good. Then the smaller side is restarted."""
    deadline = time.monotonic() + _REJOIN_SECONDS
    while min(seen := [_nodes_seen_by(node) for node in nodes]) < len(nodes):
        if time.monotonic() > deadline:
            kept = seen.index(max(seen))
            apart = [node for at, node in enumerate(nodes) if at != kept and seen[at] == min(seen)]
            restart(apart, Node.kill)
            return
        time.sleep(1)


def _nodes_seen_by(node: Node) -> int:
    check = "case rabbit:is_running() of true -> length(rabbit_nodes:all_running()); _ -> 0 end."
    try:
        return int(node.control("eval", check))
    except RuntimeError:
        return 0


async def _hit_actor(actor: Actor, action: str, seconds: float) -> None:
    if action == "cut":
        actor.cut()
    elif action == "freeze":
        actor.signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        actor.signal(signal.SIGCONT)
    elif not actor.has_ended():
        actor.kill()
        await asyncio.sleep(seconds)
        actor.start()
