"""`Once` in a Django project, and under the libraries that replace threads."""

import asyncio
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

from support import PATIENCE_SECONDS, eventually, exit_status

PROJECT = f"PYTHONPATH={Path(__file__).parent}", "DJANGO_SETTINGS_MODULE=django_project"
WORKER = "celery -A django_project worker --without-mingle --without-gossip --pool"
FORK = """
from gevent import monkey; monkey.patch_all()
import os, warrener
client = warrener.Client.connect().wait()
client.ping().wait()
if child := os.fork():
    os.waitpid(child, 0)
for _ in range(20):
    client.ping().wait()
print("parent" if child else "child", flush=True)
os._exit(0)
"""


def start(warren, command, **options):
    # By name, so that the client's thread has to look it up.
    url = f"WARRENER_AMQP_URL={warren.node.url.replace('127.0.0.1', 'localhost')}"
    command = "env", *PROJECT, url, sys.executable, "-m", *command.split()
    log = warren.folder / "log"
    return warren.spawn(
        *command, output=log, stderr=subprocess.STDOUT, cwd=warren.folder, **options
    )


def serve(warren, flags):
    """Gives gunicorn's process, and a function that gets a page from it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = f"gunicorn --no-control-socket --bind fd://{fd} {flags} django_project"
        server = start(warren, command, pass_fds=[fd])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(name):
        with opener.open(f"http://127.0.0.1:{port}/{name}", timeout=PATIENCE_SECONDS) as response:
            return response.read().decode()

    return server, get


async def test_views_and_tasks_go_on_querying_under_gevent(warren):
    runs = warren.folder / "runs"
    runs.touch()
    worker = start(warren, f"{WORKER} gevent --concurrency 10")
    server, get = serve(warren, "-k gevent")
    assert await asyncio.to_thread(get, "undone") == "undone"
    names = [str(n % 10) for n in range(30)]
    assert await asyncio.gather(*(asyncio.to_thread(get, name) for name in names)) == names
    wanted = sorted({*names, *(f"{name}-also" for name in names)})
    await eventually(lambda: len(runs.read_text().split()) >= len(wanted))
    for process in worker, server:
        process.terminate()
    assert [await exit_status(worker), await exit_status(server)] == [0, 0]
    assert sorted(runs.read_text().split()) == wanted
    assert "Traceback" not in (warren.folder / "log").read_text()


async def test_eventlet_is_refused_and_plain_tasks_go_on(vacant):
    runs, log = vacant.folder / "runs", vacant.folder / "log"
    start(vacant, f"{WORKER} eventlet")
    for task in "mail", "plain":
        start(vacant, f'celery -A django_project call django_project.{task} --args ["{task}"]')
    await eventually(lambda: runs.exists() and runs.read_text() == "plain\n")
    refusal = "RuntimeError: Warrener's client cannot run in a process that eventlet has patched"
    await eventually(lambda: refusal in log.read_text())


async def test_a_forked_child_does_not_run_its_parents_greenlet(warren):
    log = warren.folder / "log"
    child = warren.spawn(sys.executable, "-c", FORK, output=log, stderr=subprocess.STDOUT)
    assert (await exit_status(child), log.read_text()) == (0, "child\nparent\n")
