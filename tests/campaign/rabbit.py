"""Private RabbitMQ nodes, for the campaign and the Python package's tests.

They are run by tests/support/launcher.rs, which `cargo build --example launcher` builds.
"""

import contextlib
import json
import os
import random
import socket
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

_TARGET = Path(__file__).parents[2] / os.environ.get("CARGO_TARGET_DIR", "target")
# A node shares the machine's cores, so it gets one scheduler.
_ERLANG_FLAGS = "+S 1"


def free_port() -> int:
    """Below the launcher's ports and the system's, so that neither takes it before it is bound."""
    while True:
        port = random.SystemRandom().randrange(10_000, 16_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Cluster:
    """The nodes run inside the `with` block. When it ends, their logs are written to `logs`."""

    def __init__(
        self,
        logs: Path,
        size: int,
        config: str = "",
        erlang_flags: Callable[[int], str] = lambda _: "",
    ) -> None:
        """`erlang_flags` gives those of each node, by its number."""
        self._logs, self._size, self._lock = logs, size, threading.Lock()
        self._options, self._flags = {"config": config, "clustered": size > 1}, erlang_flags
        self.nodes: list[Node] = []

    def __enter__(self) -> "Cluster":
        with contextlib.ExitStack() as stack:
            # A session of its own keeps Ctrl-C from ending it before the logs are read.
            self._launcher = stack.enter_context(
                subprocess.Popen(
                    [_TARGET / "debug/examples/launcher"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    start_new_session=True,
                )
            )
            stack.callback(self._write_logs)
            for number in range(self._size):
                options = self._options | {"erlang_flags": f"{_ERLANG_FLAGS} {self._flags(number)}"}
                self.nodes.append(Node(self, number, **self.ask("add", options)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._stack.close()

    def ask(self, request: str, argument: object) -> Any:
        """The launcher serves one request at a time."""
        assert self._launcher.stdin and self._launcher.stdout
        with self._lock:
            print(json.dumps({request: argument}), file=self._launcher.stdin, flush=True)
            answer = json.loads(self._launcher.stdout.readline())
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer["ok"]

    def _write_logs(self) -> None:
        self._logs.mkdir(parents=True, exist_ok=True)
        for number, node in enumerate(self.nodes):
            (self._logs / f"{node.name}.log").write_text(self.ask("log", number))


class Node:
    def __init__(
        self, cluster: Cluster, number: int, name: str, port: int, url: str, distribution_port: int
    ) -> None:
        self._ask, self.number = cluster.ask, number
        self.name, self.port, self.url = name, port, url
        self.distribution_port = distribution_port

    def start(self) -> None:
        """Returns at once, so that all nodes of a cluster can boot together."""
        self._ask("begin_boot", self.number)

    def await_start(self) -> None:
        self._ask("await_boot", self.number)

    def kill(self) -> None:
        self._ask("kill", self.number)

    def freeze(self, is_frozen: bool) -> None:
        self._ask("freeze", [self.number, is_frozen])

    def mark_streams_synced(self) -> None:
        self._ask("mark_streams_synced", self.number)

    def cut_power(self) -> None:
        """Kills the node, and takes its streams back to the last `mark_streams_synced`."""
        self._ask("cut_power", self.number)

    def tear_streams(self, tear: str) -> None:
        """As `cut_power`, but only some files lose what is newer than that."""
        self._ask("tear_streams", [self.number, tear])

    def remove_torn_files(self) -> None:
        """Kills the node, and does what `warrener repair` advises if a stream does not start."""
        self._ask("remove_torn_files", self.number)

    def control(self, *arguments: str) -> str:
        """Runs rabbitmqctl, and returns its output."""
        return str(self._ask("ctl", [self.number, arguments]))


def restart(nodes: list[Node], stop: Callable[[Node], object]) -> None:
    for step in (stop, Node.start, Node.await_start):
        for node in nodes:
            step(node)
