"""Client and worker for Warrener, which keeps work from being done twice, or lost."""

from ._answers import Answer, Flow, Member, Page, State
from ._claim import Claim
from ._client import Client
from ._errors import Error, NoCoordinator, Refused, Unreachable
from ._job import Job, Raw
from ._run import Outcome, Run
from ._thread import Reply
from ._worker import Worker

__all__ = [
    "Answer",
    "Claim",
    "Client",
    "Error",
    "Flow",
    "Job",
    "Member",
    "NoCoordinator",
    "Outcome",
    "Page",
    "Raw",
    "Refused",
    "Reply",
    "Run",
    "State",
    "Unreachable",
    "Worker",
]
