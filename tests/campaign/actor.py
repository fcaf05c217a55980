"""A process of the campaign, which reaches each broker node through a relay of its own."""

import os
import signal
import subprocess
import time
from pathlib import Path

from .process import Tethered
from .rabbit import Node
from .relay import Relay

NAMESPACE = "campaign"
_HEARTBEAT_SECONDS = 3


class Actor:
    def __init__(self, name: str, command: list[str], nodes: list[Node], home: Path) -> None:
        """It prefers the nodes in the order given."""
        self.name, self.log = name, home / f"{name}.log"
        self.relays = {node.name: Relay(node.port) for node in nodes}
        self._command = command
        self.process: Tethered | None = None

    async def open(self) -> None:
        urls = [await relay.open() for relay in self.relays.values()]
        self._env = {name: value for name, value in os.environ.items() if "WARRENER_" not in name}
        self._env |= {
            "WARRENER_AMQP_URL": ",".join(f"{url}?heartbeat={_HEARTBEAT_SECONDS}" for url in urls),
            "WARRENER_NAMESPACE": NAMESPACE,
        }
        self.start()

    def start(self, clock_ahead: int = 0) -> None:
        """`clock_ahead` is in seconds, and may be negative."""
        env = self._env | (_wrong_clock(clock_ahead) if clock_ahead else {})
        with self.log.open("a") as log:
            self._log_start = log.tell()
            self.process = Tethered(self._command, env=env, stdout=log, stderr=log)
        self.started = time.monotonic()

    def kill(self) -> None:
        if self.process:
            self.process.end()
            self.process = None

    def signal(self, number: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(number)

    def cut(self) -> None:
        for relay in self.relays.values():
            relay.cut()

    def has_ended(self) -> bool:
        """By itself, which no process should."""
        return self.process is not None and self.process.poll() is not None

    def never_connected(self) -> bool:
        """Whether it ended because no node took its first connection, as it is meant to."""
        if not self.has_ended():
            return False
        log = self.log.read_bytes()[self._log_start :]
        had_connection = b"connecting again" in log or b"reconnecting" in log
        return b"cannot reach RabbitMQ" in log and not had_connection

    def asks_for_repair(self) -> bool:
        return self.has_ended() and "`warrener repair`" in self.log.read_text().splitlines()[-1]

    def is_leading(self) -> bool:
        log = self.log.read_text()
        return self.process is not None and log.rfind("leading") > log.rfind("standing by")


def _wrong_clock(seconds: int) -> dict[str, str]:
    """The variables that `faketime` would set. Running under it would hide the process's id."""
    library = subprocess.check_output(["faketime", "-m", "-f", "+0", "printenv", "LD_PRELOAD"])
    preload = {"LD_PRELOAD": library.decode().strip(), "FAKETIME": f"{seconds:+d}"}
    return preload | {"FAKETIME_DONT_FAKE_MONOTONIC": "1"}
