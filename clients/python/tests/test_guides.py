"""Types each guide's commands into one shell, and compares what they print with the page."""

import asyncio
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import guide
from campaign.rabbit import free_port
from support import eventually

ROOT = Path(__file__).parents[3]
GUIDES = ROOT / "docs" / "guides"
PRACTICE_PORT = re.compile(r"\b800\d\b")
SERVE = re.compile(r"warrener serve .*2> (?P<log>\S+) &")


class Shell:
    def __init__(self, warren):
        self._input, self._output = warren.folder / ".input", warren.folder / ".output"
        os.mkfifo(self._input)
        self._keyboard = os.fdopen(os.open(self._input, os.O_RDWR), "w")
        self._process = warren.spawn(
            "sh", self._input, output=self._output, stderr=subprocess.STDOUT, cwd=warren.folder
        )

    async def type(self, command):
        """Gives the exit status and the output."""
        start = self._output.stat().st_size
        print(command, 'echo "[exit $?]"', sep="\n", file=self._keyboard, flush=True)

        def ended():
            output = self._output.read_bytes()[start:].decode()
            assert self._process.poll() is None, output
            return re.fullmatch(r"(.*)\[exit (\d+)\]\n", output, re.S)

        output, status = (await eventually(ended)).groups()
        return int(status), output

    async def follow(self, step):
        last = None

        async def is_as_shown():
            nonlocal last
            status, output = last = await self.type(step.command)
            is_right = status == 0 and step.matches(output)
            assert is_right or step.only_looks, f"$ {step.command}{output}[exit {status}]"
            return is_right or await asyncio.sleep(0.1)

        try:
            await eventually(is_as_shown)
        except TimeoutError:
            pytest.fail(f"$ {step.command}{last[1] if last else 'It did not end.'}")

    def close(self):
        self._keyboard.close()


@pytest.fixture
async def shell(vacant):
    shell = Shell(vacant)
    folders = Path(os.environ["WARRENER_BIN"]).absolute().parent, Path(sys.executable).parent
    await shell.type(f"PATH={shlex.quote(':'.join(map(str, folders)))}:$PATH no_proxy=127.0.0.1")
    await shell.type("export no_proxy")
    yield shell
    shell.close()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def has_begun(log):
    """A reader takes longer to type than a coordinator to start, but a test does not."""
    await eventually(lambda: log.exists() and re.search("leading|standing by", log.read_text()))


@pytest.mark.parametrize("name", sorted(path.name for path in GUIDES.glob("*.md")))
async def test_a_guide_does_what_it_shows(vacant, shell, name):
    page = (GUIDES / name).read_text()
    shown, free = sorted(set(PRACTICE_PORT.findall(page))), set()
    while len(free) < len(shown):
        free.add(free_port())
    # In the same order, since lanes are listed by name.
    ports = dict(zip(shown, sorted(free), strict=True))
    page = PRACTICE_PORT.sub(lambda port: str(ports[port[0]]), page)
    page = page.replace("amqp://localhost", vacant.node.url)
    page = re.sub(r"warrener(?=\.(gate|work)\.)", vacant.namespace, page)

    files, steps = guide.files(page), guide.steps(page)
    for file, text in files.items():
        (vacant.folder / file).write_text(text)
    servers = [file for file, text in files.items() if "serve_forever" in text]
    (vacant.folder / "node_modules").mkdir()
    (vacant.folder / "node_modules" / "warrener").symlink_to(ROOT / "clients" / "node")
    assert steps
    for step in steps:
        await shell.follow(step)
        if any(server in step.command for server in servers):
            await eventually(lambda: all(map(listens, free)))
        if serve := SERVE.match(step.command):
            await has_begun(vacant.folder / serve["log"])
