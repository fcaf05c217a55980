"""No-op tasks on Celery, set up for short tasks. Takes their number, and prints tasks a second.

Its queue is a classic one and its publishes are unconfirmed, as by default. Both favour it.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from celery import Celery

app = Celery("with_celery", broker=os.environ["WARRENER_AMQP_URL"])
app.conf.update(
    task_default_queue=os.environ["WARRENER_NAMESPACE"],
    task_acks_late=True,
    task_ignore_result=True,
    worker_prefetch_multiplier=128,
)


@app.task(name="count")
def count_one(tally: str) -> None:
    with Path(tally).open("ab", buffering=0) as file:
        file.write(b".")


def run(tally: Path, count: int) -> None:
    wanted = tally.stat().st_size + count
    for _ in range(count):
        count_one.delay(str(tally))
    while tally.stat().st_size < wanted:
        time.sleep(0.05)


if __name__ == "__main__":
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    command = [sys.executable, "-m", "celery", "-q", "-A", "with_celery", "worker", *quiet]
    worker = subprocess.Popen(command, cwd=Path(__file__).parent, stdout=sys.stderr)
    try:
        with tempfile.NamedTemporaryFile() as file:
            run(Path(file.name), 1)  # Until the worker is up.
            began = time.monotonic()
            run(Path(file.name), int(sys.argv[1]))
            print(int(sys.argv[1]) / (time.monotonic() - began))
    finally:
        worker.terminate()
        worker.wait()
