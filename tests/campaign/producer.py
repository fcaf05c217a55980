"""Offers the whole plan at an even pace, racing its twin, and resumes after a kill."""

import asyncio
import json
import logging
import sys
import time
from pathlib import Path

from warrener import Busy, Client, Job, NoCoordinator, Unreachable

from . import plan

_CLAIM_SECONDS = 0.05
_STEPS_AT_ONCE = 24


def job(site: str, name: str, lane: str | None = None) -> Job:
    worker = "callback" if name.endswith("callback") else "fetch"
    if name.startswith(plan.QUICK):
        worker = plan.QUICK
    return Job(f"{site}/{name}", worker=worker, lane=lane, backoff=0.2)


def read_ledger(ledger: Path) -> dict[int, list[str]]:
    """For each step that was answered, the pages whose submit was accepted."""
    return dict(map(json.loads, ledger.read_text().split("\n")[:-1]))


async def _offer(client: Client, site: str, step: plan.Step) -> list[str]:
    jobs = [job(site, page.name, page.lane) for page in step.pages]
    if step.flow:
        begin = client.group if step.kind == "group" else client.chain
        await begin(step.flow, jobs, then=job(site, step.callback, "callbacks"))
        return []
    if step.kind == "request":
        with await client.request(jobs[0]) as claim:
            await asyncio.sleep(_CLAIM_SECONDS if claim.granted else 0)
    answers = await client.submit_all(jobs)
    pairs = zip(step.pages, answers, strict=True)
    return [page.name for page, answer in pairs if answer.status == "accepted"]


async def _insist(client: Client, site: str, step: plan.Step) -> list[str]:
    while True:
        try:
            return await _offer(client, site, step)
        except (Unreachable, NoCoordinator, Busy) as error:
            logging.warning("offering a step again: %s", error)


async def main(site: str, ledger: Path, seed: int, jobs: int, began: float, seconds: float) -> None:
    steps, answered = plan.steps(seed, jobs), read_ledger(ledger)
    left = (number for number in range(len(steps)) if number not in answered)

    async def offer_steps() -> None:
        for number in left:
            await asyncio.sleep(began + seconds * number / len(steps) - time.monotonic())
            accepted = await _insist(client, site, steps[number])
            output.write(f"{json.dumps([number, accepted])}\n".encode())

    async with await Client.connect(name=ledger.stem) as client:
        with ledger.open("ab", buffering=0) as output:
            await asyncio.gather(*(offer_steps() for _ in range(_STEPS_AT_ONCE)))
        # It stays as a target until the campaign ends it.
        await asyncio.Event().wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    site, ledger, *numbers = sys.argv[1:]
    asyncio.run(main(site, Path(ledger), *map(json.loads, numbers)))
