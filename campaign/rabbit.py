"""Private RabbitMQ nodes on loopback. The Python package's tests use them too."""

import contextlib
import os
import random
import secrets
import shutil
import socket
import subprocess
import time
from pathlib import Path

from .process import Tethered

_START_SECONDS = 150
_ON_LOOPBACK = "-kernel inet_dist_use_interface {127,0,0,1}"
# A stream's replicas listen on every address, so they are tied to Linux's device `lo`.
_REPLICAS_ON_LOOPBACK = "-kernel inet_default_listen_options [{bind_to_device,<<108,111>>}]"
# A node shares its cores: it gets one scheduler, which does not busy-wait.
_MODEST = "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none"
_handed_out: set[int] = set()


def free_port() -> int:
    """Below the ephemeral range, so that no outgoing connection takes it before it is bound."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def _server_script() -> Path:
    debian = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")
    found = os.environ.get("RABBITMQ_SERVER") or (
        debian if debian.exists() else shutil.which("rabbitmq-server")
    )
    if not found:
        raise SystemExit("RabbitMQ is not installed; run scripts/test, or set RABBITMQ_SERVER")
    return Path(found).resolve()


class Cluster:
    """Nodes that share a port mapper and a cookie with nothing else on the machine."""

    def __init__(self, home: Path, size: int, advanced: str = "[].") -> None:
        script = _server_script()
        # conda keeps its Erlang in PREFIX/bin, and the script in PREFIX/lib/rabbitmq/sbin.
        erlang = [str(prefix / "bin") for prefix in script.parents[3:4] if prefix != Path("/")]
        flags = [_ON_LOOPBACK, _MODEST, "-start_epmd false"]
        if size > 1:
            flags.append(_REPLICAS_ON_LOOPBACK)
        self.script = script
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith("RABBITMQ_")
        } | {
            "PATH": os.pathsep.join([*erlang, os.environ["PATH"]]),
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(free_port()),
            "ERL_INETRC": str(home / "inetrc"),
            "RABBITMQ_CONF_ENV_FILE": str(home / "env.conf"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(home / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
            "RABBITMQ_CTL_ERL_ARGS": _ON_LOOPBACK,
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": " ".join(flags),
        }
        home.mkdir(parents=True, exist_ok=True)
        (home / "env.conf").touch()
        # A stream's replicas call each other by the machine's name.
        names = f'["localhost", "{socket.gethostname().split(".")[0]}"]'
        (home / "inetrc").write_text(
            f"{{host, {{127,0,0,1}}, {names}}}.\n{{lookup, [file, native]}}.\n"
        )
        (home / "advanced.config").write_text(advanced)
        (home / "plugins").write_text("[rabbitmq_event_exchange].")
        (home / ".erlang.cookie").touch(0o600)
        (home / ".erlang.cookie").write_text(secrets.token_hex())
        self.nodes = [Node(self, home / f"node{number}") for number in range(size)]

    def __enter__(self) -> "Cluster":
        with contextlib.ExitStack() as stack:
            stack.callback(Tethered(["epmd"], env=self.env).end)
            for node in self.nodes:
                stack.callback(node.kill)
                node.start()
                node.await_start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._stack.close()


class Node:
    def __init__(self, cluster: Cluster, home: Path) -> None:
        self.name = f"{home.name}@localhost"
        self.port = free_port()
        self.url = f"amqp://guest:guest@127.0.0.1:{self.port}/%2f"
        self._cluster, self._home = cluster, home
        self._process: Tethered | None = None
        self._env = cluster.env | {
            "RABBITMQ_NODENAME": self.name,
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_LOG_BASE": str(home / "log"),
        }

    def start(self) -> None:
        settings = [f"listeners.tcp.1 = 127.0.0.1:{self.port}"]
        if self is not (first := self._cluster.nodes[0]):
            settings += [
                "cluster_formation.peer_discovery_backend = classic_config",
                f"cluster_formation.classic_config.nodes.1 = {first.name}",
                f"cluster_formation.classic_config.nodes.2 = {self.name}",
            ]
        self._home.mkdir(exist_ok=True)
        (self._home / "rabbitmq.conf").write_text("\n".join([*settings, ""]))
        with (self._home / "output").open("w") as output:
            self._process = Tethered(
                [self._cluster.script], env=self._env, cwd=self._home, stdout=output, stderr=output
            )

    def has_started(self) -> bool:
        output = (self._home / "output").read_text(errors="replace")
        if self._process is None or self._process.poll() is not None:
            raise RuntimeError(f"{self.name} has stopped:\n{output[-2000:]}")
        return "completed with" in output

    def await_start(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self.has_started():
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.name} did not start; see {self._home}")
            time.sleep(0.1)

    def kill(self) -> None:
        if self._process:
            self._process.end()
            self._process = None

    def control(self, *arguments: str) -> str:
        command = [str(self._cluster.script.with_name("rabbitmqctl")), "-q", *arguments]
        return subprocess.check_output(command, env=self._env, text=True, timeout=90)
