"""The examples that use no Warrener library."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import exit_status
from warrener import Job

EXAMPLES = Path(__file__).parents[3] / "examples" / "no-library"


@pytest.fixture(params=["pika", "amqplib"])
def example(request, tmp_path):
    if request.param == "pika":
        return lambda name: (sys.executable, EXAMPLES / f"{name}.py")
    copy = shutil.copytree(EXAMPLES, tmp_path / "node")
    install = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--no-package-lock"]
    subprocess.run(install, cwd=copy, check=True)
    return lambda name: ("node", copy / f"{name}.mjs")


async def test_a_producer_and_a_worker(warren, client, example, tmp_path):
    produced, worked = tmp_path / "produced", tmp_path / "worked"
    producer = warren.spawn(*example("producer"), "a", "$&b", "a", output=produced)
    assert await exit_status(producer) == 0
    assert produced.read_text().splitlines() == ["accepted a", "accepted $&b", "duplicate a"]
    warren.spawn(*example("worker"), output=worked)
    results = [(await client.result(Job(url, worker="example"))).result for url in ("a", "$&b")]
    assert results == [1, 3]
    assert sorted(worked.read_text().splitlines()) == ["working on $&b", "working on a"]
