"""Offers the whole plan at an even pace, racing its twin, and resumes after a kill."""

import json
import logging
import sys
import time
from pathlib import Path

from warrener import Client, Job, NoCoordinator, Unreachable

from . import plan

_CLAIM_SECONDS = 0.05


def job(site: str, name: str, lane: str | None = None) -> Job:
    worker = "callback" if name.endswith("callback") else "fetch"
    return Job(f"{site}/{name}", worker=worker, lane=lane, backoff=0.2)


def offer(client: Client, site: str, step: plan.Step) -> list[str]:
    """The pages whose submit was accepted."""
    jobs = [job(site, page.name, page.lane) for page in step.pages]
    if step.flow:
        begin = client.group if step.kind == "group" else client.chain
        begin(step.flow, jobs, then=job(site, step.callback, "callbacks")).wait()
        return []
    if step.kind == "request":
        with client.request(jobs[0]).wait() as claim:
            time.sleep(_CLAIM_SECONDS if claim.granted else 0)
    answers = client.submit_all(jobs).wait()
    if any(answer.status == "timeout" for answer in answers):
        raise TimeoutError("a rival's claim outlasted the wait")
    pairs = zip(step.pages, answers, strict=True)
    return [page.name for page, answer in pairs if answer.status == "accepted"]


def main(site: str, ledger: Path, seed: int, jobs: int, began: float, seconds: float) -> None:
    steps = plan.steps(seed, jobs)
    with Client.connect().wait() as client, ledger.open("ab", buffering=0) as output:
        for number in range(len(ledger.read_bytes().splitlines()), len(steps)):
            time.sleep(max(0, began + seconds * number / len(steps) - time.monotonic()))
            while True:
                try:
                    output.write(json.dumps(offer(client, site, steps[number])).encode() + b"\n")
                    break
                except (Unreachable, NoCoordinator, TimeoutError) as error:
                    logging.warning("offering step %d again: %s", number, error)
        # It stays as a target until the campaign ends it.
        time.sleep(3600)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    site, ledger, *numbers = sys.argv[1:]
    main(site, Path(ledger), *map(json.loads, numbers))
