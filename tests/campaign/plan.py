"""What the producers offer, and what the site does with it. It follows from the seed alone."""

import random
from dataclasses import dataclass
from typing import Literal

NARROW_LANE, NARROW_CONCURRENCY = "narrow", 3
SLOW_LANE = "slow"
ORDERED_LANE = "ordered"
QUICK = "quick"
"""A kind and a lane whose jobs take no time, so that they are claimed early."""
_LIMITED_SHARE = 0.01
_STEP_JOBS = 100
_ORDERED_JOBS = 3

Script = Literal["plain", "flaky", "throttled", "doomed"]
"""What the site answers: 200; 500 and then 200; 429 and then 200; or 404."""


@dataclass(frozen=True)
class Page:
    """One job. Its name is the path of its URL."""

    name: str
    lane: str
    script: Script = "plain"


@dataclass(frozen=True)
class Step:
    """One offer. A `request` holds a claim for a moment before it submits; a flow has a name."""

    kind: Literal["submit", "request", "group", "chain"]
    pages: list[Page]
    flow: str = ""

    @property
    def callback(self) -> str:
        return f"{self.flow}-callback"


def slow_rate(jobs: int, seconds: float) -> float:
    """Three times what the lane needs on average, so that it binds after each outage."""
    return max(2.0, 3 * _LIMITED_SHARE * jobs / seconds)


def steps(seed: int, jobs: int) -> list[Step]:
    dice = random.Random(seed)
    pages = [_page(dice, f"page{number}") for number in range(jobs)]
    plan: list[Step] = []
    for first in range(0, jobs, _STEP_JOBS):
        batch, flow = pages[first : first + _STEP_JOBS], f"flow{len(plan)}"
        if first // _STEP_JOBS % 5 == 4:
            # They are all alike, so they travel as one compact call.
            quick = [Page(f"{QUICK}-{page.name}", QUICK) for page in batch]
            plan.append(Step("submit", quick))
            continue
        plan.append(Step("request", batch[:2]))
        if first // _STEP_JOBS % 5 % 2:
            # Some members belong to the step before too, and must count without running again.
            plan.append(Step("group", pages[first - 5 : first] + batch[2:30], flow))
            plan.append(Step("submit", batch[30:]))
        else:
            links = [Page(page.name, page.lane) for page in batch[2:7]]
            plan.append(Step("chain", links, flow))
            # The first fails once, and must keep its place.
            ordered = [
                Page(page.name, ORDERED_LANE, "plain" if number else "flaky")
                for number, page in enumerate(batch[7 : 7 + _ORDERED_JOBS])
            ]
            plan.append(Step("submit", ordered + batch[7 + _ORDERED_JOBS :]))
    return [step for step in plan if step.pages]


def pages(plan: list[Step]) -> dict[str, Page]:
    return {page.name: page for step in plan for page in step.pages}


def _page(dice: random.Random, name: str) -> Page:
    if dice.random() < 0.002:
        return Page(name, "touchy", "throttled" if dice.random() < 0.1 else "plain")
    lanes = [NARROW_LANE, SLOW_LANE, f"free{dice.randrange(50)}"]
    [lane] = dice.choices(lanes, [_LIMITED_SHARE, _LIMITED_SHARE, 1 - 2 * _LIMITED_SHARE])
    scripts: list[Script] = ["plain", "flaky", "doomed"]
    return Page(name, lane, dice.choices(scripts, [0.988, 0.01, 0.002])[0])
